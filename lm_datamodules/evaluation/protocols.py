"""Protocols: the published ways to tokenize a text and cut it into windows."""

import copy
import random
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ..errors import UserError, whole_number
from ..loading.ranks import tell
from ..reporting import counted
from ..sources.base import Source
from ..sources.derived import Joined
from ..tokenization import Tokenizer, load_tokenizer
from ..tokenization.loading import PythonTokenizer, snapshot
from ..tokens import Recipe, TokenStore, prepare_store
from .texts import (
    WIKITEXT_TEST,
    Documents,
    Grouping,
    HubFile,
    Origin,
    Piece,
    Text,
    open_text,
    rewritten,
)
from .windows import Ints, Windows


@dataclass(frozen=True)
class Request:
    """How the user wants the tokens cut."""

    seq_len: int
    max_windows: int | None = None
    stride: int | None = None
    bos: int | None = None
    # The most positions that the model takes, if that is known.
    context: int | None = None


@dataclass(frozen=True)
class Prepared:
    """A slice's tokens, which do not depend on the window length."""

    store: TokenStore
    origin: Origin
    # The UTF-8 bytes and the words of each document, where the protocol counts them.
    sizes: Ints | None = None
    # The rows, not yet read. None for tokens that came ready made.
    source: Source | None = None


@dataclass(frozen=True)
class Cut:
    """Windows, with the size of the text that they cover if the protocol counts it."""

    windows: Windows
    bytes_and_words: tuple[int, int] | None = None
    documents: Documents = field(default_factory=Documents)
    # Whether each window lies in one document.
    is_by_document: bool = False
    # Of a mixture: each source's own cut, and the sources that are no part of the whole.
    sources: Mapping[str, "Cut"] = field(default_factory=dict)
    apart: frozenset[str] = frozenset()

    @classmethod
    def of_sources(cls, sources: Mapping[str, "Cut"], apart: frozenset[str]) -> "Cut":
        cuts, at = [cut for name, cut in sources.items() if name not in apart], 0
        pieces: list[Piece] = []
        for cut in cuts:
            row = len(pieces)
            pieces += [p._replace(at=p.at + at, text=p.text + row) for p in cut.documents.pieces]
            at += len(cut.windows.tokens)
        windows = Windows.joined([cut.windows for cut in cuts])
        return cls(windows, documents=Documents(pieces), sources=sources, apart=apart)

    def first(self, count: int | None) -> "Cut":
        """The first `count` windows, of each source if it has any."""
        if self.sources:
            return self.of_sources({n: c.first(count) for n, c in self.sources.items()}, self.apart)
        if count is None or count >= len(self.windows):
            return self
        # Bytes and words are counted for whole pages only.
        return replace(self, windows=self.windows.first(count), bytes_and_words=None)


@dataclass(frozen=True)
class Protocol(ABC):
    """One way to get windows from a text."""

    name: str
    text: Text
    is_own: bool = field(default=False, kw_only=True)
    grouping: Grouping | None = field(default=None, kw_only=True)

    usual_seq_len: ClassVar[int] = 2048
    # Whether `stride=` and `start_with_bos=` apply.
    slides: ClassVar[bool] = False
    takes_bos: ClassVar[bool] = False
    # Why rows of ids, scored from their second position, would misstate it.
    not_a_tensor: ClassVar[str | None] = None

    def default_seq_len(self, context: int | None) -> int:
        return min(self.usual_seq_len, context or self.usual_seq_len)

    @abstractmethod
    def prepare(self, tokenizer: Tokenizer, cache: Path) -> Prepared:
        """Download and encode only what the cache lacks."""

    @abstractmethod
    def cut(self, prepared: Prepared, tokenizer: Tokenizer, request: Request) -> Cut: ...

    def documents(self, prepared: Prepared, pieces: Sequence[Piece], **how: Any) -> Documents:
        """Groups are read now, so that a wrong column is found before any scoring."""
        source = prepared.source
        groups = list(self.grouping.values(source)) if self.grouping and source else None
        how = {"source": source} | how
        return Documents(pieces, is_own=self.is_own, groups=groups, **how)


def window_length(seq_len: int | None) -> int | None:
    """`seq_len`, checked: a window needs a token of context and a target."""
    return None if seq_len is None else whole_number("seq_len", seq_len, minimum=2)


