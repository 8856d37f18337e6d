"""A store with some of its documents left out. No token is copied."""

import copy
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from ..storage import RemoteArray
from .origins import Found
from .store import Ints, Numbers, Shard, Stored, TokenStore, divide


class Runs(Protocol):
    """Holds what `runs_of` gave, and can be sent to another process."""

    @property
    def values(self) -> Ints: ...


def runs_of(bounds: Ints, kept: NDArray[np.bool_]) -> Ints:
    """The number of documents kept, where each run of them starts, and the runs' new bounds."""
    is_text = np.diff(bounds) > 0
    edges = np.flatnonzero(np.diff(kept[is_text], prepend=False, append=False))
    starts, stops = np.append(bounds[:-1][is_text], bounds[-1])[edges].reshape(-1, 2).T
    return np.concatenate([[kept.sum()], starts, [0], (stops - starts).cumsum()])


class FilteredStore(TokenStore):
    """The kept documents of `whole`, end to end. They keep their numbers."""

    def __init__(self, whole: TokenStore, runs: Runs, checksum: str) -> None:
        vars(self).update(vars(whole), notes=whole._notes_of_a_part())
        self.whole, self._runs, self._checksum = whole, runs, checksum
        # A view starts part of the way in.
        self._offset, self._length = 0, int(runs.values[-1])
        self._later: FilteredStore | None = None

    @classmethod
    def of(cls, store: TokenStore) -> "FilteredStore":
        """Any store as one."""
        if isinstance(store, FilteredStore):
            return store
        return cls(
            store, SimpleNamespace(values=np.array([0, 0, 0, len(store)])), store.fingerprint
        )

    def masked(self, later: "FilteredStore") -> "FilteredStore | None":
        """With no target in the documents that `later` lacks. None if it lacks none of them."""
        _, starts, lengths = self._pieces([0], [len(self)])
        if not len(self) or later.kept_in(starts, lengths).sum() == len(self):
            return None
        masked = copy.copy(self)
        masked._later, masked.has_loss_mask = later, True
        return masked

    @property
    def fingerprint(self) -> str:
        return f"{self._checksum}:{self._offset}+{self._length}"

    @property
    def documents(self) -> int | None:
        return int(self._runs.values[0]) if self._length == self._runs.values[-1] else None

    def original(self, positions: Numbers) -> Ints:
        """Where these tokens are in `whole`."""
        (starts, bounds), at = self._arrays(), np.asarray(positions) + self._offset
        runs = bounds.searchsorted(at, "right").clip(1, len(starts)) - 1
        return np.asarray(starts[runs] + at - bounds[runs])

    def kept_in(self, originals: Ints, lengths: Ints | int) -> Ints:
        """How many tokens of each of these spans of `whole` are kept."""
        return self.kept_before(originals + lengths) - self.kept_before(originals)

    def kept_before(self, originals: Ints) -> Ints:
        """How many of the tokens before each of these positions of `whole` are kept."""
        starts, bounds = self._arrays()
        runs = starts.searchsorted(originals, "right").clip(1) - 1
        counts = (bounds[runs] + originals - starts[runs]).clip(bounds[runs], bounds[runs + 1])
        return np.asarray(counts - self._offset)

    def limit_ids(self, rows: int) -> None:
        self.whole.limit_ids(rows)

    def view(self, start: int, stop: int) -> Self:
        view = copy.copy(self)
        view._offset, view._length = self._offset + start, stop - start
        return view

    def gather(self, starts: list[int], lengths: list[int]) -> Ints:
        return self.whole.gather(*self._listed(starts, lengths))

    def gather_loss_mask(self, starts: list[int], lengths: list[int]) -> NDArray[np.bool_]:
        _, firsts, counts = self._pieces(starts, lengths)
        mask = self.whole.gather_loss_mask(firsts.tolist(), counts.tolist())
        if self._later is not None:
            places = counts.cumsum() - counts
            for at in np.flatnonzero(self._later.kept_in(firsts, counts) < counts):
                tokens = np.arange(counts[at])
                mask[places[at] + tokens] &= self._later.kept_in(firsts[at] + tokens, 1) > 0
        return mask

    def stored(self, starts: Numbers, lengths: Numbers) -> Stored | None:
        spans, *pieces = self._pieces(starts, lengths)
        stored = self.whole.stored(*pieces)
        return stored._replace(spans=spans[stored.spans]) if stored else None

    def remote_arrays(self) -> Iterator[RemoteArray]:
        first, last = self.original([0, len(self) - 1]).tolist()
        return self.whole.view(first, last + 1).remote_arrays()

    def expect(self, starts: Numbers, lengths: Numbers) -> None:
        self.whole.expect(*self._pieces(starts, lengths)[1:])

    def expect_documents_at(self, positions: Iterable[int]) -> None:
        if self.is_remote:
            self.whole.expect_documents_at(self.original([*positions]).tolist())

    def document_cuts(self, starts: Numbers, lengths: Numbers) -> Ints:
        return self.whole.document_cuts(*self._pieces(starts, lengths)[1:])

    def document_ends(self) -> Iterator[Ints]:
        last = 0
        for originals in self.whole.document_ends():
            ends = self.kept_before(originals).clip(0, self._length)
            yield ends[np.diff(ends, prepend=last) > 0]
            last = ends[-1] if len(ends) else last

    def document_at(self, position: int) -> tuple[int, int]:
        start, stop = self.whole.document_at(original := int(self.original([position])[0]))
        return position + start - original, position + stop - original

    def documents_before(self, position: int) -> int:
        return self.whole.documents_before(int(self.original([position])[0]))

    def origins_at(self, positions: Numbers, short: bool = False) -> Found:
        return self.whole.origins_at(self.original(positions), short)

    def shard_at(self, position: int) -> Shard:
        return self.whole.shard_at(int(self.original([position])[0]))

    def _arrays(self) -> tuple[Ints, Ints]:
        values = self._runs.values
        return values[1 : len(values) // 2], values[len(values) // 2 :]

    def _pieces(self, starts: Numbers, lengths: Numbers) -> tuple[Ints, Ints, Ints]:
        """These spans as pieces of `whole`: which span each is from, its start and its length."""
        firsts, bounds = self._arrays()
        spans, runs, within, counts = divide(np.add(starts, self._offset), lengths, bounds)
        return spans, firsts[runs] + within, counts

    def _listed(self, starts: list[int], lengths: list[int]) -> list[list[int]]:
        return [array.tolist() for array in self._pieces(starts, lengths)[1:]]
