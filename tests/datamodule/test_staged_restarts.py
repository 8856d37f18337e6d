"""However a run in stages is stopped, edited or driven, it takes the unbroken run's tokens."""

import csv
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from lm_datamodules import MixtureDM, Stage, TextFilesDM, TokenFilesDM

from support import quiet_trainer
from support.restarts import STOPS, Leg, run_legs, texts_of
from support.training import Recorder, numbered_data, write_numbered

# Of 4, 3 and 2 steps. The first two end in the middle of one of the next one's rows.
STAGES = [Stage(64, 16, 4), Stage(108, 36, 6), Stage(144, 72, 12)]
MIXED = [STAGES[0], Stage(108, 36, 6, [1, 3]), Stage(144, 72, 12, [1, 0])]
SIZES = {"seq_len": 12, "batch_size": 1}


def single(folder, **options):
    return numbered_data(folder / "a.txt", val_path=folder / "val.txt", **SIZES | options)


def mixture(folder, weights=(2, 1), **options):
    shared = {"val_path": folder / "val.txt", "seq_len": 12}
    sources = {n: numbered_data(folder / f"{n}.txt", **shared) for n in "abc"[: len(weights)]}
    return MixtureDM(sources, weights, **SIZES | options)


@pytest.fixture(autouse=True)
def files(tmp_path):
    for number, (name, rows) in enumerate({"a": 60, "b": 21, "c": 30, "val": 6}.items()):
        write_numbered(tmp_path / f"{name}.txt", rows, 1000 * number)


def by_step(batches):
    steps = {}
    for step, rows, *_ in batches:
        steps[step] = steps.get(step, b"") + b"".join(rows)
    return list(steps.values())


def unbroken(data):
    return [b"".join(row for one in step for row in texts_of(one)) for step in data.iter_steps()]


def check(make, legs, folder, expected=None, **options):
    batches, _ = run_legs(make, legs, folder / "run", **options)
    expected = expected or unbroken(make())
    assert by_step(batches) == expected
    last = torch.load(folder / "run" / f"{len(legs) - 1}.ckpt")
    assert last["lr_schedulers"][0]["last_epoch"] == last["global_step"] == len(expected)


def fit(data, model=None, resume=None, **options):
    trainer = quiet_trainer(**options)
    trainer.fit(model := model or Recorder(texts_of), data, ckpt_path=resume, weights_only=True)
    trainer.save_checkpoint("last.ckpt")
    return by_step(model.seen)


@pytest.mark.parametrize("interval", [1.0, 2])
@pytest.mark.parametrize("stop", STOPS)
def test_every_kind_of_stop(tmp_path, stop, interval):
    make = partial(mixture, tmp_path, stages=MIXED, skip_steps=[(3, 5), (7, 8)])
    if interval == 1.0:
        make = partial(single, tmp_path, stages=STAGES)
    # In the middle of a step, at the end of one, and at the end of a stage.
    afters = (3, 3, 1) if "batch" in stop or stop in ("sigterm", "max_steps") else (1, 2, 1)
    legs = [Leg(stop, after, batch_size=size) for size, after in enumerate(afters, 1)]
    check(make, [*legs, Leg(batch_size=1)], tmp_path, val_check_interval=interval)


def test_a_stop_after_every_step(tmp_path):
    make = partial(mixture, tmp_path, stages=MIXED, skip_steps=[(0, 1), (4, 6)])
    legs = [Leg("max_steps", batch_size=1 + step % 3) for step in range(9)]
    check(make, [*legs, Leg()], tmp_path)


def test_other_devices_and_workers(tmp_path):
    legs = [Leg("batch_end", 3, 1, 1, workers=2), Leg("batch_end", 4, 2, 1), Leg(None, 1, 3, 1)]
    check(partial(mixture, tmp_path, stages=MIXED), legs, tmp_path)


def test_a_skip_takes_the_later_steps_tokens(tmp_path):
    plain = unbroken(single(tmp_path, stages=[Stage(160, 16, 4)]))
    data = single(tmp_path, stages=[Stage(64, 16, 4), Stage(48)], skip_steps=[(2, 5)])
    assert fit(data) == plain[:2] + plain[5:]
    assert data.tokens_seen == 112


@pytest.mark.parametrize("stop", [Leg("max_steps", 7), Leg("max_steps", 5), Leg("epoch_end", 2)])
@pytest.mark.parametrize(
    "future",
    [
        [Stage(180, 36, 6, [1, 3]), MIXED[2]],
        [MIXED[1], Stage(24, 8, 2, [0, 1]), Stage(48, 24, 12)],
        [MIXED[1]],
    ],
    ids=["longer", "new", "dropped"],
)
def test_an_edit_of_the_future(tmp_path, stop, future):
    edited = partial(mixture, tmp_path, stages=[MIXED[0], *future])
    makers = iter([partial(mixture, tmp_path, stages=MIXED), edited])
    check(lambda **sizes: next(makers)(**sizes), [stop, Leg()], tmp_path, unbroken(edited()))


