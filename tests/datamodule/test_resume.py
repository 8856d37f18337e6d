"""What a checkpoint holds, and what happens when it does not fit."""

import shutil
from itertools import islice

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from lightning import Callback, seed_everything
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    GradientAccumulationScheduler,
    LearningRateFinder,
    ModelCheckpoint,
)
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from lm_datamodules import MixtureDM, Packed, TextFilesDM, TokenFilesDM

from support import quiet_trainer
from support.tokenizers import small_tokenizer
from support.training import Recorder, numbered_data, numbers_of, write_numbered

ROWS = 41


@pytest.fixture
def path(tmp_path):
    return write_numbered(tmp_path / "rows.txt", ROWS)


def fit(data, resume=None, save=None, model=None, **options):
    """The rows of each batch."""
    model = model or Recorder()
    trainer = quiet_trainer(**options)
    trainer.fit(model, data, ckpt_path=resume, weights_only=True)
    if save:
        trainer.save_checkpoint(save)
    return [rows for _, rows in model.seen]


def order(path, count, **options):
    batches = numbered_data(path, **{"batch_size": 2} | options).iter_batches()
    return [numbers_of(batch) for batch in islice(batches, count)]


@pytest.fixture
def stopped(path):
    """A checkpoint after three steps of two rows."""
    fit(numbered_data(path, batch_size=2), save="3.ckpt", max_steps=3)
    return "3.ckpt"


def test_a_step_of_another_size_is_logged(path, stopped, caplog):
    fit(numbered_data(path, batch_size=1), stopped, max_steps=4, accumulate_grad_batches=2)
    assert "a step has" not in caplog.text
    fit(numbered_data(path, batch_size=1), stopped, max_steps=4)
    assert "From step 3, a step has 1 row in place of 2." in caplog.text


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, r"seed \(0 against 1\)"),
        ({"seq_len": 8}, r"seq_len \(4 against 8\)"),
        ({"chunking": Packed(offset=4)}, r"chunking \(Packed\(\) against Packed\(offset=4\)\)"),
        ({"add_eos": True}, "tokens"),
        ({"shuffle": False}, "shuffle"),
    ],
)
def test_other_data_is_refused_or_started_afresh(path, stopped, change, named, caplog):
    with pytest.raises(ValueError, match=f'differs .* {named}.*on_data_change="restart"'):
        fit(numbered_data(path, batch_size=2, **change), stopped, max_steps=5)
    change = change | {"batch_size": 2, "on_data_change": "restart"}
    first = fit(numbered_data(path, **change), stopped, save="5.ckpt", max_steps=5)
    assert "Starting this data from its beginning" in caplog.text
    # Left in the configuration, it does not restart the data again.
    then = fit(numbered_data(path, **change), "5.ckpt", max_steps=7)
    assert first + then == fit(numbered_data(path, **change), stopped, max_steps=7)
    is_shuffled_alike = change.keys() & {"seed", "shuffle"}
    assert (first + then == order(path, 4, **change)) == bool(is_shuffled_alike)


def test_one_changed_token_is_noticed_even_under_another_class(path, stopped):
    class Renamed(TextFilesDM):
        pass

    options = {"tokenizer": "byte", "seq_len": 4, "add_eos": False, "split": (1, 0)}
    assert fit(Renamed(path, batch_size=2, **options), stopped, max_steps=5) == order(path, 5)[3:]
    path.write_text(path.read_text().replace("0020", "0021"))
    with pytest.raises(ValueError, match="rows.txt was written to"):
        fit(Renamed(path, **options), stopped, max_steps=5)


def test_moved_text_and_a_rebuilt_cache_resume(path, stopped, cache):
    wanted = order(path, 5)[3:]
    shutil.rmtree(cache)
    moved = path.rename(path.with_name("elsewhere.txt"))
    assert fit(numbered_data(moved, batch_size=2), stopped, max_steps=5) == wanted


def test_evaluating_a_checkpoint_on_other_data(path, stopped):
    model = Recorder()
    data = numbered_data(path, val_path=path, seed=9, batch_size=ROWS)
    quiet_trainer().validate(model, data, ckpt_path=stopped, verbose=False)
    assert model.evaluated == [list(range(ROWS))]


def test_a_checkpoint_with_no_data_state(path):
    model = Recorder(len)
    trainer = quiet_trainer(
        max_epochs=1,
        max_steps=3,
        enable_checkpointing=True,
        callbacks=[ModelCheckpoint(".", "plain", every_n_train_steps=3)],
    )
    trainer.fit(model, DataLoader([{"input_ids": torch.zeros(4, dtype=torch.long)}] * 9))
    with pytest.raises(ValueError, match='no data state.*on_data_change="restart"'):
        fit(numbered_data(path, batch_size=2), "plain.ckpt", max_epochs=1)
    data = numbered_data(path, batch_size=2, on_data_change="restart")
    assert fit(data, "plain.ckpt", max_epochs=1) == order(path, 20)


