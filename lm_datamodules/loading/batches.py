"""From spans of tokens to a batch, in either format. No two tensors of a batch share memory."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import UserError
from ..tokens import TokenStore
from .chunking import Layout, Rows, Spans

Batch: TypeAlias = dict[str, Any] | tuple[torch.Tensor, ...]
Ints: TypeAlias = NDArray[np.int64]
IGNORED = -100
# Rows are found a block at a time, which spreads that work over many batches.
_BLOCK_ROWS, _BLOCK_TOKENS = 4096, 2**22
# Whatever in this process tells FlashAttention where documents end.
flash_guards: WeakSet[Any] = WeakSet()


class Cut(NamedTuple):
    """So many `rows` of `seq_len` tokens, from token `first` of long rows laid end to end."""

    seq_len: int
    first: int
    rows: int

    def places(self, long: int) -> tuple[Ints, Ints, Ints]:
        """Each piece's long row, its start in that, and its length. The first may be short."""
        stops = (self.first // self.seq_len + 1 + np.arange(self.rows)) * self.seq_len
        starts = np.maximum(stops - self.seq_len, self.first)
        return starts // long, starts % long, stops - starts


class Request(NamedTuple):
    """The batch that a sampler asks a dataset for."""

    # See `Order.indices`.
    indices: Ints
    cut: Cut | None = None
    # The batch's `num_items_in_batch`.
    items: float | None = None
    # A rank that has run out of rows gets any row, with nothing to predict.
    is_padding: bool = False

    def cut_at(self, seq_len: int) -> Cut:
        """Its cut or, if it takes whole rows of `seq_len`, one that leaves them as they are."""
        return self.cut or Cut(seq_len, 0, len(self.indices))


def in_blocks(requests: Iterator[Request], width: int) -> Iterator[list[Request]]:
    """They start small, so that the first batch does not wait."""
    count, most = 1, min(_BLOCK_ROWS, _BLOCK_TOKENS // width)
    while block := list(islice(requests, count)):
        yield block
        count = max(1, min(4 * count, most // len(block[0].indices)))


@dataclass(slots=True)
class TokenRows:
    """Arrays of one shape. None stands for the plain case, which costs nothing."""

    tokens: Ints
    # False for padding.
    is_real: NDArray[np.bool_] | None = None
    # False for padding, and for any other token that the model is not asked to predict.
    is_target: NDArray[np.bool_] | None = None
    # Counting from each document's start, if documents are isolated.
    positions: Ints | None = None
    # What a batch holds besides its arrays.
    extras: dict[str, Any] | None = None

    def targets(self) -> int:
        """How many tokens there are to predict."""
        return (
            self.tokens[:, 1:].size if self.is_target is None else int(self.is_target[:, 1:].sum())
        )

    def with_targets(self) -> NDArray[np.bool_]:
        """Which rows have a token to predict. A row's first token is never one."""
        is_target = np.ones(self.tokens.shape, bool) if self.is_target is None else self.is_target
        return np.asarray(is_target[:, 1:].any(axis=1))


class Shape(NamedTuple):
    """How some rows are filled."""

    # The tokens in each row.
    fills: Ints
    # If documents are isolated: the row and the place in it at which each one ends.
    rows: Ints | None = None
    ends: Ints | None = None

    @classmethod
    def of(cls, store: TokenStore, rows: Rows, spans: Spans, by_document: bool) -> "Shape":
        starts, lengths, per_row = spans
        cuts = lengths.cumsum()
        stops = cuts if per_row is None else cuts[per_row.cumsum() - 1]
        fills = lengths if per_row is None else np.diff(stops, prepend=0)
        # A row's leading token joins its first document.
        fills = fills + (rows.first_token is not None)
        if not by_document:
            return cls(fills)
        cuts = store.document_cuts(starts, lengths) if per_row is None else cuts
        numbers = stops.searchsorted(cuts)
        return cls(fills, numbers, cuts - (stops - fills)[numbers])


class Runs:
    """Rows of one width, end to end, as runs that are each a document's or padding."""

    def __init__(self, shape: Shape, width: int) -> None:
        self._width, self._isolates = width, shape.ends is not None
        firsts = np.arange(len(shape.fills) + 1) * width
        bounds = [firsts, firsts[:-1] + shape.fills]
        bounds += (
            [] if shape.rows is None or shape.ends is None else [shape.rows * width + shape.ends]
        )
        ordered = np.sort(np.concatenate(bounds))
        is_run = (lengths := np.diff(ordered)) > 0
        self.starts, self.lengths = ordered[:-1][is_run], lengths[is_run]
        self.rows, places = np.divmod(self.starts, width)
        self.is_real = places < shape.fills[self.rows]
        self._firsts = self.starts.searchsorted(firsts).tolist()
        self._padded = [0, *(shape.fills < width).cumsum().tolist()]

    def targets(self) -> Ints:
        """In each row. The first token of a run is none."""
        return np.add.reduceat((self.lengths - 1) * self.is_real, self._firsts[:-1])

    def mark(self, tokens: Ints, first: int) -> TokenRows:
        """Given the tokens of the rows from `first` on."""
        stop, marked = first + len(tokens), TokenRows(tokens)
        own = slice(self._firsts[first], self._firsts[stop])
        if self._padded[first] < self._padded[stop]:
            is_real = self.is_real[own].repeat(self.lengths[own]).reshape(tokens.shape)
            marked.is_real = marked.is_target = is_real
        if self._isolates:
            starts = self.starts[own] - first * self._width
            positions = starts.repeat(self.lengths[own])
            np.subtract(_counting(tokens.size), positions, out=positions)
            is_target = np.ones(tokens.shape, bool) if marked.is_real is None else is_real.copy()
            is_target.put(starts, False)
            marked.positions, marked.is_target = positions.reshape(tokens.shape), is_target
        return marked


def read_rows(
    store: TokenStore, rows: Rows, layout: Layout, spans: Spans, is_blank: bool = False
) -> TokenRows:
    """Blank rows have zeros for tokens, which are then not read."""
    starts, lengths = spans.starts.tolist(), spans.lengths.tolist()
    shape, lead = Shape.of(store, rows, spans, rows.isolates), int(rows.first_token is not None)
    width = max(1 + layout.overlap, shape.fills.max()) if rows.is_ragged else layout.width
    size = len(shape.fills), int(width)
    flat = np.zeros(sum(lengths), np.int64) if is_blank else store.gather(starts, lengths)
    is_real = None
    if len(flat) < size[0] * (width - lead):
        is_real = _counting(size[1]) < shape.fills[:, None]
    tokens = _place(flat, size, lead, is_real, layout.pad)
    if rows.first_token is not None:
        tokens[:, 0] = rows.first_token
    block = (
        Runs(shape, size[1]).mark(tokens, 0)
        if rows.isolates
        else TokenRows(tokens, is_real, is_real)
    )
    if store.has_loss_mask:
        mask = _place(store.gather_loss_mask(starts, lengths), size, lead, is_real, 0)
        block.is_target = mask if block.is_target is None else mask & block.is_target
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


@lru_cache(maxsize=8)
def _counting(width: int) -> Ints:
    return np.arange(width)


def hf_batch(rows: TokenRows) -> Batch:
    batch: dict[str, Any] = {
        "input_ids": torch.from_numpy(rows.tokens),
        "labels": torch.from_numpy(_labels(rows.tokens, rows.is_target)),
    }
    if rows.positions is not None:
        # Transformers isolates documents only without an attention mask and without a cache.
        batch |= {"position_ids": torch.from_numpy(rows.positions), "use_cache": False}
        return refuse_flash_leak(batch)
    mask = np.empty_like(rows.tokens)
    mask[:] = 1 if rows.is_real is None else rows.is_real
    batch["attention_mask"] = torch.from_numpy(mask)
    return batch


def xy_batch(rows: TokenRows) -> Batch:
    is_target = None if rows.is_target is None else rows.is_target[:, 1:]
    arrays = [rows.tokens[:, :-1].copy(), _labels(rows.tokens[:, 1:], is_target)]
    if rows.positions is not None:
        arrays.append(rows.positions[:, :-1].copy())
    return refuse_flash_leak(tuple(map(torch.from_numpy, arrays)))


FORMATS: dict[str, Callable[[TokenRows], Batch]] = {"hf": hf_batch, "xy": xy_batch}


def rows_of(batch: Batch) -> list[Batch]:
    """Each row of a batch, without what is not a tensor."""
    if isinstance(batch, tuple):
        return list(zip(*batch, strict=True))
    tensors = {key: value for key, value in batch.items() if isinstance(value, torch.Tensor)}
    return [dict(zip(tensors, row, strict=True)) for row in zip(*tensors.values(), strict=True)]


def collate(rows: Sequence[Any], pad: int) -> Batch:
    """Rows of either format as a batch, padded as our own loaders pad."""
    if not isinstance(rows[0], Mapping):
        columns = zip(*rows, strict=True)
        return refuse_flash_leak(tuple(map(_stacked, columns, (pad, IGNORED, None))))
    fills = {"input_ids": pad, "labels": IGNORED, "position_ids": None}
    batch = {key: _stacked([row[key] for row in rows], fills.get(key, 0)) for key in rows[0]}
    return refuse_flash_leak({"use_cache": False, **batch} if "position_ids" in batch else batch)


def _stacked(rows: Sequence[torch.Tensor], fill: int | None) -> torch.Tensor:
    """With no `fill`, the padding counts from 0, as the positions of a document of its own."""
    width = max(row.numel() for row in rows)

    def padded(row: torch.Tensor) -> torch.Tensor:
        gap = width - row.numel()
        padding = torch.arange(gap) if fill is None else row.new_full((gap,), fill)
        return torch.cat([row, padding]) if gap else row

    return torch.stack([*map(padded, rows)])


def positions_of(batch: object) -> torch.Tensor | None:
    """The positions in a batch of either format, if it isolates documents."""
    found = None
    if isinstance(batch, Mapping):
        found = batch.get("position_ids")
    elif isinstance(batch, tuple | list) and len(batch) == 3:
        found = batch[2]
    return found if isinstance(found, torch.Tensor) else None


def refuse_flash_leak(batch: Batch) -> Batch:
    """`batch`, unless a model that we were never shown is about to let its documents leak."""
    # Transformers loads the kernels when a model that uses them is made.
    flash = sys.modules.get("transformers.modeling_flash_attention_utils")
    if getattr(flash, "_loaded_implementation", None) and not flash_guards:
        positions = positions_of(batch)
        if positions is not None and len(positions) > 1:
            raise UserError(
                "With FlashAttention, documents leak into each other in a batch of several rows. "
                "Call lm_datamodules.keep_documents_apart(model) first, or give the Trainer "
                "the DataModule itself."
            )
    return batch


def _labels(tokens: Ints, is_target: NDArray[np.bool_] | None) -> Ints:
    # Not copy(): malloc puts the copy 16 bytes further into its page than the original, which
    # makes memcpy some 15 times slower on AMD processors.
    labels: Ints = np.positive(tokens)
    if is_target is not None:
        np.copyto(labels, IGNORED, where=~is_target)
    return labels
