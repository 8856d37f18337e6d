"""One order, and one way to resume, whatever the loop."""

import copy
import os
from functools import partial
from itertools import count, islice

import pytest
import torch
from accelerate import Accelerator, skip_first_batches
from lightning import Fabric, LightningDataModule
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from lm_datamodules import MixtureDM, Packed, PerDocument, Stage, TextFilesDM

from support import quiet_trainer, sentences, write_jsonl
from support.processes import finish, run_ranks, start
from support.training import Recorder, numbered_data, numbers_of, rows_by_step, write_numbered

STOP, END = 4, 9


@pytest.fixture
def path(tmp_path):
    return write_numbered(tmp_path / "rows.txt", 23)


@pytest.fixture
def paths(tmp_path):
    return [write_numbered(tmp_path / f"{n}.txt", 7 * n, first=n * 1000) for n in (1, 2)]


def mixture(paths, **options):
    sources = dict(zip("ab", map(numbered_data, paths), strict=True))
    return MixtureDM(sources, {"a": 3, "b": 1}, **{"batch_size": 2, "epoch_rows": 14} | options)


def taken(batches, number):
    return [numbers_of(batch) for batch in islice(batches, number)]


def order(path, number, batch_size=2):
    return taken(numbered_data(path, batch_size=batch_size).iter_batches(), number)


def under_lightning(make):
    seen = []
    for resume, steps in ((None, STOP), ("a.ckpt", END)):
        trainer, model = quiet_trainer(devices=2, strategy="ddp", max_steps=steps), Recorder()
        trainer.fit(model, make(), ckpt_path=resume)
        trainer.save_checkpoint("a.ckpt")
        seen += [rows for _, rows in model.seen]
    return seen


def under_fabric(make):
    fabric, seen = Fabric(accelerator="cpu", devices=2, strategy="ddp"), []
    fabric.launch()
    for steps in (STOP, END - STOP):
        loader = fabric.setup_dataloaders((data := make(num_workers=1)).train_dataloader())
        if seen:
            fabric.load("fabric.pt", {"data": data})
        seen += taken((batch for _ in count() for batch in loader), steps)
        fabric.save("fabric.pt", {"data": data})
    return seen


def in_a_plain_loop(make):
    seen = taken((data := make()).iter_batches(), STOP)
    (resumed := make()).load_state_dict(data.state_dict())
    return seen + taken(resumed.iter_batches(), END - STOP)


def under_accelerate(make):
    accelerator, seen = Accelerator(cpu=True), []
    for stop in (STOP, END):
        loader = accelerator.prepare((data := make()).train_dataloader())
        assert len(loader) == 3
        while len(seen) < stop:
            epoch, done = divmod(len(seen), len(loader))
            loader.set_epoch(epoch)
            seen += taken(skip_first_batches(loader, done), stop - len(seen))
    with pytest.raises(ValueError, match="does not move this state"):
        data.state_dict()
    return seen