def test_a_state_from_a_later_release_is_refused(path):
    with pytest.raises(ValueError, match="format 99.*Upgrade"):
        numbered_data(path).load_state_dict({"format": 99})


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_made_before_the_state_is_restored(path, stopped, workers):
    class Scheduled(Recorder):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 20
            return super().configure_optimizers()

    data = numbered_data(path, batch_size=2, num_workers=workers)
    assert fit(data, stopped, model=Scheduled(), max_epochs=1) == order(path, 20)[3:]


def test_validation_is_whole_after_a_resume(path):
    def data():
        return numbered_data(path, val_path=path, batch_size=2, eval_batch_size=10)

    saver = ModelCheckpoint(".", "validated")
    fit(data(), max_steps=3, val_check_interval=3, enable_checkpointing=True, callbacks=[saver])
    fit(data(), "validated.ckpt", model=(model := Recorder()), max_steps=6, val_check_interval=3)
    assert [row for rows in model.evaluated for row in rows] == list(range(ROWS))


def test_an_elastic_epoch_ends_with_its_pass_and_validates_there(path):
    fit(numbered_data(path, val_path=path, batch_size=2), save="a.ckpt", max_steps=3)
    data, model = numbered_data(path, val_path=path, batch_size=5, eval_batch_size=99), Recorder()
    fit(data, "a.ckpt", model=model, max_epochs=1, accumulate_grad_batches=3)
    assert [step for step, _ in model.seen] == [3, 3, 3, 4, 4, 4, 5]
    assert len(model.evaluated) == 1


def test_fitting_again_goes_on_with_the_same_trainer_and_starts_over_with_another(path):
    data, model, trainer = numbered_data(path, batch_size=2), Recorder(), quiet_trainer(max_steps=3)
    trainer.fit(model, data)
    trainer.fit_loop.epoch_loop.max_steps = 25
    trainer.fit(model, data)
    assert [rows for _, rows in model.seen] == order(path, 25)
    assert fit(data, max_steps=2) == order(path, 2)


def test_a_limited_epoch_takes_up_where_the_last_one_stopped(path):
    data = numbered_data(path, batch_size=2)
    assert fit(data, limit_train_batches=7, max_epochs=4) == order(path, 28)


def test_an_accumulation_schedule(path):
    def run(**options):
        schedule = GradientAccumulationScheduler({0: 3, 1: 2})
        return fit(numbered_data(path, batch_size=2), callbacks=[schedule], **options)

    assert run(max_epochs=1, save="a.ckpt") + run(resume="a.ckpt", max_epochs=3) == order(path, 60)


def test_manual_optimization_with_two_steps_a_batch(path):
    class Manual(Recorder):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch):
            self.manual_backward(super().training_step(batch))
            self.optimizers().step()
            self.optimizers().step()

    first = fit(numbered_data(path, batch_size=2), save="a.ckpt", model=Manual(), max_steps=6)
    then = fit(numbered_data(path, batch_size=2), "a.ckpt", model=Manual(), max_epochs=2)
    assert first + then == order(path, 40)


def test_skipped_steps_leave_out_their_rows_and_no_others(path):
    def by_step(skips, resume=None, save=None, **options):
        data, model = numbered_data(path, batch_size=3, skip_steps=skips), Recorder()
        fit(data, resume, save, model, accumulate_grad_batches=2, **options)
        steps = sorted({step for step, _ in model.seen})
        return [[rows for at, rows in model.seen if at == step] for step in steps]

    plain = by_step([], max_epochs=3)

    @given(st.integers(0, 10), st.integers(1, 3), st.integers(1, 11))
    @example(6, 1, 6)
    def check(first, count, stop_at):
        skips = [(first, first + count)]
        before = by_step(skips, save="a.ckpt", max_steps=stop_at)
        after = by_step(skips, "a.ckpt", max_epochs=3)
        assert before + after == plain[:first] + plain[first + count :]

    check()


def test_a_skip_added_too_late(path, stopped):
    data = numbered_data(path, batch_size=2, skip_steps=[(3, 5), (4, 6)])
    wanted = order(path, 10)
    assert fit(data, stopped, max_steps=6) == [wanted[5], wanted[8], wanted[9]]
    with pytest.raises(ValueError, match="at step 3.*at or before step 2"):
        fit(numbered_data(path, batch_size=2, skip_steps=[(2, 5)]), stopped, max_steps=6)


class Halving(Recorder):
    """Halves its rate each epoch, and may end each epoch early."""

    def __init__(self, ends_at=None):
        super().__init__(
            lambda batch: (self.current_epoch, self.optimizers().param_groups[0]["lr"])
        )
        self.ends_at = ends_at

    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == self.ends_at else None

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([self.table], lr=1 / 64)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


@pytest.mark.parametrize("change", [{"batch_size": 8}, {"batch_size": 2, "skip_steps": [(18, 22)]}])
def test_a_restart_that_ends_an_epoch_steps_its_scheduler(path, change):
    fit(numbered_data(path, batch_size=2), save="a.ckpt", model=Halving(), max_steps=18)
    assert fit(numbered_data(path, **change), "a.ckpt", model=Halving(), max_steps=19) == [
        (1, 1 / 128)
    ]


