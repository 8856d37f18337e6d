"""A source's rows as one long document."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from .base import Block, CutPoints, LongText, Part, PartOfParts, Source, rows_of


@dataclass
class Joined(Source):
    """The first `limit` rows, empty ones included, with `separator` between them."""

    source: Source
    separator: str
    limit: int | None = None

    def __post_init__(self) -> None:
        self.label = f"{self.source.label}, joined"

    def identity(self) -> object:
        rows = self.source.identity()
        return rows and {"rows": rows, "joined_by": self.separator, "limit": self.limit}

    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        return [_JoinedPart(self.source.parts(), self.separator, self.limit)]


@dataclass
class _JoinedPart(PartOfParts):
    separator: str
    limit: int | None

    def __post_init__(self) -> None:
        if self.limit is None:
            super().__post_init__()

    def read(self) -> Iterator[Block]:
        yield LongText(self._chunks)

    def _chunks(self) -> Iterator[str]:
        for index, row in enumerate(islice(rows_of(self.parts), self.limit)):
            yield self.separator + row if index else row
