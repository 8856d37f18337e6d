"""Splitting a source by a seeded hash of each document, so that duplicates never straddle."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction

import xxhash

from .base import Block, CutPoints, LongText, Part, PartOfParts, Source


def hash_falls_in(low: Fraction, high: Fraction, seed: int) -> Callable[[str | LongText], bool]:
    """A test of whether a text's hash, as a fraction of the largest, is in `[low, high)`."""
    first, stop = int(low * 2**64), int(high * 2**64)

    def test(text: str | LongText) -> bool:
        if isinstance(text, str):
            return first <= xxhash.xxh3_64_intdigest(text.encode(), seed) < stop
        hasher = xxhash.xxh3_64(seed=seed)
        for chunk in text.chunks():
            hasher.update(chunk.encode())
        return first <= hasher.intdigest() < stop

    return test


@dataclass
class HashedShare(Source):
    source: Source
    low: Fraction
    high: Fraction
    seed: int

    def __post_init__(self) -> None:
        self.share = float(self.high - self.low)
        self.label = f"{self.source.label}, {self.share * 100:.4g}% of the documents"

    def identity(self) -> object:
        whole = self.source.identity()
        return whole and {"of": whole, "hashes": [str(self.low), str(self.high), self.seed]}

    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        # No cuts: a document is hashed whole.
        return [_SharePart([part], self.low, self.high, self.seed) for part in self.source.parts()]


@dataclass
class _SharePart(PartOfParts):
    low: Fraction
    high: Fraction
    seed: int

    def read(self) -> Iterator[Block]:
        is_kept = hash_falls_in(self.low, self.high, self.seed)
        for block in super().read():
            if isinstance(block, list):
                # Empty rows belong to no split, so the first one counts them all.
                yield [row for row in block if (is_kept(row) if row else self.low == 0)]
            elif is_kept(block):
                yield block
