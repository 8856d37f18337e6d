"""Documents that the user's own code yields."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from ..errors import UserError
from .base import Block, CutPoints, Part, Place, Records, Source, checked, in_blocks
from .formats.columns import listed, without_nulls


@dataclass
class Columns:
    """Documents that are one column of a table. `rows(None)` reads all of its columns."""

    rows: Callable[[str | None], Iterator[object]]
    column: str

    def __iter__(self) -> Iterator[object]:
        return self.rows(self.column)


@dataclass
class IterableSource(Source, Part):
    """Its own single part, since an iterable can only be read from the start."""

    documents: Callable[[], Iterable[object]]
    key: object
    label: str
    text_bytes: int = 0

    def identity(self) -> object:
        return self.key

    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        return [self]

    def read(self) -> Iterator[Block]:
        return in_blocks(_text(row, place) for row, place in self._placed(self.documents()))

    def records(self) -> Records:
        rows = self.documents()
        for row, place in self._placed(rows.rows(None) if isinstance(rows, Columns) else rows):
            if isinstance(row, Mapping):
                fills_in = isinstance(rows, Columns)
                yield (
                    {k: without_nulls(v) for k, v in row.items()} if fills_in else dict(row),
                    place,
                )
            elif (text := _text(row, place)).strip():
                yield {"text": text}, place

    def _placed(self, rows: Iterable[object]) -> Iterator[tuple[object, Place]]:
        if isinstance(rows, str):
            raise UserError(f"{self.label}: documents() returned a string. Return a list of them.")
        return ((row, partial("{}, row {}".format, self.label, n)) for n, row in enumerate(rows))


def _text(row: object, place: Place) -> str:
    if isinstance(row, Mapping):
        if "text" not in row:
            found = listed(map(str, row))
            raise UserError(f'{place()}: no "text" field (found: {found}). Pass transform=.')
        row = row["text"]
    if not isinstance(row, str | None):
        kind = type(row).__name__
        raise UserError(f"{place()}: the text is of type {kind}. Each document must be a string.")
    return checked(row or "", place)
