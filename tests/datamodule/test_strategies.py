"""Strategies other than plain DDP, and runs that die, in real processes."""

import json
import os
import signal
import time
from datetime import timedelta
from itertools import islice

import pytest
from lightning import Callback, Fabric
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn import Linear

from lm_datamodules import Corpus, LMDataModule

from support import quiet_trainer
from support.processes import finish, run_ranks, start, start_ranks
from support.strategies import CpuFSDP
from support.training import Recorder, numbered_data, numbers_of, rows_by_step, write_numbered


@pytest.fixture
def path(tmp_path):
    return write_numbered(tmp_path / "rows.txt", 60)


def order(path, count, batch_size):
    batches = numbered_data(path, batch_size=batch_size).iter_batches()
    return [numbers_of(batch) for batch in islice(batches, count)]


class Parallel(Recorder):
    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            mesh = self.device_mesh["tensor_parallel"]
            self.extra = parallelize_module(Linear(2, 2), mesh, ColwiseParallel())


def stop_and_resume(path, ranks, strategy, nodes=1, cache_per_node=False):
    seen = []
    for resume, steps in ((None, 3), ("a.ckpt", 6)):
        made = {
            "fsdp": lambda: CpuFSDP(state_dict_type="sharded"),
            "ddp": DDPStrategy,
            "tensor": lambda: ModelParallelStrategy(2, 2),
        }[strategy]()
        trainer = quiet_trainer(
            devices=ranks // nodes, num_nodes=nodes, strategy=made, max_steps=steps
        )
        cache = f"cache{os.environ['GROUP_RANK']}" if cache_per_node else None
        data, model = numbered_data(path, batch_size=2, cache_dir=cache), Parallel()
        trainer.fit(model, data, ckpt_path=resume)
        trainer.save_checkpoint("a.ckpt")
        seen += model.seen
    return seen


def test_fsdp(path):
    seen = run_ranks(stop_and_resume, 2, path, 2, "fsdp")
    assert list(rows_by_step(seen).values()) == order(path, 6, 4)


def test_tensor_parallel_peers_get_the_same_rows(path):
    seen = run_ranks(stop_and_resume, 4, path, 4, "tensor")
    assert (seen[0], seen[2]) == (seen[1], seen[3])
    assert list(rows_by_step(seen[::2]).values()) == order(path, 6, 4)


@pytest.mark.parametrize("cache_per_node", [False, True])
def test_two_nodes(path, cache_per_node):
    seen = run_ranks(stop_and_resume, 2, path, 2, "ddp", 2, cache_per_node, nodes=2)
    assert list(rows_by_step(seen).values()) == order(path, 6, 4)


class Journal(Callback):
    """Writes each batch down, for runs whose processes cannot return anything."""

    def __init__(self, name, die_at=None):
        self.name, self.die_at = name, die_at

    def on_train_batch_start(self, trainer, module, batch, _):
        with open(f"{self.name}.{trainer.global_rank}.jsonl", "a") as file:
            print(json.dumps([trainer.global_step, numbers_of(batch)]), file=file)
        if trainer.global_step == self.die_at:
            trainer.strategy.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    def read(self, ranks):
        def lines(rank):
            with open(f"{self.name}.{rank}.jsonl") as file:
                return list(map(json.loads, file))

        return rows_by_step(map(lines, range(ranks)))


def fit_with_journal(path, ranks, journal, resume, strategy="ddp"):
    saver = ModelCheckpoint(".", journal.name, every_n_train_steps=3)
    trainer = quiet_trainer(
        devices=ranks,
        strategy=strategy,
        max_epochs=1,
        enable_checkpointing=True,
        callbacks=[journal, saver],
    )
    trainer.fit(Recorder(), numbered_data(path, batch_size=2), ckpt_path=resume)


def test_killed_on_two_ranks_then_three_and_finished_on_one(path):
    rows, resume = [], None
    for ranks, die_at, saved_at in ((2, 4, 3), (3, 8, 6), (1, None, 99)):
        journal = Journal(f"on{ranks}", die_at)
        for process, _ in start_ranks(fit_with_journal, ranks, path, ranks, journal, resume):
            process.join(120)
            assert (process.exitcode != 0) == (die_at is not None)
        rows += [row for step, got in journal.read(ranks).items() if step < saved_at for row in got]
        resume = f"on{ranks}.ckpt"
    assert rows == order(path, 1, 60)[0]


def test_ddp_spawn_resumes(path):
    first = Recorder()
    trainer = quiet_trainer(max_steps=2)
    trainer.fit(first, numbered_data(path, batch_size=4))
    trainer.save_checkpoint("a.ckpt")
    journal = Journal("spawned")
    finish([start(fit_with_journal, path, 2, journal, "a.ckpt", "ddp_spawn")])
    assert list(journal.read(2).values()) == order(path, 15, 4)[2:]


def fit_on_other_data(folder, difference):
    rank = int(os.environ["RANK"])
    name = {"text": f"{rank}.txt", "missing": ["0.txt", "gone.txt"][rank]}.get(difference, "0.txt")
    data = numbered_data(folder / name, seed=rank if difference == "seed" else 0)
    with pytest.raises(ValueError) as caught:
        quiet_trainer(devices=2, strategy="ddp", max_steps=1).fit(Recorder(), data)
    return str(caught.value)


@pytest.mark.parametrize(
    ("difference", "message"),
    [("text", "differ in tokens"), ("seed", "seed (1 against 0)"), ("missing", "no such file")],
)
def test_ranks_with_different_data_all_fail(tmp_path, difference, message):
    for rank in (0, 1):
        write_numbered(tmp_path / f"{rank}.txt", 60, first=rank)
    for error in run_ranks(fit_on_other_data, 2, tmp_path, difference):
        assert message in error


class Slow(Corpus):
    def key(self):
        return "1"

    def read(self, part):
        time.sleep(4)
        return ["0001" * 8]


class SlowDM(LMDataModule):
    def make_corpus(self):
        return Slow()


def fit_with_a_short_timeout():
    # Ranks start at different times, which must not count against the timeout.
    open(f"ready{os.environ['RANK']}", "w").close()
    while not (os.path.exists("ready0") and os.path.exists("ready1")):
        time.sleep(0.01)
    strategy = DDPStrategy(timeout=timedelta(seconds=3))
    data = SlowDM(tokenizer="byte", seq_len=4, batch_size=1, split=(1, 0))
    quiet_trainer(devices=2, strategy=strategy, max_steps=1).fit(model := Recorder(), data)
    return model.seen


def test_ranks_do_not_time_out_while_one_builds():
    assert run_ranks(fit_with_a_short_timeout, 2) == [[(0, [1])]] * 2


def loop_under(launcher, path):
    data = numbered_data(path, batch_size=2)
    if launcher == "torchrun":
        return [
            (step, numbers_of(batch))
            for step, batch in zip(range(4), data.iter_batches(), strict=False)
        ]
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    batches = list(islice(data.iter_batches(), 2))
    fabric.save("state.pt", {"data": data})
    fabric.load("state.pt", {"data": (data := numbered_data(path, batch_size=2))})
    batches += islice(data.iter_batches(), 2)
    return list(enumerate(map(numbers_of, batches)))


@pytest.mark.parametrize("launcher", ["torchrun", "fabric"])
def test_iter_batches_shards(path, launcher):
    assert list(rows_by_step(run_ranks(loop_under, 2, launcher, path)).values()) == order(
        path, 4, 4
    )
