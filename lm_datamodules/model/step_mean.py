"""Making a step's gradient that of the mean loss over its targets, however they are divided."""

from typing import Any

import torch
import torch.distributed as dist
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from ..errors import UserError
from ..lightning_internals import ends_step
from ..loading.ranks import in_process_group
from .losses import in_float64

# Losses are divided by this, on every rank alike, until their step's count of targets is known.
_PROVISIONAL = 1024


class StepMean(Callback):
    """Sums a step's losses and targets, and exchanges them between the ranks once a step."""

    def __init__(self) -> None:
        self._forget()

    def _forget(self, *_: Any, **__: Any) -> None:
        # Of this rank's batches in the step: the loss, the targets, their squares, the batches.
        self._sums: Any = 0
        # What the gradients still have to be multiplied by.
        self._scale: Tensor | None = None

    on_train_start = on_train_epoch_start = _forget

    def add(
        self,
        trainer: Trainer,
        losses: Tensor,
        scored: Tensor,
        items: float | Tensor | None,
        auxiliary: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The loss to go backward from and, at a step's last batch, its mean over all ranks.

        `items` is the mean number of targets in the step's batches, if that is known.
        """
        entropy, count, mean = losses.sum(), scored.sum(), None
        total = entropy if auxiliary is None else entropy + auxiliary * count
        mine = total.detach(), count, count.square(), torch.ones_like(count)
        self._sums = sums = self._sums + torch.stack([*map(in_float64, mine)])
        if is_last := ends_step(trainer):
            sums, self._sums = _over_ranks(trainer, sums), 0
            mean = (sums[0] / sums[1].clamp(min=1)).float()
        targets, accumulation = sums[1].clamp(min=1), trainer.accumulate_grad_batches
        if items is not None:
            # As the model would have it, but a padding batch adds nothing.
            return entropy / items + (0 if auxiliary is None else auxiliary * scored.any()), mean
        # Gradients are averaged over the ranks.
        if accumulation == 1:
            return total * (trainer.world_size / targets).to(total.dtype), mean
        if not trainer.strategy.handles_gradient_accumulation:
            self._scale = _PROVISIONAL * accumulation / targets if is_last else None
            return total * (trainer.world_size / _PROVISIONAL), mean
        if is_last and sums[2] * sums[3] != sums[1].square():
            raise UserError(
                f"{type(trainer.strategy).__name__} accumulates gradients itself, so batches "
                "with few targets would count too much. Give the batches num_items_in_batch, "
                'with batch_format="hf" and token_weighted=True, or do not accumulate.'
            )
        return total / count.clamp(min=1), mean

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        scale, self._scale = self._scale, None
        if scale is None:
            return
        for group in optimizer.param_groups:
            for gradient in (w.grad for w in group["params"] if w.grad is not None):
                # The part that this rank holds, if it is sharded.
                own = gradient.to_local() if hasattr(gradient, "to_local") else gradient
                own.detach().mul_(scale.to(own.device))


def _over_ranks(trainer: Trainer, sums: Tensor) -> Tensor:
    if not in_process_group() or trainer.world_size == 1:
        return torch.as_tensor(trainer.strategy.reduce(sums, reduce_op="sum"))
    dist.all_reduce(sums)  # The strategy's own `reduce` waits at a barrier first.
    return sums
