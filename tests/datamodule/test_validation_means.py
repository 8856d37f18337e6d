"""What a user's own module logs in validation does not depend on the number of ranks."""

import warnings

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping

from support import quiet_trainer
from support.processes import run_ranks
from support.training import Recorder, numbered_data, numbers_of, write_numbered

# Rows and batch size: unequal shares, then shares that need a filler, then a rank with no row.
CASES = [(9, 4), (17, 4), (7, 1), (1, 2)]


class Plain(Recorder):
    def validation_step(self, batch):
        values = torch.tensor(numbers_of(batch), dtype=torch.float32).square()
        scored = (batch["labels"] != -100).any(dim=1)
        self.log("constant", torch.tensor(3.0), sync_dist=True)
        self.log("loss", values[scored].mean(), sync_dist=True)
        self.log("rows", float(len(values)), sync_dist=True, reduce_fx="sum")

    test_step = validation_step


class KeepsItsOwn(Plain):
    def on_validation_epoch_end(self):
        pass


def evaluate(folder, ranks):
    def data(rows, size):
        val = folder / f"{rows}.txt"
        return numbered_data(folder / "17.txt", val_path=val, batch_size=2, eval_batch_size=size)

    def trainer(**options):
        return quiet_trainer(devices=ranks, strategy="ddp", **options)

    def warned(*args):
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                trainer().validate(*args, verbose=False)
            except ValueError as error:
                return f"refused: {error}"
        return " ".join(str(warning.message) for warning in caught)

    logged = [trainer().test(Plain(), data(*case), verbose=False)[0] for case in CASES]
    fit = trainer(max_epochs=3, num_sanity_val_steps=2, callbacks=EarlyStopping("loss"))
    fit.fit(Plain(), data(7, 1))
    said = [
        warned(Plain(), data(7, 1)),
        warned(KeepsItsOwn(), data(7, 1)),
        warned(Plain(), data(7, 2).val_dataloader()),
    ]
    return logged, (fit.current_epoch, fit.callback_metrics["loss"].item()), said


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_plain_mean_is_that_of_one_rank(tmp_path, ranks):
    for rows, _ in CASES:
        write_numbered(tmp_path / f"{rows}.txt", rows, first=1)
    results = run_ranks(evaluate, ranks, tmp_path, ranks)
    for logged, fitted, _ in results:
        for (rows, _), values in zip(CASES, logged, strict=True):
            loss = sum(n * n for n in range(1, rows + 1)) / rows
            assert values == pytest.approx({"constant": 3, "loss": loss, "rows": rows})
        assert fitted == (3, pytest.approx(20))
    harmless, kept, bare = results[0][2]
    assert "filler" not in harmless
    assert kept.startswith("refused")
    assert "Raise eval_batch_size" in kept
    assert "datamodule=" in bare
