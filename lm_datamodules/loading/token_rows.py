"""Reading spans into a block of rows, before it takes either batch format."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..tokens import TokenStore
from .chunking import Layout, Rows, Spans
from .dealing import Cut


@dataclass(slots=True)
class TokenRows:
    """Arrays of one shape. None stands for the plain case, which costs nothing."""

    tokens: NDArray[np.int64]
    # False for padding.
    is_real: NDArray[np.bool_] | None = None
    # False for padding, and for any other token that the model is not asked to predict.
    is_target: NDArray[np.bool_] | None = None
    # Counting from each document's start, if documents are isolated.
    positions: NDArray[np.int64] | None = None
    # What a batch holds besides its arrays.
    extras: dict[str, Any] | None = None

    def with_targets(self) -> NDArray[np.bool_]:
        """Which rows have a token to predict. A row's first token is never one."""
        is_target = np.ones(self.tokens.shape, bool) if self.is_target is None else self.is_target
        return np.asarray(is_target[:, 1:].any(axis=1))


def read_rows(
    store: TokenStore, rows: Rows, layout: Layout, spans: Spans, is_blank: bool = False
) -> TokenRows:
    """Blank rows have zeros for tokens, which are then not read."""
    starts, lengths, per_row = spans
    pieces = _pieces_by_row(store, spans) if rows.isolates or per_row else None
    row_lengths = lengths if per_row is None or pieces is None else [*map(sum, pieces)]
    lead = int(rows.first_token is not None)
    width = max(1 + layout.overlap, *row_lengths) if rows.is_ragged else layout.width
    shape = len(row_lengths), width
    flat = np.zeros(sum(lengths), np.int64) if is_blank else store.gather(starts, lengths)
    is_real = None
    if len(flat) < shape[0] * (width - lead):
        is_real = np.arange(width) < np.array(row_lengths)[:, None] + lead
    block = TokenRows(_place(flat, shape, lead, is_real, layout.pad), is_real, is_real)
    if rows.first_token is not None:
        block.tokens[:, 0] = rows.first_token
    if store.has_loss_mask:
        block.is_target = _place(store.gather_loss_mask(starts, lengths), shape, lead, is_real, 0)
    if rows.isolates and pieces is not None:
        block.positions = _positions(pieces, lead, width)
        follows_on = block.positions != 0
        block.is_target = follows_on if block.is_target is None else block.is_target & follows_on
    return block


def cut_rows(long: TokenRows, cut: Cut, layout: Layout) -> TokenRows:
    """Pieces of rows as rows of their own."""
    if cut.seq_len == layout.seq_len and not cut.first:
        return long
    numbers, starts, lengths = cut.places(layout.seq_len)
    counting = _counting(cut.seq_len + layout.overlap)
    place = numbers[:, None], np.minimum(starts[:, None] + counting, layout.width - 1)
    arrays = long.is_real, long.is_target, long.positions
    short = TokenRows(long.tokens[place], *(None if a is None else a[place] for a in arrays))
    if (width := lengths[0] + layout.overlap) < len(counting):
        everywhere = np.ones(short.tokens.shape, bool)
        short.is_real = everywhere if short.is_real is None else short.is_real
        short.is_target = everywhere.copy() if short.is_target is None else short.is_target
        short.tokens[0, width:] = layout.pad
        short.is_real[0, width:] = short.is_target[0, width:] = False
        if short.positions is not None:
            short.positions[0, width:] = counting[:-width]
    if short.positions is not None and short.is_target is not None:
        short.is_target[:, 0] = False
    if short.positions is not None:
        np.minimum(short.positions, counting, out=short.positions)
    if short.is_real is not None:
        # Some attention kernels give NaN for a row that is all padding.
        short.is_real[:, 0] = True
    return short


def _pieces_by_row(store: TokenStore, spans: Spans) -> list[list[int]]:
    """The lengths of the documents, or pieces of them, in each row."""
    if spans.per_row is None:
        store.expect_documents_at(spans.starts)
        return list(map(store.split_at_documents, spans.starts, spans.lengths))
    lengths = iter(spans.lengths)
    return [list(islice(lengths, count)) for count in spans.per_row]


def _place(
    flat: NDArray[Any],
    shape: tuple[int, int],
    lead: int,
    is_real: NDArray[np.bool_] | None,
    padding: int,
) -> NDArray[Any]:
    if is_real is None and not lead:
        return flat.reshape(shape)
    placed = np.full(shape, padding, flat.dtype)
    if is_real is None:
        placed[:, lead:] = flat.reshape(shape[0], -1)
    else:
        placed[:, lead:][is_real[:, lead:]] = flat
    return placed


def _positions(pieces: list[list[int]], lead: int, width: int) -> NDArray[np.int64]:
    """A row's leading token joins its first document. Its padding is a document of its own."""
    counting = _counting(width)
    runs = []
    for lengths in pieces:
        lengths[0] += lead
        runs += [counting[:length] for length in (*lengths, width - sum(lengths))]
    return np.concatenate(runs).reshape(-1, width)


@lru_cache(maxsize=8)
def _counting(width: int) -> NDArray[np.int64]:
    return np.arange(width)
