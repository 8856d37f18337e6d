"""llama.cpp's `llama-perplexity` on `wiki.test.raw`."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from ...errors import whole_number
from ...sources.base import Source
from ...store import Recipe, prepare_store
from ...tokenization import Tokenizer, load_tokenizer
from ...tokenization.loading import snapshot
from ...tokenization.python_tokenizer import PythonTokenizer
from ..windows import Windows
from .base import Cut, Prepared, Protocol, Request, too_short
from .texts import open_text, rewritten


@dataclass(frozen=True)
class LlamaCpp(Protocol):
    """Disjoint chunks, of which only the second half is scored."""

    usual_seq_len: ClassVar[int] = 512
    not_a_tensor: ClassVar[str | None] = "it scores only the second half of each window"

    def prepare(self, tokenizer: Tokenizer, cache: Path) -> Prepared:
        source, origin = open_text(self.text, cache)
        text = rewritten(source, _raw_file, "wiki.test.raw")
        return Prepared(prepare_store(Recipe(text, _plain_text(tokenizer)), cache), origin)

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
        return Cut(replace(chunks, scored_from=chunks.scored_from + seq_len // 2, bos=bos))


def _raw_file(source: Source) -> Iterator[str]:
    """The file that the Hub's rows were cut from, as the tool reads it."""
    yield "".join(row or " \n" for row in source.rows()).removesuffix("\n")


def _plain_text(tokenizer: Tokenizer) -> Tokenizer:
    """`tokenizer`, reading the name of a special token as ordinary text."""
    if isinstance(tokenizer, PythonTokenizer):
        original = copy.deepcopy(tokenizer._copy)
        original.split_special_tokens = True
        return load_tokenizer(original)
    values = snapshot(tokenizer)
    return load_tokenizer(values | {"split_special_tokens": True}) if values else tokenizer
