"""Each source's mean loss over the targets of an optimizer step."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from .losses import in_float64


class SourceLosses(Callback):
    """All ranks keep a sum for every source, so they reduce alike whatever rows they had."""

    def __init__(self) -> None:
        self._names: Sequence[str] = ()
        self._sums: Tensor | None = None
        self._step = 0

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._sums = None

    def add(
        self, step: int, names: Sequence[str], sources: Tensor, losses: Tensor, scored: Tensor
    ) -> None:
        rows = torch.stack([in_float64(one.detach()).sum(1) for one in (losses, scored)], dim=1)
        if self._sums is None:
            self._sums = rows.new_zeros(len(names), 2)
        # A filler row has no targets, so it adds nothing wherever it goes.
        self._sums.index_add_(0, sources.clamp(min=0).to(rows.device), rows)
        self._names, self._step = names, step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        if self._sums is None or trainer.global_step == self._step:
            return
        sums, self._sums = trainer.strategy.reduce(self._sums, reduce_op="sum").tolist(), None
        means = {
            f"train/{name}/loss": loss / targets
            for name, (loss, targets) in zip(self._names, sums, strict=True)
            if targets
        }
        # `log` would repeat a source's last value at the steps that have none of its rows.
        pl_module.log_dict(means, logger=False, on_step=True, on_epoch=False, batch_size=1)
        interval = getattr(trainer, "log_every_n_steps", 0)
        if interval and trainer.global_step % interval == 0:
            for logger in trainer.loggers:
                logger.log_metrics(means, step=trainer.global_step - 1)
