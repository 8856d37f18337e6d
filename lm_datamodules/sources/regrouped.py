"""A source whose documents are made from several rows of another."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from .base import Block, CutPoints, Part, PartOfParts, Source, in_blocks, rows_of


@dataclass
class Regrouped(Source):
    source: Source
    group: Callable[[Iterable[str]], Iterable[str]]
    # Stands for `group` in the cache key, so a change to what that does needs a new name.
    name: str
    across_parts: bool

    def __post_init__(self) -> None:
        self.label = self.source.label

    def identity(self) -> object:
        return (rows := self.source.identity()) and {"rows": rows, "group": self.name}

    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        parts = self.source.parts()
        runs = [parts] if self.across_parts else [[part] for part in parts]
        return [_RegroupedPart(run, self.group) for run in runs]


@dataclass
class _RegroupedPart(PartOfParts):
    group: Callable[[Iterable[str]], Iterable[str]]

    def read(self) -> Iterator[Block]:
        return in_blocks(self.group(rows_of(self.parts)))
