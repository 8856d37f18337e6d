"""The one scorer: a model's losses over windows, on any number of ranks."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..loading.batches import IGNORED
from ..model.losses import in_float64
from ..model.models import Logits, LogitsFn, Model
from ..model.models import evaluating as evaluating
from ..reporting import progress_bar
from .head import TiledLosses, compare, whole_losses
from .windows import Ints, Windows

# (inputs, targets) -> the loss of each target, and 0 where it is ignored. With a reference, each
# target has the four values of `compare`.
LossFn = Callable[[Tensor, Tensor], Tensor]
LogitsOf = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Share:
    """This process's part of the work. `total` adds a tensor up over the `ranks` parts."""

    rank: int = 0
    ranks: int = 1
    total: Callable[[Tensor], Tensor] = lambda sums: sums


@dataclass(frozen=True, eq=False)
class Scores:
    """A value for each target, window after window. Only `losses` needs no reference."""

    windows: Windows
    losses: NDArray[np.float64]
    reference_losses: NDArray[np.float64] | None = None
    kl: NDArray[np.float64] | None = None
    agreement: NDArray[np.float64] | None = None

    @property
    def loss(self) -> float:
        return float(self.losses.sum())

    @property
    def squares(self) -> float:
        return float(np.square(self.losses).sum())

    @property
    def counts(self) -> Ints:
        """How many targets each window has."""
        return _counts(self.windows)

    def window_sums(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        owners = np.repeat(np.arange(len(self.windows)), self.counts)
        return np.bincount(owners, values, len(self.windows)).astype(np.float64)

    def by_position(self) -> NDArray[np.float64]:
        """The losses as `[windows, positions]`, with 0 where there is no target."""
        longest = int((self.windows.stops - self.windows.starts).max())
        table = np.zeros((len(self.windows), longest - 1))
        pieces = np.split(self.losses, np.cumsum(self.counts))
        for row, first, piece in zip(table, self.windows.scored_from - 1, pieces, strict=False):
            row[first : first + len(piece)] = piece
        return table


def model_logits(model: Model, logits_fn: LogitsFn | None) -> LogitsOf:
    """Logits to compare, which are deferred wherever `model_losses` would tile them."""
    logits = Logits(model, logits_fn)
    return TiledLosses(model, logits).logits if logits_fn is None else logits


def compared_losses(logits_of: LogitsOf, reference_of: LogitsOf) -> LossFn:
    return lambda inputs, targets: compare(logits_of(inputs), reference_of(inputs), targets)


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
) -> Scores:
    """Score every window once, with a progress bar if there is a `description`."""
    # A place for each target fixes the order of addition, whatever the batch size and rank count.
    bounds = np.append(0, np.cumsum(_counts(windows)))
    values = None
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
            found = torch.atleast_3d(in_float64(losses_of(*batch)))
            if values is None:
                values = found.new_zeros(found.shape[-1], int(bounds[-1]))
            for index, row, wanted in zip(indices, found, targets, strict=False):
                values[:, bounds[index] : bounds[index + 1]] = row[wanted != IGNORED].T
            bar.update(len(indices))
    assert values is not None, "a slice has at least one window"
    return Scores(windows, *share.total(values).cpu().numpy())


def _counts(windows: Windows) -> Ints:
    return windows.stops - windows.starts - windows.scored_from
