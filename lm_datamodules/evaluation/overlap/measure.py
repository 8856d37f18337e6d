"""The overlap of some texts with the training sources, from one pass over those."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import UserError
from ...loading.lookup import Steps
from ...tokens import TokenStore
from .result import Match, OverlapResult
from .scan import NOWHERE, Grams, Ints, Words, find_grams, find_passages

# The texts are held in memory, at about 100 bytes a token.
_MOST_TOKENS = 50_000_000
# Alignments that are tried in one stretch of matching text.
_TRIES = 8


class Sought(NamedTuple):
    tokens: Words
    # Which of them count.
    scored: NDArray[np.bool_]


def check_size(name: str, tokens: int) -> None:
    if tokens > _MOST_TOKENS:
        raise UserError(
            f"{name} has {tokens:,} tokens, and at most {_MOST_TOKENS:,} can be sought at once. "
            "Pass a part of it, as a file."
        )


def measure(
    texts: Mapping[str, Sought],
    stores: Mapping[str, TokenStore],
    n: int,
    executor: Executor | None = None,
    worst: int = 0,
    steps: Steps | None = None,
    decode: Callable[[list[int]], str] = str,
) -> dict[str, OverlapResult]:
    starts, base = [], 0
    for name, text in texts.items():
        if len(text.tokens) < n or not text.scored.any():
            raise UserError(
                f'"{name}" has {len(text.tokens)} tokens, too few for a run of n={n}. Lower n.'
            )
        before = np.append(0, text.scored.cumsum())
        starts.append(base + np.flatnonzero(before[n:] > before[:-n]))
        base += len(text.tokens)
    check_size(" with ".join(texts), base)
    tokens, every = np.concatenate([t.tokens for t in texts.values()]), np.concatenate(starts)
    grams = Grams(tokens, every, n)
    found = {source: find_grams(grams, store, executor) for source, store in stores.items()}
    # The n-gram that starts at each token, if it is in training.
    number = np.full(base, -1)
    is_found = np.any([last >= 0 for _, last in found.values()], axis=0)
    number[every] = np.where(is_found[grams.numbers], grams.numbers, -1)
    results, base = {}, 0
    for name, text in texts.items():
        own, base = number[base : base + len(text.tokens)], base + len(text.tokens)
        begun = np.append(np.zeros(n, np.int64), (own >= 0).cumsum())
        matched = int((text.scored & (begun[n:] > begun[:-n])).sum())
        tracer = _Tracer(text.tokens, own, n, stores, found)
        matches = tracer.matches(tracer.longest(worst), steps, decode, executor)
        results[name] = OverlapResult(name, n, int(text.scored.sum()), matched, tuple(matches))
    return results


class _Tracer(NamedTuple):
    """From matching n-grams to whole passages, and to their places and steps."""

    tokens: Words
    number: Ints
    n: int
    stores: Mapping[str, TokenStore]
    found: Mapping[str, tuple[Ints, Ints]]

    def longest(self, count: int) -> list[slice]:
        """Passages that training has in one piece, from the longest stretches of hits."""
        edges = np.flatnonzero(np.diff(self.number >= 0, prepend=False, append=False))
        stretches = edges.reshape(-1, 2)
        widest = np.argsort(stretches[:, 0] - stretches[:, 1], kind="stable")[: 4 * count]
        spans = {span for a, b in stretches[widest].tolist() for span in self._aligned(a, b, count)}
        chosen: dict[bytes, slice] = {}
        for start, stop in sorted(spans, key=lambda span: (span[0] - span[1], span)):
            if all(start < one.start or stop > one.stop for one in chosen.values()):
                chosen.setdefault(self.tokens[start:stop].tobytes(), slice(start, stop))
        return list(chosen.values())[:count]

    def _aligned(self, start: int, stop: int, count: int) -> Iterator[tuple[int, int]]:
        """The alignments that most n-grams agree on, each extended by reading the tokens."""
        end = stop + self.n - 1
        for source, (first, last) in self.found.items():
            at = start + np.flatnonzero(last[self.number[start:stop]] >= 0)
            places = np.concatenate([first[self.number[at]], last[self.number[at]]])
            at = np.tile(at, 2)
            shifts, which, votes = np.unique(places - at, return_index=True, return_counts=True)
            for best in np.argsort(-votes, kind="stable")[: max(count, _TRIES)]:
                shift, anchor = int(shifts[best]), int(at[which[best]])
                reach = max(2**16, int(votes[best]) + self.n)
                low = max(start, -shift, anchor - reach)
                theirs = self.stores[source].read(low + shift, min(end, anchor + reach) + shift)
                high = low + len(theirs)
                breaks = np.r_[low - 1, low + np.flatnonzero(theirs != self.tokens[low:high]), high]
                after = breaks.searchsorted(anchor)
                yield int(breaks[after - 1]) + 1, int(breaks[after])

    def matches(
        self,
        spans: list[slice],
        steps: Steps | None,
        decode: Callable[[list[int]], str],
        executor: Executor | None,
    ) -> Iterator[Match]:
        places = {source: self._places(source, spans, executor) for source in self.stores}
        for at, span in enumerate(spans):
            length, options = span.stop - span.start, []
            for source, starts in ((s, each[at]) for s, each in places.items() if each[at]):
                seen = steps.sightings(source, starts, length, self.n, 1) if steps else []
                first = (seen[0].step, seen[0].position) if seen else (NOWHERE, starts[0])
                options.append((*first, source))
            step, position, source = min(options)
            store = self.stores[source]
            yield Match(
                text=decode(self.tokens[span].tolist()),
                tokens=length,
                start=span.start,
                source=source or store.label,
                # A passage may begin with the marker that ends the document before.
                document=store.documents_before(position + (length > 1))
                if store.has_documents
                else None,
                position=position,
                occurrences=sum(len(each[at]) for each in places.values()),
                step=None if step == NOWHERE else step,
            )

    def _places(
        self, source: str, spans: list[slice], executor: Executor | None
    ) -> list[list[int]]:
        """Only a passage whose every n-gram is repeated takes a second scan."""
        (first, last), store = self.found[source], self.stores[source]
        places: list[list[int]] = [[] for _ in spans]
        repeated = {}
        for at, span in enumerate(spans):
            numbers = self.number[span.start : span.stop - self.n + 1]
            if (last[numbers] >= 0).all():
                offsets = np.arange(len(numbers))
                low = max(0, int((first[numbers] - offsets).max()))
                high = int((last[numbers] - offsets).min())
                if low < high:
                    repeated[at] = low, high + 1
                elif np.array_equal(
                    store.read(low, low + span.stop - span.start), self.tokens[span]
                ):
                    places[at] = [low]
        if repeated:
            lows, highs = zip(*repeated.values(), strict=True)
            passages = [self.tokens[spans[at]] for at in repeated]
            again = find_passages(passages, store, range(min(lows), max(highs)), executor)
            for at, starts in zip(repeated, again, strict=True):
                places[at] = starts
        return places