def with_special_tokens(ids: Ints, tokenizer: Tokenizer) -> Ints:
    """`ids` inside what the tokenizer puts around a text by default."""
    before, after = (np.array(part, np.int64) for part in (tokenizer.prefix, tokenizer.suffix))
    return np.concatenate([before, ids, after])


def document_bounds(store: TokenStore) -> Ints:
    """Document `i` is at `[bounds[i], bounds[i + 1])`."""
    return np.concatenate([np.zeros(1, np.int64), *store.document_ends()])


def too_short(name: str, tokens: int, seq_len: int, needed: str = "one window") -> UserError:
    return UserError(
        f'Slice "{name}" has {counted(tokens, "token")}, too few for {needed} of {seq_len:,}. '
        "Pass a smaller seq_len."
    )


@dataclass(frozen=True)
class Stream(Protocol):
    """The first `rows` rows, joined and tokenized as one string, up to `windows` windows' worth."""

    separator: str = "\n\n"
    special_tokens: bool = False
    rows: int | None = None
    windows: int | None = None

    slides: ClassVar[bool] = True
    takes_bos: ClassVar[bool] = True

    def prepare(self, tokenizer: Tokenizer, cache: Path) -> Prepared:
        source, origin = open_text(self.text, cache)
        recipe = Recipe(Joined(source, self.separator, self.rows), tokenizer)
        return Prepared(prepare_store(recipe, cache), origin, source=source)

    def cut(self, prepared: Prepared, tokenizer: Tokenizer, request: Request) -> Cut:
        seq_len, store = request.seq_len, prepared.store
        wanted = min(filter(None, (self.windows, request.max_windows)), default=None)
        limit = wanted and wanted * seq_len
        tokens = store.read(0, limit or len(store))
        own = len(tokens)
        if self.special_tokens:
            tokens = with_special_tokens(tokens, tokenizer)[:limit]
        if request.stride is None:
            windows = Windows.disjoint(tokens, seq_len, request.bos).first(wanted)
            found = len(windows)
        else:
            windows = Windows.sliding(tokens, seq_len, request.stride, request.bos)
            windows, found = windows.first(request.max_windows), len(tokens) // seq_len
        if not len(windows):
            raise too_short(self.name, len(tokens), seq_len)
        if self.windows and wanted and found < wanted:
            tell(
                f'Slice "{self.name}" has text for only {counted(found, "whole window")} of '
                f"{seq_len:,} tokens, not {wanted:,}."
            )
        # BOS may have been put before the tokens.
        lead = len(windows.tokens) - len(tokens) + self.special_tokens * len(tokenizer.prefix)
        own = min(own, len(windows.tokens) - lead)
        return Cut(windows, documents=self.placed(prepared, lead, own))

    def placed(self, prepared: Prepared, lead: int, count: int) -> Documents:
        """The documents, if the cut has `lead` markers and then the store's first `count` ids."""
        pieces = [Piece(0, 0, lead, 0, count)]
        return self.documents(prepared, pieces, separator=self.separator, limit=self.rows)


C4_TRAIN = HubFile("allenai/c4", file="en/c4-train.00000-of-01024.json.gz")
C4_VALIDATION = HubFile("allenai/c4", file="en/c4-validation.00000-of-00008.json.gz")


@dataclass(frozen=True)
class GptqStream(Stream):
    """Joined text with the tokenizer's special tokens around the whole, and none per window."""

    special_tokens: bool = True

    takes_bos: ClassVar[bool] = False


@dataclass(frozen=True)
class DrawnFromStream(GptqStream):
    """Windows at random places of the joined text. They may overlap."""

    seed: int = 0

    def cut(self, prepared: Prepared, tokenizer: Tokenizer, request: Request) -> Cut:
        seq_len, store = request.seq_len, prepared.store
        tokens = with_special_tokens(store.read(0, len(store)), tokenizer)
        if len(tokens) <= seq_len:
            raise too_short(self.name, len(tokens), seq_len)
        draw = random.Random(self.seed).randint
        starts = [draw(0, len(tokens) - seq_len - 1) for _ in range(self.windows or 0)]
        documents = self.placed(prepared, len(tokenizer.prefix), len(store))
        return Cut(Windows.at(tokens, np.array(starts), seq_len), documents=documents)


