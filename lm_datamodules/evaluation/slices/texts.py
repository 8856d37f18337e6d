"""Where a slice's rows come from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeAlias

from ...cache import digest_of
from ...reporting import log
from ...sources.base import Source
from ...sources.file_checks import doubts_about
from ...sources.files import FileSource
from ...sources.formats import TextOptions, is_packed_text, is_text_file
from ...sources.hub import HubSource
from ...sources.iterables import IterableSource
from ...sources.paths import PathsLike, find_anywhere
from ...tokens.hub_corpus import HubCorpus


class Origin(NamedTuple):
    """For the result: the repository or other source, and its commit if it has one."""

    repo: str
    revision: str | None = None


Opened: TypeAlias = tuple[Source, Origin]
# A corpus with one split, or a function of the cache folder.
Text: TypeAlias = HubCorpus | Callable[[Path], Opened]

WIKITEXT_TEST = HubCorpus("Salesforce/wikitext", "wikitext-2-raw-v1", {"test": "test"})


@dataclass(frozen=True)
class HubFile(HubCorpus):
    """One file of a corpus. Listing a whole split is slow, and a local copy may lack the rest."""

    file: str = ""


def open_text(text: Text, cache: Path) -> Opened:
    """The rows, not yet read or downloaded."""
    if not isinstance(text, HubCorpus):
        return text(cache)
    repository = text.repository(cache)
    if isinstance(text, HubFile):
        files, label = [repository.file(text.file)], f"{text.repo} {text.file}"
        source = HubSource(repository, files, TextOptions(text.text_column), label)
    else:
        (split,) = text.splits.values()
        source = repository.source(split, text.config, text.text_column)
    return source, Origin(text.repo, None if repository.is_local else repository.commit)


def open_files(path: PathsLike, column: str, quoting: bool | None, cache: Path) -> Opened:
    paths = find_anywhere(path, "path", is_text_file, is_packed_text)
    source = FileSource(paths, TextOptions(column), quoting, cache)
    for doubt in islice(doubts_about(source.files, cache), 5):
        log.info("The slice %s", doubt)
    return source, Origin(source.label)


def open_given(documents: tuple[str, ...], cache: Path) -> Opened:
    return IterableSource(documents.__iter__, digest_of(documents), "text="), Origin("text")


def rewritten(source: Source, rewrite: Callable[[Source], Iterable[str]], rule: object) -> Source:
    """The documents that `rewrite` makes of `source`. `rule` stands for it in the cache key."""
    key = {"of": source.identity(), "rule": rule}
    return IterableSource(partial(rewrite, source), key, source.label)
