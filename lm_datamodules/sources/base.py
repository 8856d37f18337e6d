"""A source is a list of parts, and a part can be read anywhere, on its own."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from ..errors import UserError
from ..storage import Location
from .paths import Names

# A record is held in memory whole. The longest books are under a tenth of this.
MAX_RECORD_BYTES = 128 * 2**20
BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class LongText:
    """A document too long to hold in memory, or the stretch of one that falls in this part."""

    chunks: Callable[[], Iterable[str]]
    opens: bool = True
    closes: bool = True
    # As in `Rows`.
    file: str = "0"
    lines: Sequence[int] = (1,)


class Rows(list[str | None]):
    """A document per row, with "" for an empty or null one and None for a dropped one.

    `file` is a number in the source's `names`, and then "/" and the member if it is an archive.
    `lines` has each one's line or row, counted from 1 at the start of the part.
    """

    def __init__(self, rows: Iterable[str | None], file: str, lines: Sequence[int]) -> None:
        super().__init__(rows)
        self.file, self.lines = file, lines


@dataclass(slots=True)
class At:
    """A record's file and line, as in `Rows`. It is also a `Place`."""

    file: str
    line: int
    place: Callable[[], str]

    def __call__(self) -> str:
        return self.place()


Block: TypeAlias = Rows | LongText
# Names a record's file and row. It may read the file up to there, so only an error calls it.
Place: TypeAlias = Callable[[], str]
Records: TypeAlias = Iterator[tuple[dict[str, Any], At]]
# Where a part may end inside a document. None keeps documents whole.
CutPoints: TypeAlias = re.Pattern[str] | None


class Part(ABC):
    """One task's worth of text. It is picklable, and does nothing until it is read."""

    # Estimates, for progress and for checking the disk.
    text_bytes: int = 0
    download_bytes: int = 0

    @property
    def reads_only_files(self) -> bool:
        """Whether it needs none of the user's code or memory, so may move to a worker unasked."""
        return False

    @property
    def lines_read(self) -> int | None:
        """Once it has been read, if the next part goes on in the same file."""
        return None

    @abstractmethod
    def read(self) -> Iterator[Block]: ...

    def records(self) -> Records:
        """Each row with all of its columns. Text that has no columns gives `{"text": ...}`."""
        return text_records(self.read(), "document {}".format)


@dataclass
class PartOfParts(Part):
    """Several parts, read one after the other as one task."""

    parts: list[Part]

    def __post_init__(self) -> None:
        self.text_bytes = sum(part.text_bytes for part in self.parts)
        self.download_bytes = sum(part.download_bytes for part in self.parts)

    @property
    def reads_only_files(self) -> bool:
        return all(part.reads_only_files for part in self.parts)

    @property
    def lines_read(self) -> int | None:
        return self.parts[-1].lines_read if self.parts else None

    def read(self) -> Iterator[Block]:
        for part in self.parts:
            yield from part.read()


class Source(ABC):
    # For people: names the source in messages and in the cache.
    label: str
    # How much of its parts' text it keeps.
    share: float = 1.0

    @abstractmethod
    def identity(self) -> object:
        """JSON that changes when the text does, found without reading it. None if unknown."""

    def names(self) -> Names:
        """Those that its files have now."""
        return Names([self.label])

    def whole(self) -> "Source":
        """The source to read records from: its identity and its parts cover every column."""
        return self

    @abstractmethod
    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        """The same parts for the same text, whoever reads them."""

    def rows(self) -> Iterator[str]:
        """Every row in order, empty ones too."""
        return rows_of(self.parts())


class DerivedSource(Source):
    """A source whose documents come from the files of another."""

    source: Source

    def names(self) -> Names:
        return self.source.names()


def rows_of(parts: Iterable[Part]) -> Iterator[str]:
    return rows_in(block for part in parts for block in part.read())


def rows_in(blocks: Iterable[Block]) -> Iterator[str]:
    for block in blocks:
        rows = ["".join(block.chunks())] if isinstance(block, LongText) else block
        yield from (row for row in rows if row is not None)


def text_records(blocks: Iterable[Block], place: Callable[[int], str]) -> Records:
    """Blank text is no record. `place` names a row by its number."""
    rows = (
        (row, block.file, line)
        for block in blocks
        for row, line in zip(
            block if isinstance(block, list) else [block], block.lines, strict=True
        )
    )
    for number, (row, file, line) in enumerate(rows):
        text = _whole(row, partial(place, number)) if isinstance(row, LongText) else row
        if text and not text.isspace():
            yield {"text": text}, At(file, line, partial(place, number))


def _whole(document: LongText, place: Place) -> str:
    chunks, size = [], 0
    for chunk in document.chunks():
        chunks.append(chunk)
        if (size := size + len(chunk)) > MAX_RECORD_BYTES:
            limit = f"the limit of {MAX_RECORD_BYTES // 2**20} MiB for a record"
            raise UserError(f"{place()}: this is longer than {limit}. Pass separator=.")
    return "".join(chunks)


def checked(text: str, place: Place) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])[1:-1]
        raise UserError(f"{place()}: {half} is half of a surrogate pair. Remove it.") from None
    return text


def rows_per_block(rows: int, size: int) -> int:
    """How many rows of a table to read at once, if `rows` of them take `size` bytes."""
    return max(1, min(8192, rows * BLOCK_BYTES // (size + 1)))


def even_divisions(count: int, parts: int) -> list[int]:
    """Where to divide `count` things into up to `parts` runs."""
    return sorted({count * index // parts for index in range(parts)} - {0})


def in_blocks(rows: Iterable[tuple[str | None, str, int]]) -> Iterator[Rows]:
    """Of rows that each come with their file and line."""
    texts: list[str | None] = []
    lines: list[int] = []
    size, current = 0, ""
    for row, file, line in rows:
        if texts and file != current:
            yield Rows(texts, current, lines)
            texts, lines, size = [], [], 0
        current = file
        texts.append(row)
        lines.append(line)
        size += 16 if row is None else len(row) + 16
        if size >= BLOCK_BYTES:
            yield Rows(texts, current, lines)
            texts, lines, size = [], [], 0
    if texts:
        yield Rows(texts, current, lines)


def at_row(label: str, number: int, file: str = "0") -> At:
    """In a list or a table, where `number` is an index."""
    return At(file, number + 1, partial("{}, row {}".format, label, number))


@dataclass(frozen=True, kw_only=True)
class NamedText(LongText):
    path: Location


def naming_long_texts(blocks: Iterable[Block], path: Location) -> Iterator[Block]:
    for block in blocks:
        if isinstance(block, LongText):
            yield NamedText(
                block.chunks, block.opens, block.closes, block.file, block.lines, path=path
            )
        elif max(map(len, filter(None, block)), default=0) <= BLOCK_BYTES:
            yield block
        else:
            for row, line in zip(block, block.lines, strict=True):
                if row and len(row) > BLOCK_BYTES and not row.isspace():
                    yield NamedText([row].__iter__, file=block.file, lines=[line], path=path)
                else:
                    yield Rows([row], block.file, [line])
