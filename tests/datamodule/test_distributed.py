"""Real Trainers in real processes."""

import pytest

from support import quiet_trainer
from support.processes import run_ranks
from support.training import Recorder, numbered_data, rows_by_step, write_numbered


def fit(train, val, ranks, workers, use_distributed_sampler=True):
    data = numbered_data(train, val_path=val, batch_size=6 // ranks, num_workers=workers, seed=3)
    trainer = quiet_trainer(
        devices=ranks, strategy="ddp", max_epochs=2, use_distributed_sampler=use_distributed_sampler
    )
    trainer.fit(model := Recorder(), datamodule=data)
    return model.seen, model.evaluated, trainer.predict(model, datamodule=data)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_any_ranks_and_workers_see_the_same_rows(tmp_path, ranks, workers):
    train, val = write_numbered(tmp_path / "t.txt", 50), write_numbered(tmp_path / "v.txt", 13, 500)
    results = run_ranks(fit, ranks, train, val, ranks, workers, workers == 0)
    seen, evaluated, predicted = zip(*results, strict=True)
    steps = list(rows_by_step(seen).values())
    epochs = [[row for rows in epoch for row in rows] for epoch in (steps[:8], steps[8:])]
    assert [len(set(epoch)) for epoch in epochs] == [48, 48]
    assert epochs[0] != epochs[1]

    alone = numbered_data(train, batch_size=6, seed=3).iter_batches()
    assert steps == [Recorder().describe(next(alone)) for _ in range(16)]

    assert {len(batches) for batches in evaluated} == {6}
    for batches_by_rank, times in ((evaluated, 2), (predicted, 1)):
        rows = [row for batches in batches_by_rank for batch in batches for row in batch]
        assert sorted(rows) == sorted([*range(500, 513)] * times)


def fit_on_a_loader_made_early(train):
    loader = numbered_data(train, batch_size=3).train_dataloader()
    quiet_trainer(devices=2, strategy="ddp", max_epochs=2).fit(model := Recorder(), loader)
    return model.seen


def test_a_loader_made_before_the_process_group(tmp_path):
    train = write_numbered(tmp_path / "t.txt", 24)
    steps = list(rows_by_step(run_ranks(fit_on_a_loader_made_early, 2, train)).values())
    rows = [row for step in steps for row in step]
    assert sorted(rows[:24]) == sorted(rows[24:]) == list(range(24))
    assert rows[:24] != rows[24:]
