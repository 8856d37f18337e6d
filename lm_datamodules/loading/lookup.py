"""From a span of a source's tokens to the steps whose batches hold it."""

from collections.abc import Iterator
from functools import cache
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from ..tokens.filtered import FilteredStore
from ..tokens.store import ranges
from .batches import Ints
from .chunking import Packed, PerDocument, Sliding
from .plan import Plan
from .source_rows import SourceRows

# A row that is dropped or skipped in one pass is sought in the next, this many times.
_MOST_PASSES = 64
_ROWS_AT_ONCE = 2**16


class Sighting(NamedTuple):
    """One row of `step` holds tokens `start` to `stop` of the passage that is at `position`."""

    step: int
    start: int
    stop: int
    position: int


class Steps:
    """A plan, read backwards."""

    def __init__(self, plan: Plan) -> None:
        self._plan, known = plan, plan.known_steps()
        segments = [one for one in plan.segments if one.step in known]
        bounds = pairwise([*(one.step for one in segments), known.stop])
        self._segments = [(one, range(*b)) for one, b in zip(segments, bounds, strict=True)]

    def sightings(
        self, source: str, starts: list[int], length: int, n: int, most: int, is_whole: bool = False
    ) -> list[Sighting]:
        """The first `most` rows with `n` tokens of it or, if it is cut smaller, its most.

        With `is_whole`, `starts` are in the source's tokens before any filter.
        """
        kept = FilteredStore.of(self._plan.dataset.by_source[source].store)
        originals = np.array(starts) if is_whole else kept.original(starts)
        return list(islice(self._sightings(source, starts, originals, length, n), most))

    def _sightings(
        self, source: str, starts: list[int], originals: Ints, length: int, n: int
    ) -> Iterator[Sighting]:
        plan, own = self._plan, self._plan.order.sources[source]
        if not (self._segments and own.pass_rows):
            return
        origin = min(one.cursor(one.step).position for one, _ in self._segments)
        first = int(own.passes(plan.order.turns(max(0, origin - 1))[source]))
        current = plan.dataset.by_source[source]

        @cache
        def pieces(at: int, is_added: bool, pass_: int) -> Ints:
            part = plan.dataset.part(source, own.versions[at], own.versions[at], is_added)
            store = FilteredStore.of(part.store)
            there = store.kept_before(originals)
            held = np.flatnonzero((store.kept_in(originals, 1) > 0) & (there >= 0))
            found = _pieces(part, pass_, there[held], length, n)
            found[4] = held[found[4]]
            return found

        for pass_ in range(first, first + _MOST_PASSES):
            found = []
            for at, is_added in own.parts_of(pass_):
                rows, *rest = pieces(
                    at, is_added, pass_ * getattr(current.chunking, "random_offset", 0)
                )
                found.append([own.turns_of(pass_, rows, at, is_added), *rest])
            for turn, offset, begin, size, place in sorted(np.hstack(found).T.tolist()):
                if (position := plan.order.position_of(source, turn)) is None:
                    continue
                tokens = range(offset, offset + size)
                parts = [
                    p for s, steps in self._segments for p in s.steps_with(steps, position, tokens)
                ]
                enough = min(n, max((stop - start for _, start, stop in parts), default=0))
                for step, start, stop in parts:
                    if stop - start >= enough:
                        yield Sighting(step, begin + start, begin + stop, starts[place])


def _pieces(dataset: SourceRows, pass_: int, starts: Ints, length: int, n: int) -> Ints:
    """Each piece's row, its offsets in that and in the passage, its size, and which of `starts`."""
    found = [np.empty((5, 0), np.int64)]
    for rows in _candidates(dataset, pass_, starts, length):
        spans = dataset.spans(pass_ * len(dataset) + rows)
        begins, sizes = spans.starts, spans.lengths
        counts = np.ones_like(rows) if spans.per_row is None else spans.per_row
        before = sizes.cumsum() - sizes
        offsets = before - np.repeat(before[counts.cumsum() - counts], counts)
        offsets += dataset.rows.first_token is not None
        low = starts.searchsorted(begins - length, "right")
        span, place = ranges(low, starts.searchsorted(begins + sizes))
        start = np.maximum(begins[span], starts[place])
        size = np.minimum((begins + sizes)[span], starts[place] + length) - start
        row, offset = np.repeat(rows, counts)[span], offsets[span] + start - begins[span]
        found.append(np.stack([row, offset, start - starts[place], size, place]))
    pieces = np.concatenate(found, axis=1)
    longest = np.zeros(len(starts), np.int64)
    np.maximum.at(longest, pieces[4], pieces[3])
    return pieces[:, pieces[3] >= np.minimum(n, longest)[pieces[4]]]


def _candidates(dataset: SourceRows, pass_: int, starts: Ints, length: int) -> Iterator[Ints]:
    """Rows that may hold a piece: by bisection where rows follow the text, and else all."""
    count = len(dataset)
    if type(dataset.chunking) not in (Packed, Sliding, PerDocument):
        for first in range(0, count, _ROWS_AT_ONCE):
            yield np.arange(first, min(count, first + _ROWS_AT_ONCE))
        return
    wanted = np.concatenate([starts - dataset.layout.width + 1, starts + length])
    low, high = np.zeros_like(wanted), np.full_like(wanted, count)
    while (is_open := low < high).any():
        middle = (low + high) // 2
        is_before = dataset.spans(pass_ * count + np.minimum(middle, count - 1)).starts < wanted
        low = np.where(is_open & is_before, middle + 1, low)
        high = np.where(is_before, high, middle)
    firsts, stops = np.split(low, 2)
    firsts[1:] = np.maximum(firsts[1:], stops[:-1])
    if len(rows := ranges(firsts, stops)[1]):
        yield rows