def test_a_source_is_added_after_the_end(tmp_path):
    stages = [STAGES[0], Stage(108, 36, 6, [1, 3, 0]), Stage(144, 72, 12, [1, 1, 2])]
    edited = partial(mixture, tmp_path, (2, 1, 0), stages=stages)
    makers = iter([partial(mixture, tmp_path, stages=MIXED[:2]), edited])
    check(lambda **sizes: next(makers)(**sizes), [Leg(), Leg()], tmp_path, unbroken(edited()))


class ByHand(Recorder):
    def __init__(self):
        super().__init__(texts_of)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch))
        if (batch_idx + 1) % self.trainer.accumulate_grad_batches == 0:
            self.optimizers().step()
            self.optimizers().zero_grad()


@pytest.mark.parametrize("model", [partial(Recorder, texts_of), ByHand], ids=["auto", "manual"])
class TestTheTrainersOwnSettings:
    @pytest.mark.parametrize(
        ("options", "steps"),
        [({"max_epochs": 2}, 7), ({"max_steps": 5}, 5), ({"max_epochs": 9, "max_steps": 99}, 9)],
    )
    def test_a_limit_and_then_the_rest(self, tmp_path, model, options, steps):
        make = partial(single, tmp_path, stages=STAGES)
        expected = unbroken(make())
        assert fit(make(), model(), **options) == expected[:steps]
        assert fit(data := make(batch_size=2), model(), "last.ckpt") == expected[steps:]
        assert data.tokens_seen == len(b"".join(expected))

    def test_fast_dev_run(self, tmp_path, model):
        make = partial(single, tmp_path, stages=STAGES)
        for count in (1, 3):
            fit(make(), module := model(), fast_dev_run=count)
            batches = islice(make().iter_batches(), count)
            assert [rows for _, rows in module.seen] == list(map(texts_of, batches))

    def test_a_second_fit(self, tmp_path, model):
        data = single(tmp_path, stages=STAGES[:2])
        module, trainer = model(), quiet_trainer(max_steps=2)
        trainer.fit(module, data)
        trainer.fit_loop.epoch_loop.max_steps = -1
        trainer.fit(module, data)
        trainer.fit(module, data)
        data.stages = STAGES
        trainer.fit(module, data)
        assert by_step(module.seen) == unbroken(single(tmp_path, stages=STAGES))

    def test_load_from_checkpoint(self, tmp_path, model):
        fit(single(tmp_path, stages=STAGES), model(), max_steps=5)
        data = TextFilesDM.load_from_checkpoint("last.ckpt")
        assert (data.stages, data.total_steps) == (tuple(STAGES), 9)
        assert fit(data, model()) == unbroken(single(tmp_path, stages=STAGES))[5:]

    @pytest.mark.parametrize("steps", [3, 9])
    def test_a_checkpoint_with_no_data_state(self, tmp_path, model, steps):
        make = partial(single, tmp_path, stages=STAGES)
        fit(make(), model(), max_steps=steps)
        checkpoint = torch.load("last.ckpt")
        del checkpoint["TextFilesDM"]
        torch.save(checkpoint, "bare.ckpt")
        with pytest.raises(ValueError, match="has no data state"):
            fit(make(), model(), "bare.ckpt")
        assert fit(make(on_data_change="restart"), model(), "bare.ckpt") == unbroken(make())


def test_two_optimizer_steps_for_each_step(tmp_path):
    class Twice(ByHand):
        def training_step(self, batch, batch_idx):
            self.manual_backward(Recorder.training_step(self, batch))
            if (batch_idx + 1) % self.trainer.accumulate_grad_batches == 0:
                self.optimizers().step()
                self.optimizers().step()

    make, logger = partial(single, tmp_path, stages=STAGES), CSVLogger(".", version=0)
    first = fit(make(), Twice(), max_epochs=1)
    rest = fit(
        make(), Twice(), "last.ckpt", logger=logger, log_every_n_steps=1, limit_val_batches=0
    )
    assert b"".join(first + rest) == (text := b"".join(unbroken(make())))
    assert len(b"".join(first)) == 64
    with open("lightning_logs/version_0/metrics.csv") as file:
        assert float([*csv.DictReader(file)][-1]["data/tokens_seen"]) == len(text)


def test_a_mixture_of_token_files(tmp_path):
    for name, first in (("a", 0), ("b", 120)):
        np.save(tmp_path / f"{name}.npy", np.arange(first, first + 120, dtype="u2"))

    def make(**options):
        sources = {name: TokenFilesDM(tmp_path / f"{name}.npy", split=(1, 0)) for name in "ab"}
        return MixtureDM(sources, [2, 1], stages=MIXED, **SIZES | options)

    check(make, [Leg("batch_end", 5, batch_size=1), Leg()], tmp_path)