@dataclass(frozen=True)
class DrawnFromRows(Protocol):
    """Each window is at a random place of a random row that is longer than it."""

    windows: int = 256
    seed: int = 0

    def prepare(self, tokenizer: Tokenizer, cache: Path) -> Prepared:
        source, origin = open_text(self.text, cache)
        store = prepare_store(Recipe(rewritten(source, _every_row, "every row"), tokenizer), cache)
        if store.skipped:
            raise UserError(
                f"{tokenizer.name} gives no tokens for some rows of {source.label}, so GPTQ's "
                "draws cannot be repeated. Pass a tokenizer that covers the text."
            )
        return Prepared(store, origin, source=source)

    def cut(self, prepared: Prepared, tokenizer: Tokenizer, request: Request) -> Cut:
        seq_len, bounds = request.seq_len, document_bounds(prepared.store)
        lengths = np.diff(bounds) + len(tokenizer.prefix) + len(tokenizer.suffix)
        if (longest := lengths.max(initial=0)) <= seq_len:
            raise UserError(
                f'"{self.name}" needs a document of more than {seq_len:,} tokens, but its longest '
                f"has {longest:,}. Pass a smaller seq_len."
            )
        draw = random.Random(self.seed).randint
        drawn, pieces, before = [], [], len(tokenizer.prefix)
        for index in range(min(self.windows, request.max_windows or self.windows)):
            # GPTQ also accepts a row of exactly seq_len tokens, and then fails on it.
            while lengths[row := draw(0, len(lengths) - 1)] <= seq_len:
                pass
            ids = prepared.store.read(int(bounds[row]), int(bounds[row + 1]))
            start = draw(0, int(lengths[row]) - seq_len - 1)
            drawn.append(with_special_tokens(ids, tokenizer)[start : start + seq_len])
            own = max(start - before, 0), min(start + seq_len - before, len(ids))
            pieces.append(Piece(index * seq_len, row, max(before - start, 0), *own))
        windows = Windows.disjoint(np.concatenate(drawn), seq_len)
        return Cut(windows, documents=self.documents(prepared, pieces), is_by_document=True)


def _every_row(source: Source) -> Iterator[str]:
    """A store leaves blank rows out, which would shift the draws. One letter holds their place."""
    return (row if row.strip() else "a" for row in source.rows())


PAGES = replace(WIKITEXT_TEST, repo="EleutherAI/wikitext_document_level", text_column="page")

# Each is one pass over the page, and their order matters.
_EDITS = [
    ("s '", "s'"),
    *((f" @{re.escape(mark)}@ ", mark) for mark in "-,."),
    *((f" {re.escape(mark)} ", f"{mark} ") for mark in ":;.!?,"),
    *(
        (rf"\{opening}\s*([^\{closing}]*?)\s*\{closing}", rf"{opening}\1{closing}")
        for opening, closing in (tuple(pair) for pair in ("()", "[]", "{}", '""', "''"))
    ),
    *((" ".join("=" * count), "=" * count) for count in (4, 3, 2)),
    (" ° ", "°"),
    (" \n", "\n"),
    ("\n ", "\n"),
    (" N ", " 1 "),
    (" 's", "'s"),
]


@dataclass(frozen=True)
class Harness(Protocol):
    """Every token of each detokenized page, scored once. `max_windows` counts pages."""

    not_a_tensor: ClassVar[str | None] = "its windows differ in length and in what they score"

    def default_seq_len(self, context: int | None) -> int:
        return context or self.usual_seq_len

    def prepare(self, tokenizer: Tokenizer, cache: Path) -> Prepared:
        source, origin = open_text(self.text, cache)
        store = prepare_store(Recipe(rewritten(source, _detokenized, _EDITS), tokenizer), cache)
        return Prepared(store, origin, _bytes_and_words(source, cache), source)

    def cut(self, prepared: Prepared, tokenizer: Tokenizer, request: Request) -> Cut:
        context = tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id
        if context is None:
            raise UserError(
                f'"{self.name}" puts BOS or EOS before each page, but the tokenizer '
                f"{tokenizer.name} has neither. Pass one that has."
            )
        seq_len, pages, spans, first = request.seq_len, [], [], 0
        bounds = document_bounds(prepared.store).tolist()
        pieces = []
        for page, (start, stop) in enumerate(list(pairwise(bounds))[: request.max_windows]):
            pieces.append(Piece(first, page, 1 + len(tokenizer.prefix), 0, stop - start))
            ids = with_special_tokens(prepared.store.read(start, stop), tokenizer)
            pages.append(np.insert(ids, 0, context))
            for done in range(0, len(ids), seq_len):
                # A short last block reaches back, so that its window is full.
                last = min(done + seq_len, len(ids))
                begin = max(last - seq_len, 0)
                spans.append((first + begin, first + last + 1, done + 1 - begin))
            first += len(ids) + 1
        assert prepared.sizes is not None
        assert prepared.source is not None
        size, words = prepared.sizes[: len(pages)].sum(0).tolist()
        starts, stops, scored_from = np.array(spans).T
        windows = Windows(np.concatenate(pages), starts, stops, scored_from, seq_len)
        documents = self.documents(prepared, pieces, source=rewritten(prepared.source, _kept, None))
        return Cut(windows, (size, words), documents, is_by_document=True)


