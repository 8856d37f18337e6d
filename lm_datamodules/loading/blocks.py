"""Reading local batches a block at a time: the work of finding rows is done once for many."""

from collections.abc import Iterator
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..storage import blocks_read
from .batches import Batch
from .dataset import RowDataset
from .dealing import Request

_BLOCK_ROWS, _BLOCK_TOKENS = 2048, 2**22

Block = tuple[list[Any], NDArray[np.int64]]


def read_in_blocks(dataset: RowDataset, asked: Iterator[Any]) -> Iterator[Batch]:
    """While reads reach the disk, the kernel is told of each block before the last is served."""
    reads = blocks_read()
    for block, coming in pairwise(chain(_blocks(asked, dataset.layout.width), [None])):
        assert block is not None
        # Telling takes longer than reading from the page cache does.
        if reads != (reads := blocks_read()) and coming:
            dataset.expect(coming[1])
        stored, first = dataset.stored(block[1]), 0
        for one in block[0]:
            stop = first + len(_draws_of(one))
            tokens, first = stored.widened(first, stop) if stored else None, stop
            yield dataset.as_batch(dataset.rows_at(one, tokens))


def _blocks(asked: Iterator[Any], width: int) -> Iterator[Block]:
    """They start small, so that the first batch does not wait."""
    count, most = 1, min(_BLOCK_ROWS, _BLOCK_TOKENS // width)
    while batches := list(islice(asked, count)):
        # A filler is the first row.
        draws = np.concatenate([*map(_draws_of, batches)]).clip(0)
        yield batches, draws
        count = max(1, min(2 * count, most * len(batches) // len(draws)))


def _draws_of(asked: NDArray[np.int64] | Request) -> NDArray[np.int64]:
    return asked.draws if isinstance(asked, Request) else asked
