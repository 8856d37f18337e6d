"""Check a Trainer's module before it gets a batch of isolated documents."""

from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from ..errors import UserError
from ..lightning_internals import add_callback, call_in_strategy, wraps_weights
from ..loading.batches import flash_guards, positions_of
from .isolation import WITHOUT_ISOLATION, find_leak, refuse, supply_document_ends, uses_flash
from .models import evaluating, find_transformer


def guard_isolation(trainer: Trainer, width: int | None = None) -> None:
    """Check as this run starts if its rows' `width` is given, or else at an isolated batch."""
    guard = add_callback(trainer, IsolationGuard)
    guard.width = width or guard.width
    flash_guards.add(guard)


class IsolationGuard(Callback):
    """Measures the module once a run, and then looks at how its first step calls the model."""

    def __init__(self) -> None:
        self._hooks: list[RemovableHandle] = []
        self._reset()

    def _reset(self, *_: Any, **__: Any) -> None:
        self._unhook()
        flash_guards.discard(self)
        self.width: int | None = None
        self._is_measured = False
        # Named if its forward leaks only by how it calls its model: the steps may go round it.
        self._suspect: str | None = None
        self._watched_steps: set[object] = set()
        self._faults: list[str | None] = []

    def _on_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.width:
            self._measure(trainer, pl_module, self.width)

    def _on_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any, **__: Any
    ) -> None:
        self._unhook()
        step = trainer.state.stage
        if self not in flash_guards or step in self._watched_steps:
            return
        if (positions := positions_of(batch)) is not None:
            self._measure(trainer, pl_module, positions.shape[-1])
            self._watched_steps.add(step)
            self._watch(pl_module)

    def _judge(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if self._hooks and not self._faults:
            refuse(self._suspect)  # No call was seen that would clear it.
        self._unhook()
        faults, self._faults = self._faults, []
        if faults and all(faults):
            raise UserError(
                f"Documents leak into each other: {type(pl_module).__name__} calls its model "
                f"{faults[0]}. Pass the batch's position_ids, use_cache=False and no "
                f"attention_mask, or use {WITHOUT_ISOLATION}."
            )

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Any
    ) -> None:
        self._judge(trainer, pl_module)

    # Not `on_fit_start`, before which a sharded model has not been given its checkpoint.
    on_train_start = on_validation_start = on_test_start = _on_start
    on_train_batch_start = on_validation_batch_start = _on_batch_start
    on_test_batch_start = on_predict_batch_start = _on_batch_start
    on_train_batch_end = on_validation_batch_end = _judge
    on_test_batch_end = on_predict_batch_end = _judge
    teardown = on_exception = _reset

    def _watch(self, pl_module: LightningModule) -> None:
        self._faults = []
        self._hooks = [
            part.register_forward_pre_hook(self._note_call, with_kwargs=True)
            for part in pl_module.modules()
            if isinstance(part, PreTrainedModel)
        ]

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _note_call(self, transformer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling():
            self._faults.append(fault := _fault(transformer, kwargs))
            refuse(fault and self._suspect)

    def _measure(self, trainer: Trainer, pl_module: LightningModule, width: int) -> None:
        if self._is_measured:
            return
        self._is_measured = True
        supply_document_ends(pl_module)
        strategy, device, found = trainer.strategy, trainer.strategy.root_device, []

        def leak_in(network: nn.Module) -> str | None:
            with trainer.precision_plugin.forward_context():
                return find_leak(network, device, width)

        def measure(ids: Tensor) -> Tensor:
            found.append(leak_in(pl_module))
            return ids

        if wraps_weights(trainer):
            assert strategy.model is not None
            with evaluating(strategy.model, device):
                call_in_strategy(trainer, measure, torch.zeros(1, device=device))
        else:
            self._watch(pl_module)
            found.append(leak_in(pl_module))
            self._unhook()
            faults, self._faults = self._faults, []
            inner = find_transformer(pl_module)
            if found[0] and faults and all(faults) and inner and not leak_in(inner):
                self._suspect = found[0]
                return
        refuse(found[0])


def _fault(transformer: Any, kwargs: dict[str, Any]) -> str | None:
    """What in this call keeps a Transformers model from isolating documents, if anything."""
    mask = kwargs.get("attention_mask")
    if mask is not None:
        return "with an attention_mask" if getattr(mask, "ndim", None) == 2 else None
    if kwargs.get("position_ids") is None:
        return "without position_ids"
    caches = kwargs.get("use_cache")
    if caches is None:
        caches = getattr(transformer.config.get_text_config(), "use_cache", False)
    recomputes = (getattr(part, "gradient_checkpointing", False) for part in transformer.modules())
    drops_cache = transformer.training and any(recomputes)
    return "with its cache on" if caches and not (drops_cache or uses_flash(transformer)) else None
