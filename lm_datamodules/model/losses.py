"""The loss of each token."""

import torch
from torch import Tensor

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
