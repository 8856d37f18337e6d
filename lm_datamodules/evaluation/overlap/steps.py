"""From a span of a source's tokens to the steps whose batches hold it."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from ...loading.chunking import Packed, PerDocument, Sliding
from ...loading.dataset import ChunkedDataset
from ...loading.inverse import position_of, turns_of
from ...loading.run import BaseRun, Run
from ...loading.staged_run import StagedRun
from .scan import Ints

_FOR_EVER = 2**48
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
    """A planned run, read backwards. Nothing is known of the steps from `stop` on."""

    def __init__(self, run: BaseRun, stop: int | None = None) -> None:
        self._run, self._stop = run, _FOR_EVER if stop is None else stop
        self._row = run.course.dataset.layout.seq_len
        legs = run.legs if isinstance(run, StagedRun) else []
        stretches = run.timeline.stretches if isinstance(run, Run) else run.state().stretches
        end = legs[0].step if legs else _FOR_EVER if isinstance(run, Run) else run.step
        bounds = pairwise([*(stretch.start.step for stretch in stretches), end])
        self._stretches = [(one, range(*b)) for one, b in zip(stretches, bounds, strict=True)]
        self._legs = legs
        # Where the position falls back, other data took over.
        for number, leg in enumerate(legs):
            earlier = legs[number - 1].position_at(legs[number - 1].stop) if number else 1
            if leg.position < earlier:
                self._stretches, self._legs = [], legs[number:]

    def sightings(
        self, source: str, starts: list[int], length: int, n: int, most: int
    ) -> list[Sighting]:
        """The first `most` rows with `n` tokens of it or, if it is cut smaller, its most."""
        return list(islice(self._sightings(source, np.array(starts), length, n), most))

    def _sightings(self, source: str, starts: Ints, length: int, n: int) -> Iterator[Sighting]:
        order, dataset = self._run.order, self._run.course.dataset.by_source[source]
        origins = [one.start.position for one, _ in self._stretches]
        origins += [leg.position // self._row for leg in self._legs]
        if not (origins and len(dataset)):
            return
        first = order.taken(min(origins))[source][0] // len(dataset)
        is_fixed = not getattr(dataset.chunking, "random_offset", False)
        for pass_ in range(first, first + _MOST_PASSES):
            if pass_ == first or not is_fixed:
                rows, offsets, begins, sizes, places = _pieces(dataset, pass_, starts, length, n)
            turns = turns_of(order, source, pass_, rows)
            for at in np.lexsort((offsets, turns)).tolist():
                if (position := position_of(order, source, int(turns[at]))) is None:
                    continue
                parts = list(self._parts(position, int(offsets[at]), int(sizes[at])))
                enough = min(n, max((stop - start for _, start, stop in parts), default=0))
                for step, start, stop in parts:
                    if step >= self._stop:
                        return
                    if stop - start >= enough:
                        begin, place = int(begins[at]), int(starts[places[at]])
                        yield Sighting(step, begin + start, begin + stop, place)

    def _parts(self, position: int, offset: int, size: int) -> Iterator[tuple[int, int, int]]:
        """The step of each part of `size` tokens at `offset` of a row. A stage may cut rows."""
        for stretch, steps in self._stretches:
            at = bisect_right(steps, position, key=lambda s: stretch.locate(s)[0].position)
            batches = stretch.locate(steps[at - 1])[1][: stretch.pace.accumulation] if at else ()
            if any(
                0 <= position - stretch.position_of(b) < stretch.pace.global_batch for b in batches
            ):
                yield steps[at - 1], 0, size
        first = position * self._row + offset
        for leg in self._legs:
            start = max(first, leg.position)
            stop = min(first + size, (position + 1) * self._row, leg.position_at(leg.stop))
            while start < stop:
                until = min(stop, (start // leg.seq_len + 1) * leg.seq_len)
                done = bisect_right(range(leg.step, leg.stop), start, key=leg.position_at)
                yield leg.step + done - 1, start - first, until - first
                start = until


def _pieces(dataset: ChunkedDataset, pass_: int, starts: Ints, length: int, n: int) -> Ints:
    """Each piece's row, its offsets in that and in the passage, its size, and which of `starts`."""
    found = [np.empty((5, 0), np.int64)]
    for rows in _candidates(dataset, pass_, starts, length):
        spans = dataset.spans(pass_ * len(dataset) + rows)
        begins, sizes = np.array(spans.starts), np.array(spans.lengths)
        counts = np.array(spans.per_row or [1] * len(rows))
        before = sizes.cumsum() - sizes
        offsets = before - np.repeat(before[counts.cumsum() - counts], counts)
        offsets += dataset.rows.first_token is not None
        low = starts.searchsorted(begins - length, "right")
        span, place = _ranges(low, starts.searchsorted(begins + sizes))
        start = np.maximum(begins[span], starts[place])
        size = np.minimum((begins + sizes)[span], starts[place] + length) - start
        row, offset = np.repeat(rows, counts)[span], offsets[span] + start - begins[span]
        found.append(np.stack([row, offset, start - starts[place], size, place]))
    pieces = np.concatenate(found, axis=1)
    longest = np.zeros(len(starts), np.int64)
    np.maximum.at(longest, pieces[4], pieces[3])
    return pieces[:, pieces[3] >= np.minimum(n, longest)[pieces[4]]]


def _candidates(dataset: ChunkedDataset, pass_: int, starts: Ints, length: int) -> Iterator[Ints]:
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
    if len(rows := _ranges(firsts, stops)[1]):
        yield rows


def _ranges(firsts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """All the numbers in these ranges, after the index of the range that each is from."""
    counts = stops - firsts
    which = np.repeat(np.arange(len(counts)), counts)
    return which, np.arange(len(which)) + (stops - counts.cumsum())[which]
