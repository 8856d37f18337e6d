"""Making a step's gradient that of the mean loss over its targets, however they are divided."""

from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from ..errors import UserError


class StepMean(Callback):
    """A step's targets are known only after its last batch, so the gradients are scaled then."""

    def __init__(self) -> None:
        self._forget()
        # Of the step's first batch, where the strategy accumulates.
        self._first_targets: Tensor | None = None

    def _forget(self, *_: Any, **__: Any) -> None:
        # The losses and the targets of this step so far, on all ranks.
        self._sums: Any = 0
        # What the batches' losses were divided by, in place of the step's targets.
        self._guess: Tensor | None = None

    on_train_start = on_train_epoch_start = _forget

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx % trainer.accumulate_grad_batches == 0:
            self._first_targets = None

    def add(
        self,
        trainer: Trainer,
        losses: Tensor,
        scored: Tensor,
        items: float | None,
        auxiliary: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The loss to go backward from, and the step's mean so far."""
        total = entropy = losses.sum()
        if auxiliary is not None:
            total = entropy + auxiliary * scored.sum()
        mine = torch.stack([total.detach(), scored.sum(), total.new_tensor(scored.numel())])
        everyone = trainer.strategy.reduce(mine, reduce_op="sum")
        self._sums = self._sums + everyone
        mean, targets = self._sums[0] / self._sums[1].clamp(min=1), everyone[1].clamp(min=1)
        if items is not None:
            # As the model would have it, but a filler adds nothing.
            return entropy / items + (0 if auxiliary is None else auxiliary * scored.any()), mean
        if trainer.accumulate_grad_batches > 1:
            if not trainer.strategy.handles_gradient_accumulation:
                targets = self._guess = everyone[2] if self._guess is None else self._guess
            elif self._first_targets is None:
                self._first_targets = targets
            elif self._first_targets != targets:
                raise UserError(
                    f"{type(trainer.strategy).__name__} accumulates gradients itself, so batches "
                    "with few targets would count too much. Give the batches num_items_in_batch, "
                    'with batch_format="hf" and token_weighted=True, or do not accumulate.'
                )
        # Gradients are averaged over the ranks.
        return total * (trainer.world_size / targets), mean

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        if self._guess is not None:
            scale = self._guess * trainer.accumulate_grad_batches / self._sums[1].clamp(min=1)
            for group in optimizer.param_groups:
                for gradient in (w.grad for w in group["params"] if w.grad is not None):
                    # The part that this rank holds, if it is sharded.
                    own = gradient.to_local() if hasattr(gradient, "to_local") else gradient
                    own.detach().mul_(scale.to(own.device))
        self._forget()
