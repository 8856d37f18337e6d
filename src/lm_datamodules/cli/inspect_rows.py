"""Rows as text for a terminal: where each comes from, its documents and its masked labels."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..datamodule import LMDataModule
from ..loading.dataset import ChunkedDataset, RowDataset
from ..loading.mixture_dataset import MixtureDataset
from ..reporting import printable

LEGEND = "⟦doc N⟧ starts a document, ⟦doc N, continued⟧ is the rest of one, ⟪this⟫ has label -100."
# A document that holds one of the marks must not pass for a boundary or a mask.
_SPELL_OUT_MARKS = {ord(mark): ascii(mark)[1:-1] for mark in "⟦⟧⟪⟫"}


class _Piece(NamedTuple):
    """The part of a document that is in a row."""

    length: int
    # None where nothing records the ends of documents.
    document: int | None = None
    is_continued: bool = False


def sources_of(dataset: RowDataset) -> dict[str, ChunkedDataset]:
    """A mixture's sources by name, or any other dataset under the empty name."""
    if isinstance(dataset, MixtureDataset):
        return dataset.sources
    assert isinstance(dataset, ChunkedDataset)
    return {"": dataset}


@dataclass(frozen=True)
class RowPrinter:
    """Shows the text that `decoder` gives or, with None, the ids."""

    decoder: LMDataModule | None

    def lines(
        self, dataset: RowDataset, draws: NDArray[np.int64], limit: int | None = None
    ) -> Iterator[str]:
        """Two lines for each of the first `limit` rows of a batch."""
        # Read as one batch, as the loaders do, since a row's padding depends on the others.
        block = dataset.read(draws)
        everywhere = np.ones(block.tokens.shape, bool)
        is_real = everywhere if block.is_real is None else block.is_real
        is_target = everywhere if block.is_target is None else block.is_target
        numbers, own = np.zeros_like(draws), draws
        if isinstance(dataset, MixtureDataset):
            numbers, own = dataset.locate(draws)
        sources = list(sources_of(dataset).items())
        for row in range(len(draws))[:limit]:
            name, source = sources[numbers[row]]
            starts, lengths, _ = source.spans(own[row : row + 1])
            spans = list(zip(starts, lengths, strict=True))
            pieces = [piece for span in spans for piece in _pieces(source, *span)]
            pass_, index = divmod(int(own[row]), len(source))
            prefix = f"source {name}, " if name else ""
            origin = _origin(source, spans, pieces)
            yield printable(f"  {prefix}pass {pass_}, row {index}: {origin}")
            lead = [] if source.rows.first_token is None else [_Piece(1)]
            text = self._marked(block.tokens[row], is_target[row], lead + pieces)
            padding = int((~is_real[row]).sum())
            yield f"    {text}⟦{padding} padding⟧" if padding else f"    {text}"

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


def _pieces(source: ChunkedDataset, start: int, length: int) -> Iterator[_Piece]:
    store = source.store
    if not store.has_documents:
        yield _Piece(length)
        return
    for part in store.split_at_documents(start, length):
        document = store.documents_before(start)
        yield _Piece(part, document, start > 0 and store.documents_before(start - 1) == document)
        start += part


def _origin(source: ChunkedDataset, spans: list[tuple[int, int]], pieces: list[_Piece]) -> str:
    store = source.store
    documents = "no document ends recorded"
    if store.has_documents:
        numbers = ", ".join(str(piece.document) for piece in pieces)
        documents = f"document{'s' * (len(pieces) > 1)} {numbers}"
    ends = [(start, start + length - 1) for start, length in spans]
    facts = [documents, f"tokens {', '.join(f'{first}-{last}' for first, last in ends)}"]
    files = dict.fromkeys(store.shard_at(position).name for pair in ends for position in pair)
    # The cache's own file names would say nothing of where the text is from.
    theirs = [name for name in files if not Path(name).is_relative_to(source.layout.cache)]
    if theirs and not store.is_temporary:
        facts.append(f"from {', '.join(theirs)}")
    return "; ".join(facts)
