"""Callbacks that a DataModule adds, so that the model's losses and logged means are right."""

from collections.abc import Callable
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from .. import lightning_internals as internals
from ..errors import UserError
from ..loading.batches import IGNORED
from ..loading.samplers import EvalSampler
from ..model.losses import next_tokens, precise_losses

_ITEMS = "num_items_in_batch"


class VocabularyCheck(Callback):
    """Checks the model once it is whole: a module may build or grow it in its own hooks."""

    check: Callable[[LightningModule], None] | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        check, self.check = self.check, None
        if check:
            check(pl_module)

    on_validation_start = on_test_start = on_predict_start = on_fit_start


class TokenWeighting(Callback):
    """Divides a Transformers model's loss by `num_items_in_batch`, if the model does not."""

    def __init__(self) -> None:
        self._hooks: list[Any] = []
        # For each model that has been called with the count: whether its loss ignores it.
        self._ignores: dict[torch.nn.Module, bool] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for model in (part for part in pl_module.modules() if hasattr(type(part), "loss_function")):
            self._hooks += [
                model.register_forward_pre_hook(self._mark, with_kwargs=True),
                model.register_forward_hook(self._weigh, with_kwargs=True),
            ]

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if not any(self._ignores.values()):
            self.teardown()

    def teardown(self, *_: Any, **__: Any) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._ignores = {}

    on_exception = teardown

    def _mark(self, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """As a tensor with a gradient, the count shows whether the loss depends on it."""
        if torch.compiler.is_compiling() or model in self._ignores or not torch.is_grad_enabled():
            return None
        if kwargs.get("labels") is None or not isinstance(items := kwargs.get(_ITEMS), float):
            return None
        return args, kwargs | {_ITEMS: torch.tensor(items, requires_grad=True)}

    def _weigh(self, model: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        items, loss = kwargs.get(_ITEMS), getattr(output, "loss", None)
        if torch.compiler.is_compiling() or items is None or loss is None:
            return
        targets = next_tokens(kwargs["labels"])
        count = int((targets != IGNORED).sum())
        if getattr(items, "requires_grad", False):
            (slope,) = torch.autograd.grad(loss, items, retain_graph=True, allow_unused=True)
            self._ignores[model], items = slope is None, items.item()
            if slope is None and count:
                _check_is_mean(model, output, targets, count)
        if self._ignores.get(model):
            # With no target, the mean is NaN.
            output["loss"] = loss * (count / items) if count else output.logits.sum() * 0


def _check_is_mean(model: Any, output: Any, targets: torch.Tensor, count: int) -> None:
    logits = getattr(output, "logits", None)
    mean = None if logits is None else float(precise_losses(logits.detach(), targets).sum()) / count
    if mean is None or abs(float(output.loss.detach()) - mean) > mean / 20:
        raise UserError(
            f"{type(model).__name__} ignores {_ITEMS}, so tokens would not count the same. Divide "
            "the sum of the losses by it yourself, use CausalLM, or pass token_weighted=False."
        )


class ExactMeans(Callback):
    """Makes `self.log(sync_dist=True)` give the one-rank value when the ranks' shares differ.

    Lightning averages the ranks' row counts as integers, and would count a padding batch.
    """

    def __init__(self) -> None:
        self._samplers: list[Any] = []
        self._in_padding = False

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._samplers = internals.active_samplers(trainer)
        internals.weigh_logged_values(trainer, lambda: self._in_padding)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        sampler = self._samplers[dataloader_idx]
        self._in_padding = isinstance(sampler, EvalSampler) and batch_idx >= len(sampler.mine)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._in_padding = False
        hook = "on_test_epoch_end" if trainer.testing else "on_validation_epoch_end"
        keepers = [pl_module] if is_overridden(hook, pl_module, LightningModule) else []
        keepers += internals.stop_weighing(trainer)
        if not all(hasattr(k, "_counts_only_targets") for k in keepers):
            for sampler in self._samplers:
                if isinstance(sampler, EvalSampler) and sampler.needs_padding:
                    raise UserError(
                        f"{sampler.padding_advice()} Values that self.log averages over the epoch "
                        "leave it out, but this module keeps others, which may count it."
                    )

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_epoch_end = on_validation_epoch_end
