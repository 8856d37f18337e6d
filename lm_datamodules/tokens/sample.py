"""A seeded sample of a store, spread evenly over all of it.

Checkpoints rely on the same seed giving the same sample in every release: do not change it.
"""

from collections.abc import Iterator
from itertools import islice

from ..hashing import key_of
from .token_store import TokenStore

# A sample is about this many passages. A small one has fewer, to keep their context long.
_PASSAGES, _FEWEST_PASSAGES = 1024, 16
_LONG_ENOUGH = 2048
# A document as long as this many passages is never cut between two.
_WHOLE_UP_TO = 4


def sample_of(store: TokenStore, limit: int, seed: int) -> TokenStore:
    """`limit` tokens of `store`, in its order, or as many whole records if it has a loss mask."""
    if len(store) <= limit:
        return store
    size = max(limit // _PASSAGES, min(limit // _FEWEST_PASSAGES, _LONG_ENOUGH), 1)
    keeps_records = store.has_loss_mask and store.has_documents

    def edge(number: int) -> int:
        if (position := number * size) >= len(store) or not store.has_documents:
            return min(position, len(store))
        start, stop = store.document_at(position)
        stays_whole = keeps_records or stop - start <= _WHOLE_UP_TO * size
        return stop if stays_whole and start < position else position

    spans, passages = [], -(-len(store) // size)
    store.expect_documents_at(n * size for n in islice(_spread(passages, seed), limit // size))
    for number in _spread(passages, seed):
        start, stop = edge(number), edge(number + 1)
        if stop - start >= limit:
            stop = start + limit
            if keeps_records and stop < len(store):
                stop = store.document_at(stop)[0]
            spans.append((start, stop))
            break
        spans.append((start, stop))
        limit -= stop - start
    return store.select(_merged(spans))


def _spread(count: int, seed: int) -> Iterator[int]:
    """A shuffle of `range(count)` that draws in turn from each half, each quarter, and so on."""
    levels = (count - 1).bit_length()
    for draw in range(2**levels):
        number = 0
        for level in range(levels):
            flip = int(key_of("passage", seed, level, number))
            number = 2 * number + ((draw >> level ^ flip) & 1)
        if number < count:
            yield number


def _merged(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """In order, and with no cut between neighbours."""
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(span for span in spans if span[0] < span[1]):
        if merged and merged[-1][1] == start:
            start = merged.pop()[0]
        merged.append((start, stop))
    return merged
