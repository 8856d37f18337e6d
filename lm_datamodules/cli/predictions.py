"""Where the output of `predict` goes."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter

from ..loading.ranks import in_process_group
from ..reporting import counted, log

# A line of the file, after what it is sorted by: its loader and its row.
_Line = tuple[int, int, str]


class PredictionsFile(BasePredictionWriter):
    """Writes the predictions of all ranks to one JSONL file, a row a line, in the data's order."""

    def __init__(self, path: str | None) -> None:
        super().__init__("batch")
        self._given_path = path
        self._lines: list[_Line] = []

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        default = Path(trainer.log_dir or ".", "predictions.jsonl")
        self._path = Path(self._given_path or default).expanduser()
        # A path that cannot be written should fail before the work, not after it.
        if trainer.is_global_zero:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.open("a").close()

    def write_on_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        prediction: Any,
        batch_indices: Sequence[int] | None,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int,
    ) -> None:
        for row, record in _records(prediction, batch_indices or (), batch_idx):
            text = json.dumps(record, ensure_ascii=False, default=_plain)
            self._lines.append((dataloader_idx, row, text))

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        shares = [self._lines] * trainer.world_size
        if in_process_group():
            torch.distributed.all_gather_object(shares, self._lines)
        if trainer.is_global_zero:
            lines = [f"{text}\n" for *_, text in sorted(line for part in shares for line in part)]
            self._path.write_text("".join(lines), encoding="utf-8")
            log.info("Wrote %s to %s", counted(len(lines), "prediction"), self._path)


def _records(prediction: Any, rows: Sequence[int], batch: int) -> list[tuple[int, dict[str, Any]]]:
    """A record for each row or, if the output does not have an item for each, one for the batch."""
    given = prediction if isinstance(prediction, Mapping) else {"prediction": prediction}
    columns = {name: values for name, values in given.items() if values is not None}
    if not rows or any(_length(values) != len(rows) for values in columns.values()):
        return [(rows[0] if rows else batch, {"batch": batch, **columns})]
    return [
        (row, {"row": row, **{name: values[place] for name, values in columns.items()}})
        for place, row in enumerate(rows)
    ]


def _length(values: Any) -> int | None:
    dimensions: int = getattr(values, "ndim", 0)
    return len(values) if dimensions or isinstance(values, list) else None


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
