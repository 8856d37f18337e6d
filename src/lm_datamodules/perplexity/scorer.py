"""The one scorer: a model's losses over windows, on any number of ranks."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..forward.losses import in_float64
from ..forward.models import Logits, LogitsFn, Model
from ..forward.models import evaluating as evaluating
from ..loading.batches import IGNORED
from ..reporting import progress_bar
from .head import TiledLosses, whole_losses
from .windows import Windows

# (inputs, targets) -> the loss of each target, and 0 where it is ignored.
LossFn = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Share:
    """This process's part of the work. `total` adds a tensor up over the `ranks` parts."""

    rank: int = 0
    ranks: int = 1
    total: Callable[[Tensor], Tensor] = lambda sums: sums


@dataclass(frozen=True)
class LossSums:
    """The sum of the token losses and of their squares."""

    loss: float
    squares: float


def model_losses(model: Model, logits_fn: LogitsFn | None) -> LossFn:
    """Losses from the model's own forward. A `logits_fn` is called once a batch, untouched."""
    logits = Logits(model, logits_fn)
    if logits_fn is None:
        return TiledLosses(model, logits)
    return lambda inputs, targets: whole_losses(logits(inputs), targets)


def score(
    losses_of: LossFn,
    windows: Windows,
    *,
    batch_size: int,
    device: torch.device,
    share: Share,
    description: str | None,
) -> LossSums:
    """Score every window once, with a progress bar if there is a `description`."""
    # A row for each window fixes the order of addition, whatever the batch size and rank count.
    sums = in_float64(torch.zeros(len(windows), 2, device=device))
    mine = np.arange(share.rank, len(windows), share.ranks)
    longest_share = math.ceil(len(windows) / share.ranks)
    with progress_bar(description or "", len(mine), "window") as bar:
        bar.disable = bar.disable or description is None
        for start in range(0, longest_share, batch_size):
            indices = mine[start : start + batch_size]
            # A sharded model hangs unless all ranks call it equally often, so a rank that has run
            # out repeats the first window, unscored.
            inputs, targets = windows.batch(indices if len(indices) else np.zeros(1, np.int64))
            if not len(indices):
                targets[:] = IGNORED
            batch = (torch.from_numpy(array).to(device) for array in (inputs, targets))
            losses = in_float64(losses_of(*batch))[: len(indices)]
            sums[indices] = torch.stack([losses.sum(1), losses.square().sum(1)], dim=1)
            bar.update(len(indices))
    return LossSums(*share.total(sums).cpu().sum(0).tolist())
