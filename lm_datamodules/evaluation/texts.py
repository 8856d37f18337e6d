"""A slice's text: where its rows come from, and where its documents lie among its tokens."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from ..cache import digest_of
from ..errors import UserError
from ..sources.base import Source
from ..sources.columns import find_column
from ..sources.files import FileSource
from ..sources.formats import is_packed_text, is_text_file
from ..sources.hub import HubSource
from ..sources.objects import IterableSource
from ..sources.paths import PathsLike, find_files
from ..sources.text_file import TextOptions
from ..tokenization import Tokenizer
from ..tokenization.located import (
    byte_ends,
    encode_located,
    is_special,
    spelled_sizes,
    spelling_table,
)
from ..tokens.corpus import HubCorpus
from .windows import Ints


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
    paths = find_files(path, "path", is_text_file, is_packed_text)
    source = FileSource(paths, TextOptions(column), quoting)
    return source, Origin(source.label)


def open_given(documents: tuple[str, ...], cache: Path) -> Opened:
    return IterableSource(documents.__iter__, digest_of(documents), "text="), Origin("text")


def rewritten(source: Source, rewrite: Callable[[Source], Iterable[str]], rule: object) -> Source:
    """The documents that `rewrite` makes of `source`. `rule` stands for it in the cache key."""
    key = {"of": source.identity(), "rule": rule}
    return IterableSource(partial(rewrite, source), key, source.label)


# A first guess at how much text to read for a token, and a margin for the cut at its end.
_CHARACTERS_PER_TOKEN = 8
_MARGIN = 4096


class Piece(NamedTuple):
    """From `at` on, the cut holds `lead` markers and then a text's own ids `[start:stop]`."""

    at: int
    text: int
    lead: int
    start: int
    stop: int


class Grouping(NamedTuple):
    """The column that groups the documents, and the one that holds their text."""

    column: str
    text_column: str

    def values(self, source: Source) -> Iterator[str]:
        """The group of each document that is not blank."""
        for part in source.whole().parts():
            for record, place in part.records():
                text = record.get(self.text_column)
                if self.text_column not in record:
                    text = record[find_column(self.text_column, record, place())]
                if not text or not str(text).strip():
                    continue
                value = record.get(self.column)
                if not isinstance(value, str | int | float):
                    others = ", ".join(f'"{key}"' for key in record if key != self.column)
                    raise UserError(
                        f'{place()}: no name or number in "{self.column}" (other fields: '
                        f"{others}). Fill it in, or pass group_by= another column."
                    )
                yield str(value)


@dataclass(frozen=True, eq=False)
class Documents:
    """The texts behind a cut's tokens: the rows of `source`, or with `separator` their join."""

    pieces: Sequence[Piece] = ()
    source: Source | None = None
    separator: str | None = None
    limit: int | None = None
    # A user's own text is at hand, whereas a standard one may need a download.
    is_own: bool = False
    # Of each document that is not blank.
    groups: Sequence[str] | None = None
    # The tokenizer that encoded the text, given the model's.
    encoder: Callable[[Tokenizer], Tokenizer] | None = None
    _found: dict[str, Ints | None] = field(default_factory=dict, repr=False)

    def sizes(self, tokenizer: Tokenizer, tokens: Ints) -> Ints | None:
        """The UTF-8 bytes that each token stands for, if they can be known."""
        if "sizes" not in self._found:
            starts = [piece.at for piece in self.pieces if not piece.start]
            sizes = spelled_sizes(tokenizer, tokens, starts)
            is_plain = sizes is not None and (not self.is_own or spelling_table(tokenizer)[2])
            if self.source and not is_plain:
                try:
                    spans = self._spans(tokenizer, tokens)
                except (UserError, OSError):
                    # The tokens are cached, so the score must not depend on reaching the text.
                    spans = None
                if spans is not None:
                    sizes = np.where(is_special(tokenizer, tokens), 0, spans[1] - spans[0])
            self._found["sizes"] = sizes
        return self._found["sizes"]

    def owners(self, tokenizer: Tokenizer, tokens: Ints) -> Ints:
        """Each token's row. In a join, that of its last byte; a separator ends a document."""
        if self.separator is None:
            return self.rows_at(np.arange(len(tokens)))
        if (spans := self._spans(tokenizer, tokens)) is None:
            raise UserError(
                f"The tokens of {tokenizer.name} cannot be placed in the text: it gives no "
                "offsets, or the text has changed. Use by_window, or score again with a fast "
                "tokenizer."
            )
        ends = np.maximum.accumulate(spans[1])
        rows, starts, size = [], [], 0
        for row, text in enumerate(self.texts()):
            if text.strip():
                rows.append(row)
                starts.append(size)
            if (size := size + len((text + self.separator).encode())) > ends[-1] and rows:
                break
        return np.array(rows or [0])[np.maximum(np.searchsorted(starts, ends) - 1, 0)]

    def rows_at(self, places: Ints) -> Ints:
        """The text of the piece at each of these places among the tokens."""
        starts, rows = np.array([piece[:2] for piece in self.pieces] or [(0, 0)]).T
        found: Ints = rows[np.maximum(np.searchsorted(starts, places, "right") - 1, 0)]
        return found

    def texts(self) -> Iterator[str]:
        return islice(self.source.rows() if self.source else (), self.limit)

    def _spans(self, tokenizer: Tokenizer, tokens: Ints) -> Ints | None:
        """Each token's first and last byte offset in its text, found by encoding that again."""
        if "spans" not in self._found:
            encoder = self.encoder(tokenizer) if self.encoder else tokenizer
            spans = self._located(encoder, tokens, len(tokens) * _CHARACTERS_PER_TOKEN + _MARGIN)
            if spans is None and self.separator is not None:
                spans = self._located(encoder, tokens, None)
            self._found["spans"] = spans
        return self._found["spans"]

    def _located(self, tokenizer: Tokenizer, tokens: Ints, characters: int | None) -> Ints | None:
        if self.separator is None:
            wanted = {piece.text for piece in self.pieces}
            rows = enumerate(islice(self.texts(), max(wanted) + 1))
            texts = {row: text for row, text in rows if row in wanted}
        else:
            first, size = [], 0
            for text in self.texts():
                first.append(text)
                size += len(text) + len(self.separator)
                if characters and size > characters:
                    break
            texts = {0: self.separator.join(first)[:characters]}
        located = dict(zip(texts, encode_located(tokenizer, list(texts.values())), strict=True))
        spans = np.zeros((2, len(tokens)), np.int64)
        for at, row, lead, start, stop in self.pieces:
            here = slice(at + lead, at + lead + stop - start)
            one = located.get(row)
            if one is None or not np.array_equal(one.ids[start:stop], tokens[here]):
                return None
            edges = np.insert(byte_ends(tokenizer, one), 0, 0)[start : stop + 1]
            spans[:, here] = edges[:-1], edges[1:]
        return spans
