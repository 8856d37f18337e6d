"""Token losses, and their sum as a metric."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torchmetrics import Metric

from ..errors import UserError
from ..loading.batches import IGNORED

_POSITIONS_AT_ONCE = 256


def next_tokens(labels: Tensor, ignore_index: int = IGNORED) -> Tensor:
    """Each position's target. Shifting the labels saves a copy of the logits."""
    return torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """To train on: the loss of each target in at least fp32, and 0 where it is ignored."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return torch.nn.functional.cross_entropy(
        logits.flatten(end_dim=-2), targets.flatten(), ignore_index=IGNORED, reduction="none"
    ).view_as(targets)


def precise_losses(logits: Tensor, targets: Tensor, ignore_index: int = IGNORED) -> Tensor:
    """To report: the same losses, with no gradient and no bias from rounding.

    On a CPU, `cross_entropy` keeps a running sum that drops the smallest probabilities of a large
    vocabulary, so it comes out low. `Tensor.sum` adds in stages, and keeps them.
    """
    dtype = torch.promote_types(logits.dtype, torch.float32)
    pieces = logits.detach().flatten(end_dim=-2).split(_POSITIONS_AT_ONCE)
    losses = []
    for piece, wanted in zip(pieces, targets.flatten().split(_POSITIONS_AT_ONCE), strict=True):
        shifted = piece.to(dtype) - piece.amax(1, keepdim=True)
        below_peak = torch.nn.functional.nll_loss(
            shifted, wanted, ignore_index=ignore_index, reduction="none"
        )
        losses.append(below_peak + shifted.exp_().sum(1).log())
    return torch.cat(losses).view_as(targets).masked_fill(targets == ignore_index, 0)


def in_float64(values: Tensor) -> Tensor:
    """`values`, detached and ready to sum. Apple's GPUs have no float64."""
    return (values.cpu() if values.is_mps else values).detach().double()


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
