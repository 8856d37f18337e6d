"""Noticing a model that takes `num_items_in_batch` and ignores it."""

import warnings
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from ..forward.losses import next_tokens, precise_losses
from ..loading.batches import IGNORED

_CALLS_WATCHED = 32


class WeightCheck(Callback):
    """It waits for a batch whose weighted loss is not its mean, and sees which one comes back."""

    def __init__(self) -> None:
        self._hooks: list[Any] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._calls = 0
        models = [part for part in pl_module.modules() if hasattr(type(part), "loss_function")]
        self._hooks = [part.register_forward_hook(self._look, with_kwargs=True) for part in models]

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._calls += 1
        if self._calls >= _CALLS_WATCHED:
            self.teardown()

    def teardown(self, *_: Any, **__: Any) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    on_exception = teardown

    def _look(self, model: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        items, labels = kwargs.get("num_items_in_batch"), kwargs.get("labels")
        loss, logits = getattr(output, "loss", None), getattr(output, "logits", None)
        if torch.compiler.is_compiling() or any(x is None for x in (items, labels, loss, logits)):
            return
        targets = next_tokens(labels)  # type: ignore[arg-type]
        count = int((targets != IGNORED).sum())
        if count and abs(count - items) > count / 20:  # type: ignore[operator]
            self._calls = _CALLS_WATCHED
            total, found = float(precise_losses(logits, targets).sum()), float(loss.detach())  # type: ignore[arg-type,union-attr]
            if abs(found - total / count) < abs(found - total / items) / 4:  # type: ignore[operator]
                warnings.warn(
                    f"{type(model).__name__} ignores num_items_in_batch, so tokens do not count "
                    "the same. Divide the sum of the losses by it yourself, or use CausalLM.",
                    stacklevel=1,
                )