def under_transformers(data, how="dataset", steps=(STOP, END), **arguments):
    seen = []

    class Stops(TrainerCallback):
        def __init__(self, step):
            self.step = step

        def on_step_end(self, args, state, control, **_):
            control.should_save = control.should_training_stop = state.global_step == self.step

    class Records(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            seen.append(inputs["input_ids"].tolist())
            return super().compute_loss(model, inputs, *args, **kwargs)

        def get_train_dataloader(self):
            if how == "dataset":
                return super().get_train_dataloader()
            loader = data().train_dataloader()
            return self.accelerator.prepare(loader) if how == "prepared" else loader

    for stop in steps:
        settings = {"max_steps": steps[-1], "train_sampling_strategy": "sequential"} | arguments
        args = TrainingArguments(
            how, use_cpu=True, per_device_train_batch_size=2, disable_tqdm=True, **settings
        )
        model = GPT2LMHeadModel(GPT2Config(vocab_size=257, n_layer=1, n_embd=4, n_head=1))
        rows = data().ordered_dataset()
        trainer = Records(model, args, data().collator, rows, callbacks=[Stops(stop)])
        trainer.train(resume_from_checkpoint=bool(seen))
        trainer.accelerator.wait_for_everyone()
    return seen


def in_every_loop(paths, folder):
    os.chdir(folder)

    def make(**options):
        return mixture(paths, **options)

    loops = under_lightning, under_fabric, in_a_plain_loop, under_accelerate
    seen = {loop.__name__: loop(make) for loop in loops}
    for how in ("dataset", "loader", "prepared"):
        seen[how] = [[int(bytes(row)) for row in rows] for rows in under_transformers(make, how)]
    return seen


def test_every_loop_has_the_same_rows_at_every_step(paths, tmp_path):
    by_rank = run_ranks(in_every_loop, 2, paths, tmp_path)
    expected = taken(mixture(paths, batch_size=4).iter_batches(), END)
    assert sum(row < 2000 for rows in expected for row in rows) == 27
    for loop in by_rank[0]:
        steps = rows_by_step([enumerate(seen[loop]) for seen in by_rank])
        assert list(steps.values()) == expected, loop


def staged_under_transformers(paths):
    def make():
        stages = [Stage(24, 8, seq_len=2), Stage(48, 16, seq_len=4, weights={"a": 0, "b": 1})]
        return mixture(paths, stages=stages)

    accumulation = make().ordered_dataset().accumulation
    seen = under_transformers(make, steps=(4, 6), gradient_accumulation_steps=accumulation)
    steps = [
        [row for one in step for row in one["input_ids"].tolist()] for step in make().iter_steps()
    ]
    return [first + second for first, second in zip(seen[::2], seen[1::2], strict=True)], steps


def test_the_transformers_trainer_follows_stages(paths):
    ((seen, expected),) = finish([start(staged_under_transformers, paths)])
    assert seen == expected
    assert [len(rows[0]) for rows in seen] == [2, 2, 2, 4, 4, 4]
    with pytest.raises(ValueError, match="2 or 4 rows"):
        mixture(paths, stages=[Stage(16, 8), Stage(16, 16)]).ordered_dataset()


def same(batch, other):
    if isinstance(batch, tuple):
        batch, other = dict(enumerate(batch)), dict(enumerate(other))
    return batch.keys() == other.keys() and all(
        torch.equal(*map(torch.as_tensor, (batch[key], other[key]))) for key in batch
    )


@pytest.mark.parametrize("batch_format", ["hf", "xy"])
@pytest.mark.parametrize(
    "chunking", [PerDocument(), Packed(random_offset=True), Packed(isolate_documents=True)]
)
def test_the_ordered_dataset_and_collator_give_the_loaders_batches(
    tmp_path, chunking, batch_format
):
    file = write_jsonl(tmp_path / "a.jsonl", sentences(20))
    options = {"tokenizer": "byte", "seq_len": 128, "batch_size": 3, "split": (1, 0)}
    # The Transformers Trainer counts a step's targets itself.
    options["token_weighted"] = False
    data = TextFilesDM(file, chunking=chunking, batch_format=batch_format, **options)
    rows, ours = data.ordered_dataset(), data.train_dataloader()
    theirs = DataLoader(rows, 3, collate_fn=data.collator)
    for epoch in range(2):
        rows.set_epoch(epoch)
        assert all(same(*pair) for pair in zip(theirs, ours, strict=True))
    dataset = data.train_dataset
    assert same(data.collator([dataset[n] for n in range(4)]), dataset.batch(range(4)))


def test_a_mixtures_dataset_follows_its_weights(paths):
    data = mixture(paths, batch_size=1)
    rows, wanted = data.train_dataset, taken(data.iter_batches(), 28)
    for epoch in range(2):
        rows.set_epoch(epoch)
        assert list(map(numbers_of, DataLoader(rows))) == wanted[14 * epoch :][:14]
    assert sum(number < 2000 for (number,) in wanted) == 21
    assert [len(source) for source in rows.sources.values()] == [7, 14]


def test_a_loader_that_would_take_other_steps_is_refused(paths):
    data = mixture(paths)
    # With several GPUs and one process, the Transformers Trainer multiplies the batch size.
    for options in ({"batch_size": 4}, {"batch_size": 2, "sampler": [2, 3, 0, 1]}):
        with pytest.raises(ValueError, match="read in order, 2 rows.*torchrun"):
            list(DataLoader(data.ordered_dataset(), **options))
    staged = mixture(paths, stages=[Stage(16, 8)])
    with pytest.raises(ValueError, match="cannot follow stages.*ordered_dataset"):
        next(iter(DataLoader(staged.train_dataset, 2)))
    with pytest.raises(ValueError, match="num_train_epochs=1"):
        staged.ordered_dataset().set_epoch(1)


def test_a_second_iterator_moves_nothing(path):
    expected, data = order(path, 9), numbered_data(path, batch_size=2)
    batches = data.iter_batches()
    assert taken(batches, 3) == expected[:3]
    state, looking = data.state_dict(), data.iter_batches(peek=True)
    with pytest.raises(ValueError, match="peek=True"):
        next(data.iter_batches())
    assert data.state_dict() == state
    assert taken(batches, 1) == taken(looking, 1) == expected[3:4]
    assert taken(copy.deepcopy(data).iter_batches(), 1) == expected[4:5]
    batches = data.iter_batches()
    assert taken(batches, 2) == expected[4:6]
    assert data.state_dict()["step"] == 6


@pytest.mark.parametrize("steps", [0, 3, 11])
def test_a_loop_that_fetches_ahead_resumes_with_the_batch_that_it_held(path, steps):
    data, resumed = (numbered_data(path, batch_size=2) for _ in range(2))
    held = taken(data.iter_batches(fetch_ahead=True), steps + 1)[-1]
    resumed.load_state_dict(data.state_dict())
    assert taken(resumed.iter_batches(fetch_ahead=True), 1) == [held] == order(path, steps + 1)[-1:]


@pytest.mark.parametrize("stop", [3, 11, 21])
@pytest.mark.parametrize("batch_size", [2, 5])
def test_a_loader_resumes_as_iter_batches_does(path, stop, batch_size):
    data = numbered_data(path, batch_size=2)
    batches = (batch for _ in count() for batch in data.train_dataloader())
    taken(batches, stop)
    if stop % 11:  # the epoch is under way, so a look does not take its place
        next(iter(data.train_dataloader()))
    assert data.state_dict()["step"] == stop
    one, other = (numbered_data(path, batch_size=batch_size) for _ in range(2))
    loader = one.train_dataloader()
    for resumed in (one, other):
        resumed.load_state_dict(data.state_dict())
    next(iter(loader))
    assert taken((batch for _ in count() for batch in loader), 25) == taken(
        other.iter_batches(), 25
    )


class Wrapper(LightningDataModule):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def train_dataloader(self):
        return self.inner.train_dataloader()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


@pytest.mark.parametrize("stop", [3, 11, 14])
def test_a_fit_resumes_on_a_wrapper(path, stop):
    seen = []
    for resume, steps in ((None, stop), ("a.ckpt", 26)):
        trainer, model = quiet_trainer(max_steps=steps), Recorder()
        trainer.fit(model, Wrapper(numbered_data(path, batch_size=2)), ckpt_path=resume)
        trainer.save_checkpoint("a.ckpt")
        seen += [rows for _, rows in model.seen]
    assert seen == order(path, 26)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_bare_loaders_run_goes_on_only_with_the_datamodule(path, accumulation):
    def fit(data, steps, resume=None):
        trainer = quiet_trainer(max_steps=steps, accumulate_grad_batches=accumulation)
        trainer.fit(model := Recorder(), data, ckpt_path=resume)
        trainer.save_checkpoint(f"{steps}.ckpt")
        return model.seen

    make = partial(numbered_data, path, batch_size=2)
    first = fit(make().train_dataloader(), 3)
    with pytest.raises(ValueError, match="cannot resume inside an epoch.*datamodule="):
        fit(make().train_dataloader(), 15, "3.ckpt")
    assert first + fit(make(), 15, "3.ckpt") == fit(make(), 15)


@pytest.mark.parametrize("stages", [None, [Stage(96, 12, seq_len=2)]])
def test_a_batch_tells_where_its_rows_came_from(paths, stages):
    data = mixture(paths, with_origin=True, stages=stages, token_weighted=True)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=257, n_layer=1, n_embd=4, n_head=1))
    assert data.source_names == ["a", "b"]
    for batch in islice(data.iter_batches(), 16):
        columns = (batch[key].tolist() for key in ("input_ids", "source_index", "row_index"))
        for row, source, index in zip(*columns, strict=True):
            whole = str(1000 * (source + 1) + index)
            assert data.decode(row) in (whole, whole[:2], whole[2:])
        assert model(**batch).loss.isfinite()


