"""Shards, and the store that reads them as one stream of tokens."""

import copy
import os
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice, pairwise
from operator import getitem
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ..cache import digest_of
from ..errors import UserError
from ..storage import (
    Location,
    ReadAhead,
    Region,
    RemoteArray,
    expect_random_reads,
    expect_reads,
    off_heap,
    part_of,
    place_of,
)
from .origins import Found, Origins

# What a store's notes call the number of its targets, and of the records that were skipped.
TRAINED, BAD = "trained", "bad"


@dataclass(frozen=True)
class Shard:
    """A run of the token stream. Its arrays are picklable functions, called on first use."""

    name: str
    count: int
    tokens: Callable[[], NDArray[Any]]
    # Where documents end, in tokens from the shard's start, in order. None if nothing records it.
    ends: Callable[[], NDArray[Any]] | None = None
    # The number of those ends, if it is known without reading them.
    documents: int | None = None
    # A byte per token, 0 where the token is not a target. None if all are.
    loss_mask: Callable[[], NDArray[Any]] | None = None
    # Whether reading it waits on a network. If `tokens` is a region's view, the region says.
    is_remote: bool = False
    # None if nothing records them. A slice of a shard has the whole's, from that many tokens in.
    origins: Origins | None = None
    offset: int = 0

    def __post_init__(self) -> None:
        if isinstance(region := getattr(self.tokens, "__self__", None), Region):
            object.__setattr__(self, "is_remote", region.path.is_remote)


# Linux allows a process 65,530 maps by default.
_MAX_MAPS = 12_000
# A smaller store is soon all in memory, and reading ahead gets it there faster.
_RANDOM_READS_FROM = 2**28
_ENDS_AT_ONCE = 8

Ints = NDArray[np.int64]
Numbers = Sequence[int] | Ints


class Stored(NamedTuple):
    """Spans of tokens as they lie in their maps, not yet read."""

    # For each piece: its shard's tokens, its start and stop in them, and the span that it is of.
    maps: NDArray[np.object_]
    starts: Ints
    stops: Ints
    spans: Ints
    dtype: np.dtype[Any]
    # Of tokens that must be checked against it.
    vocab_size: int | None

    @classmethod
    def joined(cls, parts: Sequence["Stored"]) -> "Stored":
        """Of one type. Each span has its pieces in the order of `parts`."""
        *arrays, dtypes, sizes = zip(*parts, strict=True)
        maps, starts, stops, spans = map(np.concatenate, arrays)
        order, checked = spans.argsort(kind="stable"), min(filter(None, sizes), default=None)
        return cls(maps[order], starts[order], stops[order], spans[order], dtypes[0], checked)

    def widened(self, counts: Sequence[int]) -> Iterator[Ints | None]:
        """So many spans at a time, end to end in new memory. None if an id may be out of range."""
        dtype, size = self.dtype, self.vocab_size
        cuts = map(slice, self.starts.tolist(), self.stops.tolist())
        pieces: Iterator[Any] = map(getitem, self.maps.tolist(), cuts)
        for first, stop in pairwise(self.spans.searchsorted([0, *accumulate(counts)]).tolist()):
            narrow = np.frombuffer(b"".join(islice(pieces, stop - first)), dtype)
            is_bad = size and (narrow.max() >= size or (dtype.kind != "u" and narrow.min() < 0))
            yield None if is_bad else narrow.astype(np.int64)


