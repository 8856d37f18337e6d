"""Ways of cutting a store into rows. Each is a pure function from a row number to spans.

Checkpoints know a chunking by its class's name and its arguments' names: do not change them.
"""

import dataclasses
from abc import ABC, abstractmethod
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError, check_flags, whole_number
from ..hashing import key_of, scramble
from ..tokens import TokenStore
from ..tokens.store import ranges
from .cached_array import CachedArray

_NEVER_ALL_SINGLE = 16


@dataclass(frozen=True)
class Layout:
    """What a chunking needs to know besides the tokens."""

    seq_len: int
    # 1 in the "xy" format, whose rows hold one more token: the last target.
    overlap: int
    seed: int
    bos: int | None
    pad: int
    cache: Path
    # Of the defaults: see `Settings.edition`.
    edition: int

    @property
    def width(self) -> int:
        return self.seq_len + self.overlap


class Spans(NamedTuple):
    """The runs of tokens that make up some rows, in order."""

    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]
    # How many of the spans each row takes. None if each takes one.
    per_row: NDArray[np.int64] | None = None


class Rows(ABC):
    """A chunking applied to one store."""

    count: int
    # Tokens in no row, and places in rows that hold no token. None if only reading tells.
    dropped: int = 0
    padded: int | None = 0
    # Whether documents in a row are kept from seeing each other.
    isolates: bool = False
    # Whether a batch is only as wide as its longest row.
    is_ragged: bool = False
    # A token to put in front of every row.
    first_token: int | None = None

    @abstractmethod
    def spans(self, indices: NDArray[np.int64]) -> Spans:
        """An index is `pass * count + row`, since a row may differ from pass to pass."""

    def maybe_targetless(self) -> NDArray[np.int64]:
        """The rows, in order, whose pieces may all be too short to hold a target."""
        return np.empty(0, np.int64)


class Chunking(ABC):
    """A way of cutting tokens into rows."""

    @abstractmethod
    def apply(self, store: TokenStore, layout: Layout) -> Rows: ...

    def for_evaluation(self) -> "Chunking":
        return self

    def changed_arguments(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        return {
            field.name: value
            for field in dataclasses.fields(self)  # type: ignore[arg-type]
            if (value := getattr(self, field.name)) != field.default
        }

    def __str__(self) -> str:
        # Without the defaults, so that an argument can be added and checkpoints still match.
        arguments = ", ".join(f"{key}={value}" for key, value in self.changed_arguments().items())
        return f"{type(self).__name__}({arguments})"

    def _require_documents(self, store: TokenStore) -> None:
        if not store.has_documents:
            raise UserError(
                f"{self} needs to know where documents end, and {store.label} does not record "
                "that. Use Packed() or Sliding(), or token files with a document index."
            )


@dataclass(frozen=True)
class Packed(Chunking):
    """Documents end to end, cut into consecutive rows.

    Args:
        offset: Tokens to leave out before the first row.
        random_offset: Start each row up to one row later, by an amount that is a function of the
            seed, the pass and the row. Evaluation does not.
        start_with_bos: Make each row BOS and then the next `seq_len - 1` tokens. If those start
            with their document's BOS, that one serves, and the row ends in one token of padding.
        isolate_documents: Keep documents in a row from attending to, or predicting, each other.
        keep_tail: Pad the last, short row instead of dropping it.
    """

    offset: int = 0
    random_offset: bool = False
    start_with_bos: bool = False
    isolate_documents: bool = False
    keep_tail: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "offset", whole_number("offset", self.offset, minimum=0))
        check_flags(self, "random_offset", "start_with_bos", "isolate_documents", "keep_tail")

    def for_evaluation(self) -> "Packed":
        return replace(self, random_offset=False)

    def apply(self, store: TokenStore, layout: Layout) -> Rows:
        if self.isolate_documents:
            self._require_documents(store)
        if self.start_with_bos and layout.bos is None:
            raise UserError(
                f"{self} needs a BOS. Pass a tokenizer with one, or name it: bos_token=."
            )
        return _PackedRows(self, store, layout)