def test_an_epoch_that_the_model_ended_stays_ended(path):
    fit(numbered_data(path, batch_size=2), save="a.ckpt", model=Halving(3), max_epochs=1)
    rates = fit(numbered_data(path, batch_size=2), "a.ckpt", model=Halving(3), max_epochs=2)
    assert rates == [(1, 1 / 128)] * 3


def test_an_epoch_that_a_skip_shortens_still_validates(path):
    data = numbered_data(path, val_path=path, batch_size=2, eval_batch_size=99, skip_steps=[(1, 3)])
    fit(data, model=(model := Recorder()), max_epochs=2, val_check_interval=20)
    assert len(model.evaluated) == 2


def test_a_position_outlives_its_trainer_and_its_skips_are_not_made_twice(path):
    class Subclass(TextFilesDM):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.save_hyperparameters()

    options = {"tokenizer": "byte", "seq_len": 4, "add_eos": False, "split": (1, 0)}
    data = Subclass(path, batch_size=2, chunking=Packed(), skip_steps=[(1, 2)], **options)
    fit(data, save="a.ckpt", max_steps=2)
    state = data.state_dict()
    assert numbers_of(next(data.iter_batches())) == order(path, 4)[3]
    assert data.state_dict() == state
    loaded = Subclass.load_from_checkpoint("a.ckpt", weights_only=True)
    assert fit(loaded, max_steps=3) == order(path, 6)[3:]


class Tunable(Recorder):
    lr = 0.01


class Forget(Callback):
    def on_train_start(self, trainer, module):
        module.seen.clear()


@pytest.mark.parametrize("as_callback", [False, True])
@pytest.mark.parametrize("finder", ["batch size", "learning rate"])
def test_the_finders_leave_the_order_intact(path, finder, as_callback):
    data, model = numbered_data(path, batch_size=2), Tunable()
    callback = (
        BatchSizeFinder(max_trials=3)
        if finder == "batch size"
        else LearningRateFinder(num_training_steps=25)
    )
    trainer = quiet_trainer(max_epochs=2, callbacks=[Forget(), *[callback] * as_callback])
    if not as_callback and finder == "batch size":
        Tuner(trainer).scale_batch_size(model, datamodule=data, max_trials=3)
    elif not as_callback:
        Tuner(trainer).lr_find(model, datamodule=data, num_training=25)
    trainer.fit(model, data)
    assert data.batch_size == (8 if finder == "batch size" else 2)
    wanted = order(path, ROWS // data.batch_size * 2, batch_size=data.batch_size)
    assert [rows for _, rows in model.seen] == wanted


def test_load_from_checkpoint_with_objects_as_arguments(text_file):
    def describe(batch):
        return batch["input_ids"].tolist()

    def data():
        tokenizer = small_tokenizer()
        tokenizer.add_tokens(["quick fox"])
        source = TextFilesDM([text_file], tokenizer=tokenizer, chunking=Packed(offset=3))
        return MixtureDM({"text": source}, seq_len=8, split=(0.8, 0.2))

    class Wide(Recorder):
        def __init__(self):
            super().__init__(describe)
            self.table = torch.nn.Parameter(torch.zeros(500, 2))

    seed_everything(5)
    whole = fit(data(), model=Wide(), max_steps=4)
    fit(data(), save="a.ckpt", model=Wide(), max_steps=2)
    seed_everything(6)
    loaded = MixtureDM.load_from_checkpoint("a.ckpt", weights_only=True)
    assert describe(next(loaded.iter_batches())) == whole[2]
    assert fit(loaded, "a.ckpt", model=Wide(), max_steps=4) == whole[2:]


@pytest.mark.parametrize("workers", [0, 2])
def test_iter_batches_resumes_at_any_batch_size(path, workers):
    rows = [row for (row,) in order(path, 30, batch_size=1)]
    data = numbered_data(path, batch_size=2, num_workers=workers)
    batches = data.iter_batches()
    assert [numbers_of(next(batches)) for _ in range(2)] == [rows[:2], rows[2:4]]
    torch.save(data.state_dict(), "data.pt")
    assert numbers_of(next(data.iter_batches(peek=True))) == rows[4:6]
    data.load_state_dict(torch.load("data.pt", weights_only=True))
    assert numbers_of(next(batches)) == rows[4:6]
    other = numbered_data(path, batch_size=3)
    other.load_state_dict(torch.load("data.pt", weights_only=True))
    assert numbers_of(next(other.iter_batches(rank=1, world_size=2))) == rows[7:10]


def test_resuming_near_the_end_of_a_trillion_tokens(tmp_path):
    """It would not finish if anything were replayed, or if the order were held in memory."""
    with (tmp_path / "huge.bin").open("wb") as file:
        file.truncate(2 * 10**12)
        file.seek(2 * 10**12 - 2048)
        file.write(b"\x07\x00" * 1024)
    for shuffle in (True, False):
        data = TokenFilesDM(file.name, dtype="uint16", split=(1, 0), batch_size=1, shuffle=shuffle)
        next(data.iter_batches())
        last = 10**12 // 1024 - 1
        data.load_state_dict(data.state_dict() | {"step": last, "position": last})
        assert next(data.iter_batches())["input_ids"].unique().tolist() == [0 if shuffle else 7]
