"""Making `self.log(..., sync_dist=True)` give the one-rank value when the ranks' shares differ."""

import warnings
from functools import partial
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from ..loading.samplers import EvalSampler


class ExactMeans(Callback):
    """Lightning averages the ranks' row counts as integers, and would count a filler as a row."""

    def __init__(self) -> None:
        self._samplers: list[Any] = []
        self._in_filler = False

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loop: Any = trainer._active_loop
        self._samplers = [getattr(one, "sampler", None) for one in loop._combined_loader.flattened]
        loop._results.update_metrics = partial(self._update, loop._results)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        sampler = self._samplers[dataloader_idx]
        self._in_filler = isinstance(sampler, EvalSampler) and batch_idx >= len(sampler.mine)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._in_filler = False
        results: Any = trainer._results
        del results.update_metrics
        hook = "on_test_epoch_end" if trainer.testing else "on_validation_epoch_end"
        keepers = [pl_module] if is_overridden(hook, pl_module, LightningModule) else []
        keepers += [m.value for m in results.values() if not m.is_tensor or m.meta.on_step]
        if trainer.is_global_zero and not all(hasattr(k, "_counts_only_targets") for k in keepers):
            for sampler in self._samplers:
                if isinstance(sampler, EvalSampler) and sampler.needs_filler:
                    warnings.warn(
                        f"{sampler.filler_advice()} Values that self.log averages over the epoch "
                        "leave it out, but this module keeps others, which may count it.",
                        stacklevel=1,
                    )

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_epoch_end = on_validation_epoch_end

    def _update(self, results: Any, key: str, value: Any, batch_size: int) -> None:
        metric = results[key]
        before = getattr(metric, "value", None)
        type(results).update_metrics(results, key, value, 0 if self._in_filler else batch_size)
        if metric.is_tensor and metric.meta.on_epoch:
            if self._in_filler:
                metric.value = before
            if metric.meta.is_mean_reduction:
                metric.cumulated_batch_size = metric.cumulated_batch_size.to(metric.value.dtype)
