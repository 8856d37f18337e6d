"""Which tokens a split gets: a range of one of the corpus's own splits, or a sample."""

from collections.abc import Collection, Iterator, Sequence
from fractions import Fraction
from itertools import accumulate, islice
from typing import NamedTuple

from ..errors import UserError
from ..hashing import key_of
from ..split_names import SPLITS
from .store import TokenStore

_DEFAULT = (0.9, 0.1)


class SplitRange(NamedTuple):
    """The part `[low, high)` of the corpus's own split `origin`."""

    origin: str
    low: Fraction = Fraction(0)
    high: Fraction = Fraction(1)

    @property
    def is_whole(self) -> bool:
        return self.high - self.low == 1

    def bounds(self, count: int) -> tuple[int, int]:
        return int(count * float(self.low)), int(count * float(self.high))


def parse_split(split: str | Sequence[float]) -> list[Fraction]:
    """Exact fractions, since 0.7 + 0.2 + 0.1 is not 1 in floating point."""
    try:
        parts = split.split("-") if isinstance(split, str) else split
        shares = [Fraction(str(part)) for part in parts]
    except (TypeError, ValueError, ZeroDivisionError):
        shares = []
    if len(shares) not in (2, 3) or min(shares) < 0 or abs(float(sum(shares)) - 1) > 1e-6:
        raise UserError(
            f"split={split!r} is not valid. Pass two or three shares that add up to 1, such as "
            '(0.9, 0.1) or "0.8-0.1-0.1".'
        )
    return [share / sum(shares) for share in shares]


def split_ranges_of(
    own: Collection[str], split: str | Sequence[float] | None
) -> dict[str, SplitRange]:
    """The corpus's `own` splits stay as they are. The rest are cut from its training text."""
    split_ranges = {name: SplitRange(name) for name in SPLITS if name in own}
    if "train" not in own or (split is None and "val" in own):
        return split_ranges
    bounds = [Fraction(0), *accumulate(parse_split(_DEFAULT if split is None else split))]
    del split_ranges["train"]
    for name, low, high in zip(SPLITS, bounds, bounds[1:], strict=False):
        if low < high and name in split_ranges:
            raise UserError(
                f'split={split!r} asks for a "{name}" split, but this data has one of its own. '
                "Leave split= out."
            )
        if low < high:
            split_ranges[name] = SplitRange("train", low, high)
    return split_ranges


# A sample is about this many passages. A small one has fewer, to keep their context long.
_PASSAGES, _FEWEST_PASSAGES = 1024, 16
_LONG_ENOUGH = 2048
# A document as long as this many passages is never cut between two.
_WHOLE_UP_TO = 4


def sample_of(store: TokenStore, limit: int, seed: int) -> TokenStore:
    """`limit` tokens of `store`, in its order, or as many whole records if it has a loss mask.

    Checkpoints rely on the same seed giving the same sample in every release: do not change it.
    """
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