def _kept(source: Source) -> Iterator[str]:
    """The pages that the store holds."""
    return filter(str.strip, _detokenized(source))


def _detokenized(source: Source) -> Iterator[str]:
    for page in source.rows():
        for pattern, replacement in _EDITS:
            page = re.sub(pattern, replacement, page)
        yield page


def _bytes_and_words(source: Source, cache: Path) -> Ints:
    """Of each page before detokenizing. The empty piece at a blank end counts as a word."""
    # Kept in the cache as byte tokens, so that a later run needs no download.
    store = prepare_store(Recipe(source, load_tokenizer("byte")), cache)
    spans = pairwise(document_bounds(store).tolist())
    pages = (store.read(*span).astype(np.uint8).tobytes() for span in spans)
    return np.array([(len(page), len(re.split(r"\s+", page.decode()))) for page in pages])


_OWN_SEPARATOR = "\n\n"


@dataclass(frozen=True)
class LlamaCpp(Protocol):
    """Disjoint chunks, of which only the second half is scored."""

    usual_seq_len: ClassVar[int] = 512
    not_a_tensor: ClassVar[str | None] = "it scores only the second half of each window"

    def prepare(self, tokenizer: Tokenizer, cache: Path) -> Prepared:
        source, origin = open_text(self.text, cache)
        if self.is_own:
            text = rewritten(source, _own_file, "rows as one file")
        else:
            text = rewritten(source, _raw_file, "wiki.test.raw")
        store = prepare_store(Recipe(text, _plain_text(tokenizer)), cache)
        return Prepared(store, origin, source=source)

    def cut(self, prepared: Prepared, tokenizer: Tokenizer, request: Request) -> Cut:
        seq_len = whole_number("seq_len", request.seq_len, minimum=3)
        tokens = prepared.store.read(0, len(prepared.store))
        bos = tokenizer.bos_id if tokenizer.prefix else None
        if bos is not None:
            tokens = np.insert(tokens, 0, bos)
        if len(tokens) < 2 * seq_len:
            raise too_short(self.name, len(tokens), seq_len, "two windows")
        chunks = Windows.disjoint(tokens, seq_len).first(request.max_windows)
        # BOS overwrites each chunk's first token, so nothing shifts.
        chunks = replace(chunks, scored_from=chunks.scored_from + seq_len // 2, bos=bos)
        assert prepared.source is not None
        lead, source = int(bos is not None), prepared.source
        documents = self.documents(
            prepared,
            [Piece(0, 0, lead, 0, len(tokens) - lead)],
            source=rewritten(source, _own_rows if self.is_own else _raw_rows, None),
            separator=_OWN_SEPARATOR if self.is_own else "",
            encoder=_plain_text,
        )
        return Cut(chunks, documents=documents)


def _raw_file(source: Source) -> Iterator[str]:
    """The file that the Hub's rows were cut from, as the tool reads it."""
    yield "".join(_raw_rows(source))


def _own_file(source: Source) -> Iterator[str]:
    yield _OWN_SEPARATOR.join(_own_rows(source))


def _raw_rows(source: Source) -> list[str]:
    return _without_last_newline([row or " \n" for row in source.rows()])


def _own_rows(source: Source) -> list[str]:
    return _without_last_newline(list(source.rows()))


def _without_last_newline(rows: list[str]) -> list[str]:
    return rows[:-1] + [row.removesuffix("\n") for row in rows[-1:]]


def _plain_text(tokenizer: Tokenizer) -> Tokenizer:
    """`tokenizer`, reading the name of a special token as ordinary text."""
    if isinstance(tokenizer, PythonTokenizer):
        original = copy.deepcopy(tokenizer._copy)
        original.split_special_tokens = True
        return load_tokenizer(original)
    values = snapshot(tokenizer)
    return load_tokenizer(values | {"split_special_tokens": True}) if values else tokenizer
