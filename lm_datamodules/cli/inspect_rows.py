"""Rows as text for a terminal: where each comes from, its documents and its masked labels."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..datamodule import LMDataModule
from ..loading.batches import Request
from ..loading.dataset import RowDataset
from ..loading.source_rows import SourceRows
from ..reporting import printable
from ..tokens import TokenStore

LEGEND = "⟦doc N⟧ starts a document, ⟦doc N, continued⟧ is the rest of one, ⟪this⟫ has label -100."
# A document that holds one of the marks must not pass for a boundary or a mask.
_SPELL_OUT_MARKS = {ord(mark): ascii(mark)[1:-1] for mark in "⟦⟧⟪⟫"}


class _Piece(NamedTuple):
    """The part of a document that is in a row."""

    length: int
    # None where nothing records the ends of documents.
    document: int | None = None
    is_continued: bool = False
    place: str = ""


@dataclass(frozen=True)
class RowPrinter:
    """Shows the text that `decoder` gives or, with None, the ids."""

    decoder: LMDataModule | None

    def lines(
        self, dataset: RowDataset, request: Request, limit: int | None = None
    ) -> Iterator[str]:
        """Two lines for each of the first `limit` rows of a batch."""
        # Read as one batch, as the loaders do, since a row's padding depends on the others.
        layout, block = dataset.layout, dataset.rows_at(request)
        is_target = (
            np.ones(block.tokens.shape, bool) if block.is_target is None else block.is_target
        )
        names = list(dataset.by_source)
        places = np.column_stack(request.cut_at(layout.seq_len).places(layout.seq_len))
        for row, (long, first, room) in enumerate(places[:limit].tolist()):
            ((_, source, own),) = dataset.divided(request.indices[long : long + 1])
            name = names[source.number] if len(names) > 1 else names[0]
            starts, lengths = (array.tolist() for array in source.spans(own)[:2])
            leads = int(source.rows.first_token is not None)
            within = range(first - leads, first - leads + room + layout.overlap)
            spans = list(_clipped(zip(starts, lengths, strict=True), within))
            pieces = [piece for span in spans for piece in _pieces(source, *span)]
            pass_, index = divmod(int(own[0]), len(source))
            prefix = "padding, with no target: " * request.is_padding + f"source {name}, " * bool(
                name
            )
            part = f", places {first}-{first + room - 1}" * (room < layout.seq_len)
            origin = _origin(source, spans, pieces) if spans else "only padding"
            yield printable(f"  {prefix}pass {pass_}, row {index}{part}: {origin}")
            pieces = [_Piece(1)] * (within.start < 0) + pieces
            text = self._marked(block.tokens[row], is_target[row], pieces)
            padding = block.tokens.shape[1] - sum(piece.length for piece in pieces)
            yield f"    {text}⟦{padding} padding⟧" if padding else f"    {text}"

    def conversation(self, store: TokenStore) -> Iterator[str]:
        """The first one, with a line for each run of tokens that are trained, or are not."""
        length = store.document_at(0)[1]
        is_target = store.gather_loss_mask([0], [length])
        is_target[0] = False  # nothing comes before it
        pairs = zip(store.read(0, length).tolist(), is_target.tolist(), strict=True)
        yield "  The first conversation:"
        for is_trained, run in groupby(pairs, itemgetter(1)):
            yield f"    {'trained' * is_trained:7} | {self._text([id_ for id_, _ in run])}"

    def _marked(
        self, tokens: NDArray[np.int64], is_target: NDArray[np.bool_], pieces: list[_Piece]
    ) -> str:
        parts, start = [], 0
        for piece in pieces:
            if piece.document is not None:
                parts.append(f"⟦doc {piece.document}{', continued' * piece.is_continued}⟧")
            within = slice(start, start + piece.length)
            pairs = zip(tokens[within].tolist(), is_target[within].tolist(), strict=True)
            for is_scored, run in groupby(pairs, itemgetter(1)):
                text = self._text([id_ for id_, _ in run])
                parts.append(text if is_scored else f"⟪{text}⟫")
            start += piece.length
        return (" " if self.decoder is None else "").join(parts)

    def _text(self, ids: list[int]) -> str:
        if self.decoder is None:
            return " ".join(map(str, ids))
        return printable(self.decoder.decode(ids)).translate(_SPELL_OUT_MARKS)


def _clipped(spans: Iterable[tuple[int, int]], within: range) -> Iterator[tuple[int, int]]:
    """The parts of a row's spans that fall at these places in it."""
    place = 0
    for start, length in spans:
        first, stop = max(0, within.start - place), min(length, within.stop - place)
        if first < stop:
            yield start + first, stop - first
        place += length


def _pieces(source: SourceRows, start: int, length: int) -> Iterator[_Piece]:
    store = source.store
    if not store.has_documents:
        yield _Piece(length)
        return
    for part in store.split_at_documents(start, length):
        document = store.documents_before(start)
        is_continued = start > 0 and store.documents_before(start - 1) == document
        yield _Piece(part, document, is_continued, store.place_at(start))
        start += part


def _origin(source: SourceRows, spans: list[tuple[int, int]], pieces: list[_Piece]) -> str:
    ends = [(start, start + length - 1) for start, length in spans]
    tokens = f"tokens {', '.join(f'{first}-{last}' for first, last in ends)}"
    if source.store.has_documents:
        return f"{', '.join(piece.place for piece in pieces)}; {tokens}"
    files = dict.fromkeys(source.store.shard_at(at).name for pair in ends for at in pair)
    return f"no document ends recorded; {tokens}; from {', '.join(files)}"
