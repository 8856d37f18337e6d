"""Each form of the Trainer's arguments works with stages, skips and a resume, or is refused."""

from datetime import timedelta
from functools import partial

import pytest
import torch

from lm_datamodules import Stage

from support import quiet_trainer
from support.training import Recorder, numbered_data, numbers_of, write_numbered

WORKING = [
    {"val_check_interval": "00:00:30:00"},
    {"val_check_interval": timedelta(microseconds=1)},
    {"val_check_interval": {"minutes": 30}, "check_val_every_n_epoch": 2},
    {"val_check_interval": 0.5},
    {"val_check_interval": 2},
    {"val_check_interval": 3, "check_val_every_n_epoch": None},
    {"check_val_every_n_epoch": 2},
    {"max_time": "00:01:00:00"},
    {"max_time": {"hours": 1}, "min_steps": 99, "min_epochs": 9},
    {"max_epochs": -1},
    {"limit_train_batches": 1.0, "limit_val_batches": 1},
    {"limit_val_batches": 0.5, "num_sanity_val_steps": -1},
    {"reload_dataloaders_every_n_epochs": 1},
    {"reload_dataloaders_every_n_epochs": 1, "val_check_interval": 2},
    {"use_distributed_sampler": False, "inference_mode": False},
    {"barebones": True},
    {"gradient_clip_val": 0.5, "precision": "64-true", "profiler": "simple"},
    {"logger": True, "log_every_n_steps": 1, "enable_progress_bar": True},
]
RUNS = {
    "stages": {"stages": [Stage(48, 16), Stage(160, 32)]},
    "skips": {"skip_steps": [(1, 3), (5, 6)]},
    "plain": {},
}


@pytest.fixture
def make(tmp_path):
    val = write_numbered(tmp_path / "val.txt", 8, 1000)
    return partial(numbered_data, write_numbered(tmp_path / "a.txt", 24), val_path=val)


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("options", WORKING, ids=str)
def test_the_rows_are_those_of_a_plain_loop(make, run, options):
    steps = zip(range(8), make(batch_size=4, **RUNS[run]).iter_steps(), strict=False)
    wanted = [(n, row) for n, step in steps for batch in step for row in numbers_of(batch)]
    model = Recorder()
    for last, size, resume in ((4, 4, None), (8, 2, "last.ckpt")):
        accumulation = 1 if run == "stages" else 4 // size
        trainer = quiet_trainer(max_steps=last, accumulate_grad_batches=accumulation, **options)
        trainer.fit(model, make(batch_size=size, **RUNS[run]), ckpt_path=resume)
        trainer.save_checkpoint("last.ckpt")
    assert [(n, row) for n, rows in model.seen for row in rows] == wanted
    if isinstance(options.get("val_check_interval"), timedelta):
        assert len(model.evaluated) > len(model.seen)


@pytest.mark.parametrize(
    "options", [{"overfit_batches": 2}, {"limit_train_batches": 0.5}, {"limit_train_batches": 3}]
)
def test_what_would_pace_stages_is_refused_by_name(make, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        quiet_trainer(**options).fit(Recorder(), make(**RUNS["stages"]))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_look_at_a_batch_does_not_start_cuda(make, monkeypatch, workers):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda _: pytest.fail("it pinned memory"))
    data = make(num_workers=workers)
    assert not data.train_dataloader().pin_memory
    for batches in (data.iter_batches(peek=True), iter(data.val_dataloader())):
        assert len(numbers_of(next(batches))) == 8
