"""The `wikitext` task of lm-evaluation-harness (lm-eval 0.4.13, task version 2)."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import ClassVar

import numpy as np

from ...errors import UserError
from ...sources.base import Source
from ...tokenization import Tokenizer, load_tokenizer
from ...tokens import Recipe, prepare_store
from ..windows import Ints, Windows
from .base import Cut, Prepared, Protocol, Request, document_bounds, with_special_tokens
from .documents import Piece
from .texts import WIKITEXT_TEST, open_text, rewritten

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
        self.refuse_stride(request.stride)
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