def ranges(firsts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """All the numbers in these ranges, after the index of the range that each is from."""
    counts = stops - firsts
    which = np.repeat(np.arange(len(counts)), counts)
    return which, np.arange(len(which)) + (stops - counts.cumsum())[which]


def divide(starts: Numbers, lengths: Numbers, bounds: Ints) -> tuple[Ints, Ints, Ints, Ints]:
    """Cut spans at `bounds`. Gives each piece's span, interval, start in that, and length."""
    begins = np.asarray(starts)
    stops = begins + lengths
    first = bounds.searchsorted(begins, "right") - 1
    spans, intervals = ranges(first, bounds.searchsorted(stops))
    begins = np.maximum(begins[spans], bases := bounds[intervals])
    return (
        spans,
        intervals,
        begins - bases,
        np.minimum(stops[spans], bounds[intervals + 1]) - begins,
    )


class TokenStore:
    """Shards as one stream. Positions count tokens from its start, whichever shard they are in."""

    def __init__(
        self,
        shards: Sequence[Shard],
        label: str,
        checksum: str,
        *,
        skipped: int = 0,
        filtered: int = 0,
        vocab_size: int | None = None,
    ) -> None:
        self.shards = [shard for shard in shards if shard.count]
        self.label = label
        # Empty rows of the source, and records that the user's `transform` dropped.
        self.skipped, self.filtered = skipped, filtered
        # Of a store that was built with a mask: see `ShardRecord.notes`. A part of one lacks the
        # count of targets, and its other counts are the whole's.
        self.notes: dict[str, int] = {}
        # Whether its files go when it does.
        self.is_temporary = False
        # Files of document ends that `fingerprint` only samples, so that an edit could escape it.
        self.index_files: list[Location] = []
        self.has_documents = all(shard.ends is not None for shard in self.shards)
        self.has_loss_mask = any(shard.loss_mask is not None for shard in self.shards)
        self.is_remote = any(shard.is_remote for shard in self.shards)
        self._checksum = checksum
        # Given for tokens that another tool wrote, which are checked as they are read.
        self._vocab_size, self._vocabulary = vocab_size, "the tokenizer"
        # Shard i is at [_bounds[i], _bounds[i + 1]). A view starts with a negative bound.
        self._bounds = [0, *accumulate(shard.count for shard in self.shards)]
        self._bounds_array = np.array(self._bounds)
        self._length = self._bounds[-1]
        self.is_large = is_large = self._length >= _RANDOM_READS_FROM
        self._tokens = _Mapped(self.shards, partial(_tokens_of, is_large))
        self._ends = _Mapped(self.shards, _ends_of)
        self._masks = _Mapped(self.shards, _mask_of)

    def __len__(self) -> int:
        return self._length

    @property
    def fingerprint(self) -> str:
        """The same for the same tokens, wherever they are kept."""
        return f"{self._checksum}:{-self._bounds[0]}+{self._length}"

    def limit_ids(self, rows: int) -> None:
        """Refuse, as it is read, any id past a model's embedding of so many rows."""
        self._vocab_size, self._vocabulary = rows, "the model's embedding"

    def view(self, start: int, stop: int) -> Self:
        """The tokens in `[start, stop)` as a store of their own."""
        view = copy.copy(self)
        view._bounds = [bound - start for bound in self._bounds]
        view._bounds_array = self._bounds_array - start
        view._length = stop - start
        view.notes = self.notes if len(view) == len(self) else self._notes_of_a_part()
        return view

    def select(self, spans: list[tuple[int, int]]) -> "TokenStore":
        """These `[start, stop)` spans as a store, read in place. Each ends a document."""
        shards = []
        for start, stop in spans:
            while start < stop:
                index = bisect_right(self._bounds, start) - 1
                base, until = self._bounds[index], min(stop, self._bounds[index + 1])
                shards.append(self._part_of(index, start - base, until - base, until == stop))
                start = until
        checksum = digest_of([self.fingerprint, spans])
        chosen = TokenStore(shards, self.label, checksum, vocab_size=self._vocab_size)
        chosen.notes = self._notes_of_a_part()
        chosen.index_files, chosen.filtered = self.index_files, self.filtered
        return chosen

    @classmethod
    def joined(cls, stores: Sequence["TokenStore"]) -> "TokenStore":
        """End to end, read in place."""
        if len(stores) == 1:
            return stores[0]
        shards = [shard for store in stores for shard in store.select([(0, len(store))]).shards]
        checksum, first = digest_of([store.fingerprint for store in stores]), stores[0]
        joined = TokenStore(shards, first.label, checksum, vocab_size=first._vocab_size)
        joined.index_files = [file for store in stores for file in store.index_files]
        joined.skipped = sum(store.skipped for store in stores)
        joined.filtered = sum(store.filtered for store in stores)
        for note in {note for store in stores for note in store.notes}:
            if note != TRAINED or all(note in store.notes for store in stores if len(store)):
                joined.notes[note] = sum(store.notes.get(note, 0) for store in stores if len(store))
        return joined

    def read(self, start: int, stop: int) -> NDArray[np.int64]:
        length = min(stop, self._length) - start
        return self.gather([start], [length]) if length > 0 else np.empty(0, np.int64)

    def gather(self, starts: list[int], lengths: list[int]) -> NDArray[np.int64]:
        """The tokens of these spans, none of them empty, end to end and in new memory."""
        tokens = self._gather(self._tokens, starts, lengths, np.int64)
        if self._vocab_size and len(tokens) and tokens.view(np.uint64).max() >= self._vocab_size:
            at = int(np.argmax(tokens.view(np.uint64) >= self._vocab_size))
            span = bisect_right(list(accumulate(lengths)), at)
            shard = self.shard_at(starts[span] + at - sum(lengths[:span]))
            raise UserError(
                f"{shard.name} holds the id {tokens[at]}, but {self._vocabulary} has only "
                f"{self._vocab_size:,} tokens. Use the tokenizer that wrote the file, and check "
                "dtype=."
            )
        return tokens

    def stored(self, starts: Numbers, lengths: Numbers) -> Stored | None:
        """None unless their shards are of one type, and in plain maps or local copies."""
        spans, shards, firsts, counts = divide(starts, lengths, self._bounds_array)
        indexes, which = _distinct(shards)
        arrays = [self._tokens[index] for index in indexes]
        if len({array.dtype for array in arrays}) > 1:
            return None
        rest = spans, arrays[0].dtype, self._vocab_size
        if all(map(_is_flat, arrays)):
            maps = np.fromiter((array.data for array in arrays), object)[which]
            return Stored(maps, firsts, firsts + counts, *rest)
        if not all(isinstance(array, RemoteArray) for array in arrays):
            return None
        owners = map(arrays.__getitem__, which.tolist())
        held = [*map(RemoteArray.held, owners, firsts.tolist(), (firsts + counts).tolist())]
        sizes = counts * arrays[0].dtype.itemsize
        return None if None in held else Stored(np.fromiter(held, object), 0 * sizes, sizes, *rest)

    def remote_arrays(self) -> Iterator[RemoteArray]:
        """The tokens and masks that it reads from URLs."""
        _, shards, firsts, counts = divide([0], [len(self)], self._bounds_array)
        for index, first, count in np.column_stack([shards, firsts, counts]).tolist():
            for array in (self._tokens[index], self._masks[index]):
                if isinstance(array, RemoteArray):
                    yield part_of(array, first, first + count)

    def expect(self, starts: Numbers, lengths: Numbers) -> None:
        """Start to fetch these spans from the disk."""
        _, shards, firsts, counts = divide(starts, lengths, self._bounds_array)
        indexes, which = _distinct(shards)
        for arrays in [self._tokens, self._masks] if self.has_loss_mask else [self._tokens]:
            held = [arrays[index] for index in indexes]
            bases, sizes = np.array([*map(place_of, held)])[which].T
            expect_reads((bases + firsts * sizes).tolist(), (counts * sizes).tolist(), held)

    def gather_loss_mask(self, starts: list[int], lengths: list[int]) -> NDArray[np.bool_]:
        return self._gather(self._masks, starts, lengths, np.bool_)

    def expect_documents_at(self, positions: Iterable[int]) -> None:
        """Fetch the document ends around these positions together, and not one by one later."""
        if self.is_remote and self.has_documents:
            indexes = {bisect_right(self._bounds, position) - 1 for position in positions}
            list(ReadAhead(self._ends.__getitem__, indexes.difference(self._ends), _ENDS_AT_ONCE))

    def document_cuts(self, starts: Numbers, lengths: Numbers) -> Ints:
        """With these spans laid end to end, the places where documents end, in no order."""
        _, shards, firsts, counts = divide(starts, lengths, self._bounds_array)
        self.expect_documents_at(starts)
        places, cuts = counts.cumsum() - counts - firsts, []
        for index in _distinct(shards)[0]:
            ends, own = np.asarray(self._ends[index]), np.flatnonzero(shards == index)
            low = ends.searchsorted(firsts[own], "right")
            which, found = ranges(low, ends.searchsorted(firsts[own] + counts[own], "right"))
            cuts.append(ends[found] + places[own][which])
        return np.concatenate(cuts)

    def split_at_documents(self, start: int, length: int) -> list[int]:
        """The lengths of the documents, or pieces of them, that make up a span."""
        cuts = sorted({0, *self.document_cuts([start], [length]).tolist(), length})
        return [stop - first for first, stop in pairwise(cuts)]

    def document_ends(self) -> Iterator[NDArray[np.int64]]:
        """Where each document ends, a shard at a time. The last ends with the store."""
        last = 0
        self.expect_documents_at(bound for bound in self._bounds if 0 <= bound < self._length)
        for index, base in enumerate(self._bounds[:-1]):
            if base < self._length and self._bounds[index + 1] > 0:
                ends = np.asarray(self._ends[index]) + base
                ends = ends[(ends > 0) & (ends <= self._length)]
                last = int(ends[-1]) if len(ends) else last
                yield ends
        if last < self._length:
            yield np.array([self._length])

    def document_at(self, position: int) -> tuple[int, int]:
        """Where the document that holds `position` starts and stops."""
        bounds, start, stop = self._bounds, 0, self._length
        here = bisect_right(bounds, position) - 1
        for index in range(here, -1, -1):
            if at := bisect_right(ends := self._ends[index], position - bounds[index]):
                start = max(start, bounds[index] + ends[at - 1])
                break
        for index in range(here, len(self.shards)):
            ends = self._ends[index]
            if (at := bisect_right(ends, position - bounds[index])) < len(ends):
                stop = min(stop, bounds[index] + ends[at])
                break
        return start, stop

    def documents_before(self, position: int) -> int:
        """How many documents end at or before `position`: the number of the one that holds it."""
        return self._ends_up_to(position) - self._ends_up_to(0)

    @property
    def documents(self) -> int | None:
        """None if that is not recorded, or would take a scan or a download to find."""
        if not self.has_documents or any(shard.documents is None for shard in self.shards):
            return None
        if self.is_remote:
            is_whole = (self._bounds[0], self._bounds[-1]) == (0, self._length)
            return sum(shard.documents or 0 for shard in self.shards) if is_whole else None
        return self._length and self.documents_before(self._length - 1) + 1

    @property
    def has_origins(self) -> bool:
        return all(shard.origins for shard in self.shards)

    @property
    def origins_key(self) -> str:
        """Differs whenever the origins of the same tokens do."""
        return digest_of([shard.origins and shard.origins.key for shard in self.shards])

    def origins_at(self, positions: Numbers, short: bool = False) -> Found:
        """The file and line of the document that holds each position. No file if not recorded."""
        positions = np.asarray(positions, np.int64)
        shards = self._bounds_array.searchsorted(positions, "right") - 1
        order = shards.argsort(kind="stable")
        files: dict[str | None, int] = {}
        which, lines = np.zeros((2, len(positions)), np.int64)
        for own in filter(len, np.split(order, np.flatnonzero(np.diff(shards[order])) + 1)):
            shard = self.shards[index := shards[own[0]]]
            within = positions[own] - self._bounds[index] + shard.offset
            unknown = Found([None], which[own], lines[own])
            found = shard.origins.at(within, short) if shard.origins else unknown
            numbers = np.array([files.setdefault(file, len(files)) for file in found.files])
            which[own], lines[own] = numbers[found.which], found.lines
        return Found([*files], which, lines)

    def place_at(self, position: int) -> str:
        """Where the document that holds it came from, as "spk/b.jsonl:38" or "document 88"."""
        (file,), _, (line,) = self.origins_at([position], short=True)
        if file is not None:
            return f"{file}:{line}"
        if self.has_documents:
            return f"document {self.documents_before(position):,}"
        return f"token {position:,}"

    def shard_at(self, position: int) -> Shard:
        return self.shards[bisect_right(self._bounds, position) - 1]

    def _notes_of_a_part(self) -> dict[str, int]:
        return {note: count for note, count in self.notes.items() if note != TRAINED}

    def _part_of(self, index: int, start: int, stop: int, closes: bool) -> Shard:
        """It shares this store's maps."""
        tokens = partial(_slice_of, self._tokens, index, start, stop)
        mask = partial(_slice_of, self._masks, index, start, stop) if self.has_loss_mask else None
        ends, documents = None, None
        if self.has_documents:
            first, last = (bisect_right(self._ends[index], at) for at in (start, stop - closes))
            ends = partial(_ends_within, self._ends, index, start, stop, closes)
            documents = last - first + closes
        whole = self.shards[index]
        rest = whole.is_remote, whole.origins, whole.offset + start
        return Shard(whole.name, stop - start, tokens, ends, documents, mask, *rest)

    def _ends_up_to(self, position: int) -> int:
        index = min(bisect_right(self._bounds, position), len(self.shards)) - 1
        earlier = sum(
            len(self._ends[at]) if shard.documents is None else shard.documents
            for at, shard in enumerate(self.shards[:index])
        )
        return earlier + bisect_right(self._ends[index], position - self._bounds[index])

    def _gather(
        self, arrays: "_Mapped", starts: list[int], lengths: list[int], dtype: type[Any]
    ) -> NDArray[Any]:
        bounds, pieces = self._bounds, []
        for start, length in zip(starts, lengths, strict=True):
            index = bisect_right(bounds, start) - 1
            at = start - bounds[index]
            pieces.append(arrays[index][at : at + length])
            while start + length > bounds[index + 1]:
                index += 1
                pieces.append(arrays[index][: start + length - bounds[index]])
        # Widening afterwards takes half as long as widening each piece.
        return np.concatenate(pieces).astype(dtype)


class _Mapped(dict[int, Any]):
    """One array of each shard, mapped on first use, and again in each process it is sent to."""

    def __init__(self, shards: list[Shard], load: Callable[[Shard], Any]) -> None:
        self._shards = shards
        self._load = load
        self._locks: dict[tuple[int, int], threading.Lock] = {}

    def __missing__(self, index: int) -> Any:
        # Threads share one download. A lock from before a fork may be held for ever.
        with self._locks.setdefault((os.getpid(), index), threading.Lock()):
            if (array := self.get(index)) is None:
                if len(self) >= _MAX_MAPS:
                    with suppress(KeyError, RuntimeError):  # another thread is making room
                        del self[next(iter(self))]
                self[index] = array = self._load(self._shards[index])
        return array

    def __reduce__(self) -> tuple[Any, ...]:
        return _Mapped, (self._shards, self._load)


def _distinct(numbers: Ints) -> tuple[list[int], Ints]:
    """Those that occur, and where among them each one is."""
    found = np.flatnonzero(np.bincount(numbers))
    return found.tolist(), found.searchsorted(numbers)


def _is_flat(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.flags.c_contiguous


def _slice_of(arrays: _Mapped, index: int, start: int, stop: int) -> Any:
    return part_of(arrays[index], start, stop)


def _ends_within(ends: _Mapped, index: int, start: int, stop: int, closes: bool) -> NDArray[Any]:
    first, last = (bisect_right(ends[index], at) for at in (start, stop - closes))
    inner = np.asarray(ends[index][first:last])
    return np.asarray((np.append(inner, stop) if closes else inner) - start)


def _tokens_of(is_large: bool, shard: Shard) -> Any:
    return expect_random_reads(shard.tokens()) if is_large else shard.tokens()


def _ends_of(shard: Shard) -> memoryview:
    """As a memoryview, which `bisect` searches several times faster than an array."""
    assert shard.ends is not None
    ends = off_heap(np.asarray(shard.ends())) if shard.is_remote else shard.ends()
    if not len(ends):
        return memoryview(b"").cast("q")
    ends = ends.view("<i8") if ends.dtype == "<u8" else ends
    return np.require(ends, np.int64, ["C", "A"]).data.cast("B").cast("q")


def _mask_of(shard: Shard) -> NDArray[Any]:
    return shard.loss_mask() if shard.loss_mask else np.broadcast_to(np.uint8(1), shard.count)