def test_evaluation_batches_name_their_source_too(paths):
    sources = [numbered_data(paths[0]), numbered_data(paths[1], val_path=paths[1])]
    (loader,) = MixtureDM(sources, with_origin=True).val_dataloader().values()
    batch = next(iter(loader))
    assert batch["source_index"].tolist() == [1] * 8
    assert (batch["row_index"] + 2000).tolist() == numbers_of(batch)


def test_a_trainer_takes_an_evaluation_loader_for_anything(path):
    data, model = numbered_data(path, val_path=path, batch_size=5), Recorder()
    predicted = quiet_trainer().predict(model, data.val_dataloader())
    quiet_trainer().validate(model, data.val_dataloader())
    assert predicted == model.evaluated
    assert [row for rows in predicted for row in rows] == list(range(23))


def test_a_loader_takes_up_an_epoch_that_was_cut_short(path):
    data, model = numbered_data(path, batch_size=2), Recorder()
    quiet_trainer(max_epochs=3, limit_train_batches=3).fit(model, Wrapper(data))
    assert [rows for _, rows in model.seen] == order(path, 9)
    assert data.tokens_seen == 9 * 2 * 4


def test_what_cannot_be_exact_is_refused(path):
    data = numbered_data(path, batch_size=2)
    next(data.iter_batches())
    data.load_state_dict(data.state_dict())
    with pytest.raises(ValueError, match="cannot go on from the state"):
        data.ordered_dataset()
    with pytest.raises(ValueError, match="cannot follow skip_steps"):
        numbered_data(path, skip_steps=[(1, 2)]).train_dataloader()
