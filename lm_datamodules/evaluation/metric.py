"""Perplexity as a TorchMetrics metric."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torchmetrics import Metric

from ..errors import UserError
from ..loading.batches import IGNORED
from ..model.losses import in_float64, next_tokens, precise_losses


class TokenPerplexity(Metric):
    """exp of the mean loss per token, summed in float64 over all batches and ranks.

    Call it with logits `[..., positions, vocabulary]` and targets `[..., positions]`.

    Args:
        shift: False when `targets[i]` is what `logits[i]` predicts, as `y` is in an "xy" batch.
            True for the unshifted `labels` of an "hf" batch.
        ignore_index: Targets with this value are not scored.
        kwargs: Passed to `torchmetrics.Metric`.
    """

    _counts_only_targets = True
    is_differentiable = False
    higher_is_better = False
    full_state_update = False

    loss_sum: Tensor
    tokens: Tensor

    def __init__(self, *, shift: bool = False, ignore_index: int = IGNORED, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shift = shift
        self.ignore_index = ignore_index
        self.add_state("loss_sum", torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("tokens", torch.zeros((), dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, logits: Tensor, targets: Tensor) -> None:
        """Add a batch."""
        if logits.shape[:-1] != targets.shape:
            raise UserError(
                f"Logits of shape {list(logits.shape)} do not fit targets of shape "
                f"{list(targets.shape)}. Pass one row of logits for each target."
            )
        if self.shift:
            targets = next_tokens(targets, self.ignore_index)
        losses = precise_losses(logits, targets, self.ignore_index)
        self.loss_sum += in_float64(losses).sum().to(self.device)
        self.tokens += (targets != self.ignore_index).sum().to(self.device)

    def compute(self) -> Tensor:
        """The perplexity so far, or NaN if no token was scored."""
        return (self.loss_sum / self.tokens).exp()

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        # The sums follow the parent module's device, if it has float64, but never its precision.
        probe = fn(torch.zeros(1, device=self.device))
        if not probe.is_mps:
            super()._apply(lambda state: state.to(probe.device), *args, **kwargs)
        return self
