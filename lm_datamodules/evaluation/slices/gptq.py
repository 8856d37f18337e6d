"""The evaluation and calibration sets of GPTQ (IST-DASLab/gptq, `datautils.py`)."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from ...errors import UserError
from ...sources.base import Source
from ...tokenization import Tokenizer
from ...tokens import Recipe, prepare_store
from ..windows import Windows
from .base import Cut, Prepared, Protocol, Request, document_bounds, too_short, with_special_tokens
from .documents import Piece
from .stream import Stream
from .texts import HubFile, open_text, rewritten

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
        self.refuse_stride(request.stride)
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
