"""A part's documents as batches of bounded size, with long documents cut into pieces."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ..sources.base import Block, LongText
from ..tokenization import Tokenizer

# In characters. A batch is many pieces, so that one long document still uses every core.
BATCH_SIZE = 2**20
PIECE_SIZE = 2**15


@dataclass
class Pieces:
    texts: list[str] = field(default_factory=list)
    # Indexes of the texts that do not start a document, and of those that do not end one.
    resumed: list[int] = field(default_factory=list)
    continued: list[int] = field(default_factory=list)
    # For each empty row, the index of the text after it.
    skipped: list[int] = field(default_factory=list)
    size: int = 0


def in_batches(blocks: Iterable[Block], tokenizer: Tokenizer) -> Iterator[Pieces]:
    batch = Pieces()
    for block in blocks:
        for document in block if isinstance(block, list) else [block]:
            if isinstance(document, LongText):
                pieces = _cut(document, tokenizer.cut_points)
            elif not document or document.isspace():
                batch.skipped.append(len(batch.texts))
                continue
            elif len(document) > 2 * PIECE_SIZE:
                pieces = _cut(LongText([document].__iter__), tokenizer.cut_points)
            else:
                batch.texts.append(document)
                batch.size += len(document)
                if batch.size >= BATCH_SIZE:
                    yield batch
                    batch = Pieces()
                continue
            for text, opens, closes in pieces:
                if opens and closes and not text.strip():
                    batch.skipped.append(len(batch.texts))
                    continue
                if not opens:
                    batch.resumed.append(len(batch.texts))
                if not closes:
                    batch.continued.append(len(batch.texts))
                batch.texts.append(text)
                batch.size += len(text)
                if batch.size >= BATCH_SIZE:
                    yield batch
                    batch = Pieces()
    yield batch


def _cut(
    document: LongText, cut_points: re.Pattern[str] | None
) -> Iterator[tuple[str, bool, bool]]:
    """Each piece, with whether it opens and closes the document."""
    opens = document.opens
    held: list[str] = []
    size = 0
    for chunk in document.chunks():
        start = 0
        while cut_points and (
            cut := cut_points.search(chunk, start + max(1, PIECE_SIZE - size), len(chunk) - 8)
        ):
            yield "".join([*held, chunk[start : cut.start()]]), opens, False
            opens, held, size, start = False, [], 0, cut.start()
        held.append(chunk[start:])
        size += len(chunk) - start
    yield "".join(held), opens, document.closes
