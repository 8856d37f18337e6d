"""Making `self.log(..., sync_dist=True)` give the one-rank value when the ranks' shares differ."""

from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from .. import lightning_internals as internals
from ..errors import UserError
from ..loading.samplers import EvalSampler


class ExactMeans(Callback):
    """Lightning averages the ranks' row counts as integers, and would count a filler as a row."""

    def __init__(self) -> None:
        self._samplers: list[Any] = []
        self._in_filler = False

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._samplers = internals.active_samplers(trainer)
        internals.weigh_logged_values(trainer, lambda: self._in_filler)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        sampler = self._samplers[dataloader_idx]
        self._in_filler = isinstance(sampler, EvalSampler) and batch_idx >= len(sampler.mine)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._in_filler = False
        hook = "on_test_epoch_end" if trainer.testing else "on_validation_epoch_end"
        keepers = [pl_module] if is_overridden(hook, pl_module, LightningModule) else []
        keepers += internals.stop_weighing(trainer)
        if not all(hasattr(k, "_counts_only_targets") for k in keepers):
            for sampler in self._samplers:
                if isinstance(sampler, EvalSampler) and sampler.needs_filler:
                    raise UserError(
                        f"{sampler.filler_advice()} Values that self.log averages over the epoch "
                        "leave it out, but this module keeps others, which may count it."
                    )

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_epoch_end = on_validation_epoch_end