class _PackedRows(Rows):
    def __init__(self, packed: Packed, store: TokenStore, layout: Layout) -> None:
        self._offset = packed.offset
        self._tokens = tokens = len(store)
        self._stride = layout.seq_len - packed.start_with_bos
        self._length = self._stride + layout.overlap
        self._key = key_of("offset", layout.seed) if packed.random_offset else None
        self._keeps_tail = packed.keep_tail
        self.isolates = packed.isolate_documents
        self.first_token = layout.bos if packed.start_with_bos else None
        usable = max(0, tokens - packed.offset - layout.overlap)
        if packed.keep_tail:
            self.count = -(-usable // self._stride)
            self.padded = self.count * self._stride - usable
        else:
            # A row must still be whole at its latest start.
            self.count = max(0, usable - packed.random_offset * (self._stride - 1)) // self._stride
        covered = min(usable, self.count * self._stride)
        self.dropped = tokens - (covered and covered + layout.overlap)
        self._last_start = tokens - layout.overlap - 1
        # The store, if its documents have a BOS that must not follow the row's own.
        self._with_bos = None
        if (
            packed.start_with_bos
            and layout.edition > 1
            and store.read(0, 1).tolist() == [layout.bos]
        ):
            self._with_bos, self.padded = store, None

    def spans(self, indices: NDArray[np.int64]) -> Spans:
        starts = indices % self.count * self._stride + self._offset
        if self._key is not None:
            room = np.minimum(self._stride, self._last_start - starts + 1).astype(np.uint64)
            starts += (scramble(indices.astype(np.uint64), self._key) % room).astype(np.int64)
        if not (self._keeps_tail or self._with_bos):
            return Spans(starts, np.full_like(starts, self._length))
        stops = np.minimum(starts + self._length, self._tokens)
        if self._with_bos:
            firsts = self._with_bos.gather(starts.tolist(), [1] * len(starts))
            starts += (firsts == self.first_token) & (stops - starts > 1)
        return Spans(starts, stops - starts)

    def maybe_targetless(self) -> NDArray[np.int64]:
        # Isolated documents of one token each can fill a row, but hardly a long one.
        is_short = self.isolates and self._length < _NEVER_ALL_SINGLE
        return np.arange(0 if is_short else max(0, self.count - self._keeps_tail), self.count)


@dataclass(frozen=True)
class BestFit(Chunking):
    """Whole documents packed into rows with little padding (Ding et al., 2024).

    Only a document longer than a row is split, and no token is lost.

    Args:
        isolate_documents: Keep documents in a row from attending to, or predicting, each other.
    """

    isolate_documents: bool = True

    def __post_init__(self) -> None:
        check_flags(self, "isolate_documents")

    def apply(self, store: TokenStore, layout: Layout) -> Rows:
        self._require_documents(store)
        plan = _planned("best fit", store, layout, _best_fit)
        return _BestFitRows(plan, len(store), layout.width, self.isolate_documents)


def _best_fit(bounds: NDArray[np.int64], width: int) -> NDArray[np.int64]:
    """The number of rows, where each row's pieces begin, then each piece's start and length."""
    counts = -(-np.diff(bounds) // width)
    documents, numbers = ranges(np.zeros_like(counts), counts)
    starts = bounds[documents] + numbers * width
    lengths = np.minimum(bounds[documents + 1] - starts, width)
    longest_first = np.argsort(-lengths, kind="stable")
    rows = np.array(_assign_rows(lengths[longest_first].tolist(), width), np.int64)
    pieces = np.column_stack([starts, lengths])[longest_first[np.argsort(rows, kind="stable")]]
    per_row = np.bincount(rows)
    return np.concatenate([[len(per_row), 0], per_row.cumsum(), pieces.ravel()])


def _assign_rows(lengths: list[int], width: int) -> list[int]:
    """Put each piece in the row with the least room that takes it, or else in a new one."""
    rows_with: defaultdict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []
    assigned = []
    count = 0
    for length in lengths:
        if (at := bisect_left(rooms, length)) == len(rooms):
            row, room = count, width
            count += 1
        else:
            row = rows_with[room := rooms[at]].pop()
            if not rows_with[room]:
                del rooms[at]
        if room := room - length:
            if not rows_with[room]:
                insort(rooms, room)
            rows_with[room].append(row)
        assigned.append(row)
    return assigned


class _BestFitRows(Rows):
    def __init__(self, plan: CachedArray, tokens: int, width: int, isolates: bool) -> None:
        self.isolates = isolates
        self._plan = plan
        self.count = int(plan.values[0])
        self.padded = self.count * width - tokens

    def spans(self, indices: NDArray[np.int64]) -> Spans:
        rows, firsts = indices % self.count, self._plan.values[1:]
        pieces = self._plan.values[self.count + 2 :].reshape(-1, 2)
        per_row = firsts[rows + 1] - firsts[rows]
        starts, lengths = pieces[ranges(firsts[rows], firsts[rows + 1])[1]].T
        return Spans(starts, lengths, per_row)

    def maybe_targetless(self) -> NDArray[np.int64]:
        # Rows start with their longest piece, and come in falling order of it.
        firsts, lengths = self._plan.values[1:], self._plan.values[self.count + 3 :: 2]
        first = bisect_left(range(self.count), True, key=lambda row: lengths[firsts[row]] == 1)
        return np.arange(first, self.count)


@dataclass(frozen=True)
class PerDocument(Chunking):
    """One document a row, truncated to `seq_len` and padded to the longest in its batch."""

    def apply(self, store: TokenStore, layout: Layout) -> Rows:
        self._require_documents(store)
        return _DocumentRows(_planned("per document", store, layout, _truncated), layout.width)


def _truncated(bounds: NDArray[np.int64], width: int) -> NDArray[np.int64]:
    """The bounds, then the number of tokens that truncation drops."""
    return np.append(bounds, np.maximum(np.diff(bounds) - width, 0).sum())


class _DocumentRows(Rows):
    padded = None
    is_ragged = True

    def __init__(self, plan: CachedArray, width: int) -> None:
        self._plan = plan
        self._width = width
        self.count = len(plan.values) - 2
        self.dropped = int(plan.values[-1])

    def spans(self, indices: NDArray[np.int64]) -> Spans:
        rows, bounds = indices % self.count, self._plan.values
        starts = bounds[rows]
        return Spans(starts, np.minimum(bounds[rows + 1] - starts, self._width))

    def maybe_targetless(self) -> NDArray[np.int64]:
        return np.flatnonzero(np.diff(self._plan.values[:-1]) == 1)


@dataclass(frozen=True)
class Sliding(Chunking):
    """A row at every `stride` tokens. Rows overlap if that is less than their length.

    Args:
        stride: Tokens from one row's start to the next one's.
    """

    stride: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "stride", whole_number("stride", self.stride))

    def apply(self, store: TokenStore, layout: Layout) -> Rows:
        return _SlidingRows(self.stride, len(store), layout.width)


class _SlidingRows(Rows):
    def __init__(self, stride: int, tokens: int, width: int) -> None:
        self._stride = stride
        self._width = width
        self.count = max(0, (tokens - width) // stride + 1)
        self.dropped = tokens - (self.count and (self.count - 1) * min(stride, width) + width)

    def spans(self, indices: NDArray[np.int64]) -> Spans:
        return Spans(indices % self.count * self._stride, np.full_like(indices, self._width))


def _planned(
    name: str,
    store: TokenStore,
    layout: Layout,
    compute: Callable[[NDArray[np.int64], int], NDArray[np.int64]],
) -> CachedArray:
    """What `compute` makes of where each document starts and the last ends, empty ones aside."""

    def from_bounds() -> NDArray[np.int64]:
        bounds = np.concatenate([[0], *store.document_ends()])
        return compute(bounds[np.diff(bounds, prepend=-1) > 0], layout.width)

    return CachedArray.of(name, store, layout.width, layout.cache, from_bounds)
