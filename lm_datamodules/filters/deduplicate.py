"""Dropping documents that repeat an earlier one."""

from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real

import numpy as np

from ..errors import UserError
from ..evaluation.letters import Words
from ..hashing import key_of, scramble
from ..loading.filtering import Documents, Filter, Flags
from ..tokens.store import Ints
from .signatures import BINS, VERSION, Signatures, markers_of, run_length

# The chance that a pair just at the threshold shares a band, and so is compared.
_RECALL = 0.98
_AT_ONCE, _BANDS_AT_ONCE = 2**12, 6
# Among very many short documents, one or two equal bins happen by chance.
_FEWEST_BINS = 3
# A document is compared with its group's first, and with so many of the latest that were kept.
_MOST_COMPARED = 256


@dataclass(frozen=True)
class Deduplicate(Filter):
    """Keeps the first of documents that are equal or nearly so.

    Args:
        threshold: The Jaccard similarity from which a document is dropped, estimated by MinHash
            over runs of tokens about five words long. With 1, only equal documents are dropped.
    """

    threshold: float = 0.8

    def __post_init__(self) -> None:
        given: object = self.threshold
        if isinstance(given, bool) or not isinstance(given, Real) or not 0 < self.threshold <= 1:
            raise UserError(
                f"threshold={given!r} is not valid. Pass a similarity above 0 and up to 1, such "
                "as 0.8, or 1 for equal documents only."
            )
        object.__setattr__(self, "threshold", float(self.threshold))

    def key(self, documents: Documents) -> object:
        return [VERSION, self.threshold, markers_of(documents)]

    def drops(self, documents: Documents) -> tuple[Ints, Ints]:
        n = run_length(documents.stores.values())
        _, matches = find_duplicates(documents, n, self.threshold)
        numbers = np.flatnonzero(matches != np.arange(len(matches)))
        return numbers, matches[numbers]

    def explain(self, documents: Documents, matches: Ints) -> Iterator[str]:
        return map(documents.place, map(int, matches))


def find_duplicates(documents: Documents, n: int, threshold: float) -> tuple[Ints, Ints]:
    """For each document, the first that equals it, and the kept one that it is like.

    Either may be itself. Documents that are already dropped take no part.
    """
    signatures = Signatures(documents, n)
    are_left = [documents.kept(s) & (np.diff(documents.bounds(s)) > 0) for s in documents.stores]
    left = np.flatnonzero(np.concatenate(are_left))
    firsts = np.arange(sum(map(len, are_left)))
    later, leaders, _ = _repeats(signatures.hashes()[left])
    firsts[left[later]] = left[leaders]
    left = np.delete(left, later)
    del later, leaders, _
    if threshold == 1:
        return firsts, firsts
    return firsts, _NearDuplicates(signatures, left, len(firsts), threshold).matches()[firsts]


def _repeats(keys: Ints) -> tuple[Ints, Ints, Ints]:
    """The places of the keys that came before, and where each came first and last. 0 is no key."""
    order = keys.argsort()
    is_repeat = np.append(np.diff(keys[order], prepend=0) == 0, False)
    # Sorting only the repeated keys by their places is much faster than a stable sort of all.
    order = np.sort(order[is_repeat[:-1] | is_repeat[1:]])
    order = order[keys[order] != 0]
    order = order[keys[order].argsort(kind="stable")]
    is_first = np.diff(keys[order], prepend=0) != 0
    later = np.flatnonzero(~is_first)
    return order[later], order[is_first][is_first.cumsum()[later] - 1], order[later - 1]


class _NearDuplicates:
    """Links documents that are alike into groups, and then goes through each group in order.

    A link alone drops nothing, since the two ends of a chain may have nothing in common.
    """

    def __init__(self, signatures: Signatures, numbers: Ints, total: int, threshold: float) -> None:
        self._signatures, self._numbers, self._threshold = signatures, numbers, threshold
        # The first document of each one's group.
        self._groups = np.arange(total)

    def matches(self) -> Ints:
        for keys in self._bands():
            later, *candidates = _repeats(keys)
            for earlier in candidates:
                self._link(self._numbers[later], self._numbers[earlier])
        matches = self._groups
        rest = np.flatnonzero(matches != np.arange(len(matches)))
        rest = rest[~self._are_alike(rest, matches[rest])]
        rest = rest[matches[rest].argsort(kind="stable")]
        rows, numbers = np.empty((_MOST_COMPARED, BINS), np.uint32), np.empty(_MOST_COMPARED, int)
        group, kept = -1, 0
        for part in _chunks(rest):
            for number, row in zip(part.tolist(), self._signatures[part], strict=True):
                if matches[number] != group:
                    group, kept = matches[number], 0
                if len(found := numbers[:kept][self._alike(rows[:kept], row)]):
                    matches[number] = found.min()
                else:
                    matches[number] = numbers[kept % _MOST_COMPARED] = number
                    rows[kept % _MOST_COMPARED], kept = row, kept + 1
        return matches

    def _bands(self) -> Iterator[Ints]:
        """Each document's key in one band of bins after another: locality-sensitive hashing."""
        widths = range(1, BINS + 1)
        sure = [w for w in widths if (1 - self._threshold**w) ** (BINS // w) <= 1 - _RECALL]
        # A wider band would miss a short document in which a single run differs.
        width = min(max(sure, default=1), 16)
        factors = scramble(np.arange(width, dtype=np.uint64), key_of("bands")).view(np.int64) | 1
        bands = range(BINS // width)
        for some in (bands[at : at + _BANDS_AT_ONCE] for at in bands[::_BANDS_AT_ONCE]):
            keys = np.empty((len(some), len(self._numbers)), np.int64)
            for part, own in zip(_chunks(self._numbers), _chunks(keys.T), strict=True):
                bins = self._signatures[part][:, some.start * width : some.stop * width]
                own[:] = bins.reshape(len(part), -1, width) @ factors
            yield from map(np.copy, keys)
            del keys, own

    def _link(self, ones: Ints, others: Ints) -> None:
        """Join the groups of those pairs that are alike."""
        groups = self._groups
        joins = groups[ones] != groups[others]
        joins[joins] = self._are_alike(ones[joins], others[joins])
        while joins.any():
            ones, others = groups[ones[joins]], groups[others[joins]]
            np.minimum.at(groups, np.maximum(ones, others), np.minimum(ones, others))
            while not np.array_equal(above := groups[groups], groups):
                groups[:] = above
            joins = groups[ones] != groups[others]

    def _are_alike(self, ones: Ints, others: Ints) -> Flags:
        rows = (map(self._signatures.__getitem__, _chunks(numbers)) for numbers in (ones, others))
        return np.concatenate([np.empty(0, bool), *map(self._alike, *rows)])

    def _alike(self, ones: Words, others: Words) -> Flags:
        """The similarity is the share of equal bins, among those that either document fills."""
        filled = np.count_nonzero(ones | others, axis=1)
        equal = filled - np.count_nonzero(ones != others, axis=1)
        return np.asarray(equal >= np.maximum(_FEWEST_BINS, self._threshold * filled - 1e-9))


def _chunks(array: Ints) -> Iterator[Ints]:
    return (array[at : at + _AT_ONCE] for at in range(0, len(array), _AT_ONCE))
