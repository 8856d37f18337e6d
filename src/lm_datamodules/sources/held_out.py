"""Splitting a source by a seeded hash of each document, so that duplicates never straddle."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import xxhash

from .base import Block, CutPoints, LongText, Part, PartOfParts, Source


@dataclass
class HashedShare(Source):
    """The documents whose hash, as a fraction of the largest, is in `[low, high)`."""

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
        low, high = int(self.low * 2**64), int(self.high * 2**64)
        # No cuts: a document is hashed whole.
        return [_SharePart([part], low, high, self.seed) for part in self.source.parts()]


@dataclass
class _SharePart(PartOfParts):
    low: int
    high: int
    seed: int

    def read(self) -> Iterator[Block]:
        low, high, seed = self.low, self.high, self.seed
        for block in super().read():
            if isinstance(block, list):
                yield [
                    row
                    for row in block
                    if low <= xxhash.xxh3_64_intdigest(row.encode(), seed) < high
                ]
            elif low <= self._hash_long(block) < high:
                yield block

    def _hash_long(self, text: LongText) -> int:
        hasher = xxhash.xxh3_64(seed=self.seed)
        for chunk in text.chunks():
            hasher.update(chunk.encode())
        return hasher.intdigest()
