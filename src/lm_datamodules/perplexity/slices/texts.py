"""Where a slice's rows come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ...cache import digest_of
from ...reporting import log
from ...sources.base import Source
from ...sources.file_checks import doubts_about
from ...sources.files import FileSource
from ...sources.formats import TextOptions, is_packed_text, is_text_file
from ...sources.hub import HubSource, Repository
from ...sources.iterables import IterableSource
from ...sources.paths import PathsLike, find_files


class Origin(NamedTuple):
    """For the result: the repository or other source, and its commit if it has one."""

    repo: str
    revision: str | None = None


class Text(ABC):
    @abstractmethod
    def open(self, cache: Path) -> tuple[Source, Origin]:
        """The rows, not yet read or downloaded."""


@dataclass(frozen=True)
class HubText(Text):
    """A split of a dataset repository or, given `file`, that one file of it."""

    repo: str
    split: str
    config: str | None = None
    column: str = "text"
    file: str | None = None
    revision: str | None = None

    def open(self, cache: Path) -> tuple[Source, Origin]:
        repository = Repository(self.repo, cache, self.revision)
        if (file := self.file) is None:
            source = repository.source(self.split, self.config, self.column)
        else:
            # Listing a whole split of C4 takes many requests, and a local copy may lack the rest.
            files = [repository.file(file)]
            source = HubSource(repository, files, TextOptions(self.column), f"{self.repo} {file}")
        return source, Origin(self.repo, None if repository.is_local else repository.commit)


@dataclass(frozen=True)
class FileText(Text):
    path: PathsLike
    options: TextOptions
    quoting: bool | None = None

    def open(self, cache: Path) -> tuple[Source, Origin]:
        paths = find_files(self.path, "path", is_text_file, is_packed_text)
        source = FileSource(paths, self.options, self.quoting, cache)
        for doubt in islice(doubts_about(source.files, cache), 5):
            log.warning("The slice %s", doubt)
        return source, Origin(source.label)


@dataclass(frozen=True)
class GivenText(Text):
    documents: tuple[str, ...]

    def open(self, cache: Path) -> tuple[Source, Origin]:
        source = IterableSource(self.documents.__iter__, digest_of(self.documents), "text=")
        return source, Origin("text")


WIKITEXT_TEST = HubText("Salesforce/wikitext", "test", "wikitext-2-raw-v1")


def rewritten(source: Source, rewrite: Callable[[Source], Iterable[str]], rule: object) -> Source:
    """The documents that `rewrite` makes of `source`. `rule` stands for it in the cache key."""
    key = {"of": source.identity(), "rule": rule}
    return IterableSource(partial(rewrite, source), key, source.label)
