"""Lightning's less travelled paths: own fetching, tuners, sharded prediction and DeepSpeed."""

import os
from importlib import import_module
from importlib.util import find_spec
from itertools import chain, islice

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import (
    BasePredictionWriter,
    GradientAccumulationScheduler,
    LearningRateFinder,
)
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.tuner import Tuner

from lm_datamodules import Stage, TextFilesDM

from support import quiet_trainer
from support.processes import run_ranks
from support.strategies import CpuFSDP
from support.training import Recorder, numbered_data, numbers_of, rows_by_step, write_numbered


@pytest.fixture
def path(tmp_path):
    return write_numbered(tmp_path / "rows.txt", 41)


def order(path, count, **options):
    batches = numbered_data(path, **{"batch_size": 2} | options).iter_batches()
    return [numbers_of(batch) for batch in islice(batches, count)]


def fit(model, data, resume=None, **options):
    trainer = quiet_trainer(**options)
    trainer.fit(model, data, ckpt_path=resume)
    trainer.save_checkpoint("last.ckpt")
    return model


def rows_of(model):
    return [rows for _, rows in model.seen]


class Fetcher(Recorder):
    """Takes `counts` batches in turn. A call that runs out of batches records none."""

    def __init__(self, *counts, by_hand=False):
        super().__init__()
        self.counts, self.automatic_optimization = counts, not by_hand

    def training_step(self, dataloader_iter):
        count = self.counts[self.trainer.fit_loop.epoch_loop.batch_idx % len(self.counts)]
        batches = [next(dataloader_iter)[0] for _ in range(count)]
        loss = sum(Recorder.training_step(self, batch) for batch in batches)
        if not self.automatic_optimization:
            self.zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss


@pytest.mark.parametrize(
    ("counts", "accumulation", "by_hand", "stop"),
    [
        ((2,), 1, False, 3),
        ((2,), 1, False, 10),
        ((2,), 2, False, 7),
        ((2,), 1, True, 13),
        ((1, 3), 1, False, 3),
        ((1,), 3, False, 8),
    ],
)
def test_a_step_that_fetches_for_itself(path, counts, accumulation, by_hand, stop):
    def run(resume=None, **options):
        model, data = Fetcher(*counts, by_hand=by_hand), numbered_data(path, batch_size=2)
        return fit(model, data, resume, accumulate_grad_batches=accumulation, **options)

    whole, first, then = run(max_epochs=3), run(max_steps=stop), run("last.ckpt", max_epochs=3)
    assert rows_of(whole) == order(path, 60)
    assert first.seen + then.seen == whole.seen
    assert then.table.equal(whole.table)


@pytest.mark.parametrize("staged", [False, True])
def test_own_fetching_accumulates_the_gradients_of_a_whole_step(path, staged):
    stages = {"stages": [Stage(48, tokens_per_step=16), Stage(72, tokens_per_step=24)]}
    pace = {} if staged else {"accumulate_grad_batches": 3, "max_epochs": 2}
    given, fetching = (
        fit(model, numbered_data(path, batch_size=2, **stages if staged else {}), **pace)
        for model in (Recorder(), Fetcher(1))
    )
    assert fetching.seen == given.seen
    assert fetching.table.equal(given.table)


def test_a_batch_left_over_does_not_become_an_epoch(path):
    model = fit(Fetcher(3), numbered_data(path, batch_size=2), max_epochs=2)
    assert rows_of(model) == order(path, 18) + order(path, 38)[20:]


def test_own_fetching_says_what_it_cannot_keep_exact(path):
    data = numbered_data(path, batch_size=2)
    with pytest.raises(ValueError, match="a resume would repeat"):
        fit(Fetcher(1, 2), data, max_steps=2, accumulate_grad_batches=2)
    with pytest.raises(ValueError, match="skip_steps and num_items_in_batch count 1"):
        fit(Fetcher(2), numbered_data(path, batch_size=2, skip_steps=[(4, 5)]), max_steps=2)
    staged = {"batch_size": 2, "stages": [Stage(tokens=64)]}
    assert rows_of(fit(Fetcher(1), numbered_data(path, **staged))) == order(path, 8, **staged)
    with pytest.raises(ValueError, match="one batch a call"):
        fit(Fetcher(2), numbered_data(path, **staged))


class Tunable(Recorder):
    lr = 0.01


class Forget(Callback):
    def on_train_start(self, trainer, module):
        module.seen.clear()


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("trial", ["lr_find", "scale", "callback", "fast_dev_run"])
def test_a_trial_keeps_a_loaded_position(path, trial, staged):
    options = {"stages": [Stage(tokens=800, tokens_per_step=8)]} if staged else {}
    fit(Recorder(), numbered_data(path, batch_size=2, **options), max_steps=23)
    data, model = TextFilesDM.load_from_checkpoint("last.ckpt"), Tunable()
    state = data.state_dict()
    finders = [LearningRateFinder(num_training_steps=4)] * (trial == "callback")
    trainer = quiet_trainer(max_steps=5, callbacks=[Forget(), *finders])
    if trial == "lr_find":
        Tuner(trainer).lr_find(model, datamodule=data, num_training=4)
    elif trial == "scale":
        Tuner(trainer).scale_batch_size(model, datamodule=data, max_trials=2)
        data.batch_size = 2
    elif trial == "fast_dev_run":
        quiet_trainer(fast_dev_run=2).fit(model, data)
    assert data.state_dict() == state
    trainer.fit(model, data)
    assert rows_of(model) == order(path, 28, **options)[23:]
    assert data.tokens_seen == 28 * 8


