"""llama.cpp's `llama-perplexity` on `wiki.test.raw`."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from ...errors import whole_number
from ...sources.base import Source
from ...tokenization import Tokenizer, load_tokenizer
from ...tokenization.loading import snapshot
from ...tokenization.python_tokenizer import PythonTokenizer
from ...tokens import Recipe, prepare_store
from ..windows import Windows
from .base import Cut, Prepared, Protocol, Request, too_short
from .documents import Piece
from .texts import open_text, rewritten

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
        self.refuse_stride(request.stride)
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
