"""Telling a Trainer's loggers where training stands in the data."""

from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from .. import lightning_internals as internals
from ..loading.run import BaseRun


class DataReport(Callback):
    """Through the module's own `log`, so that a loss and its tokens reach a logger together."""

    run: BaseRun | None = None

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self.run and trainer.loggers and internals.is_about_to_log(trainer):
            pl_module.log_dict(self._values(self.run), on_step=True, on_epoch=False)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.run and trainer.loggers and not trainer.sanity_checking:
            # Every rank has the same values, so there is nothing to exchange.
            same = {"reduce_fx": "max", "sync_dist": True, "rank_zero_only": True}
            pl_module.log_dict(self._values(self.run), **same)  # type: ignore[arg-type]

    def teardown(self, *_: Any, **__: Any) -> None:
        self.run = None

    on_exception = teardown

    def _values(self, run: BaseRun) -> dict[str, torch.Tensor]:
        state = run.state()
        values: dict[str, float] = {"data/tokens_seen": state.tokens_seen}
        if state.staged and state.staged.legs:
            values["data/stage"] = state.staged.legs[-1].stage
        for name, (tokens, passes) in run.order.counts(state.cursor.position).items():
            values |= {f"data/{name}/tokens": tokens} if name else {}
            values[f"data/{name}/passes" if name else "data/passes"] = passes
        # Single precision would round a count of tokens.
        return {key: torch.tensor(value, dtype=torch.float64) for key, value in values.items()}
