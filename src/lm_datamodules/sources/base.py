"""A source is a list of parts, and a part can be read anywhere, on its own."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

# A record is held in memory whole. The longest books are under a tenth of this.
MAX_RECORD_BYTES = 128 * 2**20
BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class LongText:
    """A document too long to hold in memory, or the stretch of one that falls in this part."""

    chunks: Callable[[], Iterable[str]]
    opens: bool = True
    closes: bool = True


# A list holds a document per row, with "" for an empty or null one.
Block: TypeAlias = list[str] | LongText
# Where a part may end inside a document. None keeps documents whole.
CutPoints: TypeAlias = re.Pattern[str] | None


class Part(ABC):
    """One task's worth of text. It is picklable, and does nothing until it is read."""

    # Estimates, for progress and for checking the disk.
    text_bytes: int = 0
    download_bytes: int = 0

    @abstractmethod
    def read(self) -> Iterator[Block]: ...


@dataclass
class PartOfParts(Part):
    """Several parts, read one after the other as one task."""

    parts: list[Part]

    def __post_init__(self) -> None:
        self.text_bytes = sum(part.text_bytes for part in self.parts)
        self.download_bytes = sum(part.download_bytes for part in self.parts)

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

    @abstractmethod
    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        """The same parts for the same text, whoever reads them."""

    def rows(self) -> Iterator[str]:
        """Every row in order, empty ones too."""
        return rows_of(self.parts())


def rows_of(parts: Iterable[Part]) -> Iterator[str]:
    for part in parts:
        for block in part.read():
            yield from ["".join(block.chunks())] if isinstance(block, LongText) else block


def rows_per_block(rows: int, size: int) -> int:
    """How many rows of a table to read at once, if `rows` of them take `size` bytes."""
    return max(1, min(8192, rows * BLOCK_BYTES // (size + 1)))


def even_divisions(count: int, parts: int) -> list[int]:
    """Where to divide `count` things into up to `parts` runs."""
    return sorted({count * index // parts for index in range(parts)} - {0})


def in_blocks(rows: Iterable[str]) -> Iterator[list[str]]:
    block: list[str] = []
    size = 0
    for row in rows:
        block.append(row)
        size += len(row) + 16
        if size >= BLOCK_BYTES:
            yield block
            block, size = [], 0
    if block:
        yield block
