"""What a sampler asks a dataset for, and how plain batches fall on the ranks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .order import Order
from .timeline import Stretch

# Asked for alone by a rank that has run out of rows: any row, with nothing to predict.
FILLER = -1
# The order is computed for this many rows at a time, which spreads NumPy's overhead thin.
_BLOCK_ROWS = 8192


class Cut(NamedTuple):
    """So many `rows` of `seq_len` tokens, from token `first` of long rows laid end to end."""

    seq_len: int
    first: int
    rows: int

    def places(self, long: int) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
        """Each piece's long row, its start in that, and its length. The first may be short."""
        stops = (self.first // self.seq_len + 1 + np.arange(self.rows)) * self.seq_len
        starts = np.maximum(stops - self.seq_len, self.first)
        return starts // long, starts % long, stops - starts


class Request(NamedTuple):
    """A batch. An array of draws alone stands for the plain case."""

    draws: NDArray[np.int64]
    cut: Cut | None = None
    # The batch's `num_items_in_batch`.
    items: float | None = None


class Whole(NamedTuple):
    """Stands for each row of a batch, where a list of rows is expected. None is another rank's."""

    asked: NDArray[np.int64] | Request | None


def deal(order: Order, stretch: Stretch, batches: range, rank: int) -> Iterator[NDArray[np.int64]]:
    """One rank's draws for each of these global batches."""
    size, global_size = stretch.pace.batch_size, stretch.pace.global_batch
    mine = np.arange(size) + rank * size
    while batches:
        first = stretch.position_of(batches[0])
        in_this_pass = (stretch.pass_rows - first % stretch.pass_rows) // global_size
        count = min(len(batches), in_this_pass, max(1, _BLOCK_ROWS // size))
        positions = first + np.arange(count)[:, None] * global_size + mine
        yield from order.draws(positions.ravel()).reshape(count, size)
        batches = batches[count:]
