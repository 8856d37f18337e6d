"""Two models' predictions side by side, a tile of each head at a time."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..loading.batches import IGNORED
from ..model.losses import in_float64
from .deferred import DeferredLogits, tile_shape
from .head import check_targets

# Token ids -> their logits at some positions, which the caller may overwrite.
_Tiles = Callable[[slice], Tensor]


def compare(logits: Tensor, reference: Tensor, targets: Tensor) -> Tensor:
    """`[rows, positions, 4]`: the loss, the reference's, KL(reference ‖ model) and agreement.

    Each loss is over all of that model's ids, as it is with no reference. The other two are over
    the ids that both models have, since the rest is padding.
    """
    check_targets(logits, targets)
    check_targets(reference, targets, "reference")
    positions, width = tile_shape(targets.device)
    found = in_float64(torch.zeros(*targets.shape, 4, device=targets.device))
    with torch.autocast(targets.device.type, enabled=False):
        for row, wanted in enumerate(targets):
            # Two tiles are held at once, so each has half the positions.
            for scored in (wanted != IGNORED).nonzero()[:, 0].split(positions // 2):
                if len(scored):
                    ours, theirs = (
                        _Softmax(_tiles(one, row, scored), one.shape[-1], wanted[scored])
                        for one in (logits, reference)
                    )
                    found[row, scored.to(found.device)] = _compared(ours, theirs, width)
    return found


def _tiles(logits: Tensor, row: int, positions: Tensor) -> _Tiles:
    positions = positions.to(logits.device)
    if isinstance(logits, DeferredLogits) and logits.whole is None:
        return partial(logits.projection.logits, logits.projection.hidden[row, positions])
    return lambda ids: logits[row, :, ids][positions]


class _Softmax:
    """What is kept of one model's tiles: a few numbers for each position and tile."""

    def __init__(self, tiles: _Tiles, size: int, targets: Tensor) -> None:
        self.size, self._tiles, self._targets = size, tiles, targets
        self.best = torch.zeros_like(targets)
        self._highest = self._chosen = torch.full(targets.shape, -torch.inf, device=targets.device)
        self._peaks: list[Tensor] = []
        self._sums: list[Tensor] = []

    def shifted(self, start: int, stop: int) -> Tensor:
        """The next tile, less its peak. The caller hands it on to `exponentiate`."""
        tile = self._tiles(slice(start, stop)).to(self._targets.device)
        tile = tile.to(torch.promote_types(tile.dtype, torch.float32))
        columns = (self._targets - start).clamp_(0, stop - start - 1)
        chosen = tile.gather(1, columns[:, None])[:, 0]
        self._chosen = torch.where(self._targets >= start, chosen, self._chosen)
        # A bias may set a whole tile to -inf.
        peak = tile.amax(1).clamp_(min=torch.finfo(torch.float32).min)
        # argmax is slow, and few positions have a new best id in any one tile.
        higher = (peak > self._highest).nonzero()[:, 0]
        self.best[higher] = tile[higher].argmax(1) + start
        self._highest = torch.maximum(self._highest, peak)
        self._peaks.append(peak)
        return tile.sub_(peak[:, None])

    def exponentiate(self, shifted: Tensor) -> Tensor:
        self._sums.append(shifted.exp_().sum(1))
        return shifted

    def so_far(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each tile's peak and sum, and the logarithm of the softmax's denominator."""
        peaks, sums = (in_float64(torch.stack(kept, 1)) for kept in (self._peaks, self._sums))
        return peaks, sums, (peaks + sums.log()).logsumexp(1, keepdim=True)

    def losses(self, start: int, width: int) -> Tensor:
        """Take in the ids from `start` on, and give the loss of each target."""
        for first in range(start, self.size, width):
            self.exponentiate(self.shifted(first, min(first + width, self.size)))
        return self.so_far()[2][:, 0] - in_float64(self._chosen)


def _compared(ours: _Softmax, theirs: _Softmax, width: int) -> Tensor:
    shared = min(ours.size, theirs.size)
    gaps = []
    for start in range(0, shared, width):
        own, other = (side.shifted(start, min(start + width, shared)) for side in (ours, theirs))
        gap = other - own
        ours.exponentiate(own)
        # An id that the reference rules out adds 0 × inf. A NaN logit still shows in the sums.
        gaps.append(gap.mul_(theirs.exponentiate(other)).nansum(1))
    (own_peaks, _, own_total), (peaks, sums, total) = ours.so_far(), theirs.so_far()
    offsets = (peaks - total) - (own_peaks - own_total)
    weighted = (peaks - total).exp() * (in_float64(torch.stack(gaps, 1)) + sums * offsets)
    kl = weighted.sum(1).clamp_(min=0)
    agrees = in_float64(ours.best == theirs.best).masked_fill_(kl.isnan(), torch.nan)
    return torch.stack([ours.losses(shared, width), theirs.losses(shared, width), kl, agrees], 1)
