"""The rows of one source's split."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import accumulate, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..reporting import counted
from ..tokenization import Tokenizer
from ..tokens import TokenStore
from ..tokens.record_encoder import drop_counts
from ..tokens.store import TRAINED, Stored
from .batches import Ints, Runs, Shape, TokenRows, read_rows
from .cached_array import CachedArray
from .chunking import BestFit, Chunking, Layout, PerDocument, Spans
from .shuffle import permute

_CHECKED_AT_ONCE = 1024


class Piece(NamedTuple):
    """The tokens of one document in a row, or of the whole row if no ends are recorded."""

    # A view into the batch.
    tokens: Ints
    # It is the same for this piece in this pass on any rank, and differs from any other's.
    key: str


# Changes pieces in place. Its `str` tells a checkpoint's rows from others.
Rewrite = Callable[[list[Piece]], None]


class Rewriting(ABC):
    """A way of changing the tokens of training rows, which keeps their lengths and targets."""

    @abstractmethod
    def apply(self, store: TokenStore, tokenizer: Tokenizer) -> Rewrite: ...


@dataclass(eq=False)
class SourceRows:
    """The rows that a chunking cuts from a store, or a seeded sample of them.

    An index is `pass * len(self) + row`, since a row may differ from pass to pass.
    """

    store: TokenStore
    chunking: Chunking
    layout: Layout
    batch_format: str
    max_rows: int | None = None
    drops_targetless: bool = True
    # Whether its documents are conversations, each of which has a target.
    is_chat: bool = False
    # Its place among a mixture's sources.
    number: int = 0
    max_passes: float | None = None
    # The `row_index` of its first row, and the store with the targets that later filters leave.
    first_index: int = 0
    masked: TokenStore | None = None
    rewrites: Sequence[Rewrite] = ()
    # What each filter dropped.
    filter_notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.rows = self.chunking.apply(self.store, self.layout)
        self.pads, self.is_ragged = self.rows.padded != 0, self.rows.is_ragged
        # Whether every token of every row is a target.
        self.is_plain = not (
            self.pads or self.rows.isolates or (self.masked or self.store).has_loss_mask
        )
        # Whether a row is nothing but spans of the store and padding, all of them targets.
        is_masked = (self.masked or self.store).has_loss_mask
        self.is_simple = not (is_masked or self.is_ragged or self.rows.first_token is not None)
        targetless = self._find_targetless()
        # For each row that is left out, how many of those kept come before it.
        self._gaps = targetless - np.arange(len(targetless))
        self._kept = self.rows.count - len(self._gaps)
        self._sample = None
        if self.max_rows is not None and self.max_rows < self._kept:
            chosen = permute(np.arange(self.max_rows), self._kept, "sample", self.layout.seed)
            self._sample = np.sort(chosen)

    def __len__(self) -> int:
        return self._kept if self._sample is None else len(self._sample)

    @property
    def holds_records(self) -> bool:
        """Whether a row's loss mask marks answers to questions in that row."""
        keeps_documents = type(self.chunking) in (PerDocument, BestFit)
        return self.is_chat or (self.store.has_loss_mask and keeps_documents)

    @property
    def fill(self) -> Fraction:
        """The share of its rows that is tokens, and not padding."""
        if not (len(self) and (self.rows.padded or self.is_ragged)):
            return Fraction(1)
        tokens = len(self.store) - self.rows.dropped
        tokens += self.rows.count * (self.rows.first_token is not None)
        tokens -= sum(self.rows.spans(self._gaps + np.arange(len(self._gaps))).lengths)
        return min(Fraction(1), Fraction(tokens, self._kept * self.layout.width))

    def targets_per_row(self) -> float:
        """The mean over a sample of the rows."""
        sample = np.arange(0, len(self), len(self) // _CHECKED_AT_ONCE + 1)
        return self.read(sample, is_blank=True).targets() / len(sample) if len(sample) else 0

    def spans(self, indices: Ints) -> Spans:
        indices = indices if self._sample is None else self._sample[indices]
        if len(self._gaps):
            passes, kept = np.divmod(indices, self._kept)
            indices = passes * self.rows.count + kept + self._gaps.searchsorted(kept, "right")
        if self.is_chat and getattr(self.chunking, "random_offset", False):
            # A row that has moved off its targets goes back to where it was in the first pass.
            indices = np.where(self._have_targets(indices), indices, indices % self.rows.count)
        return self.rows.spans(indices)

    def read(self, indices: Ints, is_blank: bool = False) -> TokenRows:
        store = self.masked or self.store
        return read_rows(store, self.rows, self.layout, self.spans(indices), is_blank)

    def shape(self, indices: Ints) -> Shape:
        return Shape.of(self.store, self.rows, self.spans(indices), self.rows.isolates)

    def stored(self, indices: Ints) -> tuple[Stored, Shape | None] | None:
        """The rows where they lie, with their padding, and their shape unless they are plain."""
        spans = self.spans(indices)
        if (stored := self.store.stored(*spans[:2])) is None:
            return None
        if spans.per_row is not None:
            stored = stored._replace(
                spans=np.arange(len(indices)).repeat(spans.per_row)[stored.spans]
            )
        if self.is_plain:
            return stored, None
        shape = Shape.of(self.store, self.rows, spans, self.rows.isolates)
        padding = np.full(self.layout.width, self.layout.pad).astype(stored.dtype)
        if len(short := np.flatnonzero(shape.fills < len(padding))):
            if padding[0] != self.layout.pad:  # token files may be too narrow for it
                return None
            maps = np.fromiter(repeat(padding.data), object, len(short))
            rest = maps, shape.fills[short], np.full_like(short, len(padding)), short
            stored = Stored.joined([stored, Stored(*rest, stored.dtype, None)])
        return stored, shape

    def prefetch(self, indices: Ints) -> None:
        # The kernel's own reading ahead does better for a small one.
        if self.store.is_large:
            self.store.expect(*self.spans(indices)[:2])

    def lengths(self, indices: Ints) -> Ints:
        """The tokens in each row, padding aside."""
        return Shape.of(self.store, self.rows, self.spans(indices), by_document=False).fills

    def rewrite(self, rows: list[Ints], indices: Ints, firsts: Ints, lengths: Ints) -> None:
        """In place. Each of `rows` has so many tokens of the row at its index, from that place."""
        shape = Shape.of(self.store, self.rows, self.spans(indices), self.store.has_documents)
        runs, pieces = Runs(shape, width := self.layout.width), []
        for number, at, size in (
            np.array([runs.rows, runs.starts % width, runs.lengths]).T[runs.is_real].tolist()
        ):
            first = int(firsts[number])
            start = max(at, first, self.rows.first_token is not None) - first
            if start < (stop := min(at + size - first, lengths[number])):
                key = (
                    f"{self.layout.seed}/{self.store.fingerprint}/{indices[number]}/{first + start}"
                )
                pieces.append(Piece(rows[number][start:stop], key))
        for rewrite in self.rewrites:
            rewrite(pieces)

    def document_starts(self, index: Ints) -> list[int]:
        """Where each document, or piece of one, starts in the row with this one index."""
        starts: list[int] = []
        for start, length in np.column_stack(self.spans(index)[:2]).tolist():
            lengths = (
                self.store.split_at_documents(start, length) if self.store.has_documents else [0]
            )
            starts += accumulate(lengths[:-1], initial=start)
        return starts

    def identity(self) -> dict[str, Any]:
        """Plain values that differ whenever the rows do, the seed aside."""
        return {
            "tokens": self.store.fingerprint,
            "seq_len": self.layout.seq_len,
            "batch_format": self.batch_format,
            "chunking": str(self.chunking),
            **({"drop_targetless_rows": True} if len(self._gaps) else {}),
            **({"rewriting": ", ".join(map(str, self.rewrites))} if self.rewrites else {}),
            **({"edition": 1} if self.layout.edition == 1 else {}),
        }

    def summary(self) -> str:
        store, rows = self.store, self.rows
        noun = "conversation" if self.is_chat else "document"
        counts = [] if store.documents is None else [counted(store.documents, noun)]
        counts += [counted(len(store), "token"), counted(len(self), "row")]
        padded = "padded as needed" if rows.padded is None else f"{rows.padded:,} padded"
        notes = [f"{counted(rows.dropped, 'token')} dropped, {padded}"]
        if self.is_chat and TRAINED in store.notes and len(store):
            notes.insert(0, f"{store.notes[TRAINED] / len(store):.1%} of the tokens trained")
        if dropped := drop_counts(store.notes):
            among = "" if TRAINED in store.notes else "of all that were read, "
            notes.append(among + ", ".join(dropped))
        if store.skipped:
            notes.append(f"{counted(store.skipped, 'empty row')} skipped")
        if store.filtered:
            notes.append(f"{counted(store.filtered, 'record')} dropped by transform")
        notes += self.filter_notes
        if len(self._gaps):
            notes.append(f"{counted(len(self._gaps), 'row')} with no target left out")
        if self._sample is not None:
            notes.append(f"a sample of the {self._kept:,} rows")
        return f"{', '.join(counts)} ({'; '.join(notes)})"

    def _find_targetless(self) -> Ints:
        """A mask may leave any row without a target. Reading it all takes long, so that is kept."""
        if not self.drops_targetless:
            return np.empty(0, np.int64)
        if not self.store.has_loss_mask or self._keeps_chats():
            return self._targetless_among(self.rows.maybe_targetless())
        scan = partial(self._targetless_among, range(self.rows.count), True)
        if not self.store.has_documents:
            return scan()
        seed = self.layout.seed if getattr(self.chunking, "random_offset", False) else None
        name = f"no target: {self.chunking}, {self.batch_format}, {seed}"
        place = self.layout.width, self.layout.cache
        return np.array(CachedArray.of(name, self.store, *place, scan).values)

    def _targetless_among(self, rows: Any, are_neighbours: bool = False) -> Ints:
        found = [np.empty(0, np.int64)]
        for start in range(0, len(rows), _CHECKED_AT_ONCE):
            some = np.asarray(rows[start : start + _CHECKED_AT_ONCE])
            found.append(some[~self._have_targets(some, are_neighbours)])
        return np.concatenate(found)

    def _keeps_chats(self) -> bool:
        """Whether every row is made of whole conversations."""
        if not (self.is_chat and type(self.chunking) in (PerDocument, BestFit)):
            return False
        ends = np.concatenate([[0], *self.store.document_ends()])
        return bool((np.diff(ends) <= self.layout.width).all())

    def _have_targets(self, indices: Ints, are_neighbours: bool = False) -> NDArray[np.bool_]:
        spans, rows = self.rows.spans(indices), self.rows
        if are_neighbours and not rows.isolates and spans.per_row is None:
            starts, lengths = np.array(spans.starts), np.array(spans.lengths)
            first, stop = int(starts.min()), int((starts + lengths).max())
            if stop - first < lengths.sum():  # they overlap, so read their mask just once
                before = np.append(0, self.store.gather_loss_mask([first], [stop - first]).cumsum())
                starts -= first
                return np.asarray(
                    before[starts + lengths] > before[starts + (rows.first_token is None)]
                )
        return read_rows(self.store, rows, self.layout, spans, is_blank=True).with_targets()