@pytest.mark.parametrize(
    ("mode", "memory", "found"), [("power", 99, 32), ("binsearch", 99, 30), ("power", 20, 16)]
)
def test_the_batch_size_search_stops_at_a_small_corpus(path, mode, memory, found):
    class Limited(Recorder):
        def training_step(self, batch):
            if len(batch["input_ids"]) > memory:
                raise RuntimeError("CUDA out of memory.")
            return super().training_step(batch)

    data, model = numbered_data(path, batch_size=2), Limited()
    trainer = quiet_trainer(max_steps=2, callbacks=[Forget()])
    assert Tuner(trainer).scale_batch_size(model, datamodule=data, mode=mode) == found
    trainer.fit(model, data)
    assert rows_of(model) == order(path, 2, batch_size=found)


@pytest.mark.parametrize("stop", [2, 7, 9])
def test_an_accumulation_schedule_resumes_mid_epoch(path, stop):
    def run(resume=None, **options):
        callbacks = [GradientAccumulationScheduler({0: 3, 1: 2})]
        data = numbered_data(path, batch_size=2)
        return fit(Recorder(), data, resume, callbacks=callbacks, **options)

    whole, first, then = run(max_epochs=2), run(max_steps=stop), run("last.ckpt", max_epochs=2)
    assert first.seen + then.seen == whole.seen
    assert then.table.equal(whole.table)


def test_overfitting_resumes_mid_epoch(path):
    def run(steps, resume=None):
        data = numbered_data(path, batch_size=2)
        return fit(Recorder(), data, resume, overfit_batches=4, max_steps=steps).seen

    assert run(2) + run(10, "last.ckpt") == run(10)


@pytest.mark.parametrize("call", ["fit", "validate", "predict"])
def test_the_other_package_is_told_which_import_to_use(path, call):
    old = pytest.importorskip("pytorch_lightning")
    trainer = old.Trainer(accelerator="cpu", logger=False, max_steps=1)
    with pytest.raises(ValueError, match=r"import lightning\.pytorch as pl"):
        getattr(trainer, call)(old.LightningModule(), datamodule=numbered_data(path))


class Indexes(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        self.batches = batch_indices[0]


def predict_sharded(path):
    def predict(size):
        writer, data = Indexes("epoch"), numbered_data(path, val_path=path, batch_size=size)
        trainer = quiet_trainer(devices=2, strategy=CpuFSDP(), callbacks=[writer])
        return trainer.predict(Recorder(), data), writer.batches

    with pytest.raises(ValueError, match="Raise eval_batch_size"):
        predict(1)
    return predict(4)


def test_sharded_ranks_predict_each_row_once_in_as_many_batches(path):
    (first, first_indexes), (second, second_indexes) = run_ranks(predict_sharded, 2, path)
    assert len(first) == len(second) == 6
    assert sorted(chain(*first, *second)) == list(range(41))
    assert (first, second) == (first_indexes, second_indexes)


def test_the_batch_size_that_lightning_reads_for_deepspeed(path):
    class Reader(Recorder):
        def on_fit_start(self):
            self.size = DeepSpeedStrategy._auto_select_batch_size(self.trainer.strategy)

    assert fit(Reader(), numbered_data(path, batch_size=3), max_steps=1).size == 3


def test_a_strategy_that_takes_no_short_step(path):
    class Accumulating(SingleDeviceStrategy):
        handles_gradient_accumulation = True

    options = {"strategy": Accumulating(), "accumulate_grad_batches": 3, "max_epochs": 3}
    model = fit(Recorder(), numbered_data(path, batch_size=2), **options)
    assert model.seen == [(batch // 3, rows) for batch, rows in enumerate(order(path, 54))]


class CpuDeepSpeed(DeepSpeedStrategy):
    """Lightning's asks for CUDA, and for a device's index."""

    setup_environment = DDPStrategy.setup_environment
    root_device = torch.device("cpu", 0)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


def stop_and_resume_deepspeed(path):
    os.environ["DS_ACCELERATOR"] = "cpu"
    # It would compile an extension for collectives in shared memory.
    import_module("deepspeed.comm.torch").build_shm_op = lambda: None

    def run(steps, resume=None):
        options = {"devices": 2, "strategy": CpuDeepSpeed(stage=2), "accumulate_grad_batches": 3}
        data = numbered_data(path, batch_size=2)
        return fit(Recorder(), data, resume, max_steps=steps, **options)

    whole, first, then = run(8), run(4), run(8, "last.ckpt")
    torch.testing.assert_close(then.table, whole.table)
    return first.seen + then.seen


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")
def test_deepspeed_stops_and_resumes(path):
    steps = rows_by_step(run_ranks(stop_and_resume_deepspeed, 2, path))
    rows = list(chain(*order(path, 24, batch_size=4)))
    assert steps == {step: rows[step * 12 : step * 12 + 12] for step in range(8)}
