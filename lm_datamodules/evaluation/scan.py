"""Scanning stored tokens for n-grams, for passages or for a text."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..reporting import progress_bar
from ..storage import ReadAhead
from ..tokenization import Tokenizer
from ..tokens import TokenStore
from .windows import Ints

Words = NDArray[np.uint32]
T = TypeVar("T")

NOWHERE = 2**63 - 1
# The places that are kept of one passage.
MOST_PLACES = 1000
# A block's hashes stay in the processor's cache. A request is larger, to be worth its latency.
_BLOCK, _REQUEST, _REQUESTS_AT_ONCE = 2**16, 2**20, 8
_SMALLEST_TASK, _LARGEST_TASK, _TASKS_AT_ONCE = 2**24, 2**28, 256
_BASE, _MIX = 0x9E3779B1, np.uint32(0x85EBCA6B)


def hashes_of(tokens: Words, n: int) -> Words:
    """A polynomial hash of every run of `n` tokens, in about log n passes."""
    single = tokens * _MIX
    single ^= single >> np.uint32(15)
    hashes, length = single, 1
    for bit in f"{n:b}"[1:]:
        longer = hashes[:-length] * np.uint32(pow(_BASE, length, 2**32))
        longer += hashes[length:]
        hashes, length = longer, 2 * length
        if bit == "1":
            hashes = hashes[:-1] * np.uint32(_BASE)
            hashes += single[length:]
            length += 1
    return hashes


class Grams:
    """The distinct n-grams that begin at `starts`. `numbers` says which one each start has."""

    def __init__(self, tokens: Words, starts: Ints, n: int) -> None:
        self.n, self._tokens = n, tokens
        hashes = hashes_of(tokens, n)[starts]
        pending = order = np.argsort(hashes, kind="stable")
        leaders = np.empty_like(order)
        # Each round settles one n-gram of every hash, however often it is repeated.
        while len(pending):
            is_head = np.append(True, np.diff(hashes[pending]) != 0)
            heads = pending[is_head][is_head.cumsum() - 1]
            same = is_head.copy()
            same[~is_head] = self._equal(tokens, starts[pending[~is_head]], starts[heads[~is_head]])
            leaders[pending[same]] = heads[same]
            pending = pending[~same]
        distinct = order[leaders[order] == order]
        numbers = np.empty_like(order)
        numbers[distinct] = np.arange(len(distinct))
        self.numbers = numbers[leaders]
        self._hashes, self._starts = hashes[distinct], starts[distinct]
        bits = min(30, max(16, (8 * len(distinct)).bit_length()))
        self._shift = np.uint32(32 - bits)
        self._sieves = np.zeros((2, 2**bits), bool)
        self._sieves[0, self._hashes >> self._shift] = True
        self._sieves[1, self._hashes * _MIX >> self._shift] = True

    def __len__(self) -> int:
        return len(self._hashes)

    def hits(self, block: Words) -> Iterator[tuple[Ints, Ints]]:
        """Places in `block`, and the n-gram at each, compared token by token."""
        hashes = hashes_of(block, self.n)
        places = np.flatnonzero(self._sieves[0].take(hashes >> self._shift))
        places = places[self._sieves[1].take(hashes[places] * _MIX >> self._shift)]
        # Searching in order is kinder to the cache.
        places = places[np.argsort(hashes[places])]
        numbers = self._hashes.searchsorted(hashes[places])
        while len(places):
            alike = (numbers < len(self)) & (
                self._hashes.take(numbers, mode="clip") == hashes[places]
            )
            places, numbers = places[alike], numbers[alike]
            same = self._equal(block, places, self._starts[numbers])
            yield places[same], numbers[same]
            places, numbers = places[~same], numbers[~same] + 1

    def _equal(self, other: Words, theirs: Ints, ours: Ints) -> NDArray[np.bool_]:
        same = np.ones(len(ours), bool)
        for offset in range(self.n if len(ours) else 0):
            same &= other[offset:].take(theirs) == self._tokens[offset:].take(ours)
        return same


def find_grams(grams: Grams, store: TokenStore, executor: Executor | None) -> tuple[Ints, Ints]:
    """The first and the last position of each n-gram, or `NOWHERE` and -1."""
    first, last = np.full(len(grams), NOWHERE), np.full(len(grams), -1)
    task = partial(_grams_in, grams, store)
    for numbers, firsts, lasts in _in_tasks(task, range(len(store) if len(grams) else 0), executor):
        first[numbers], last[numbers] = np.minimum(first[numbers], firsts), lasts
    return first, last


def find_passages(
    passages: Sequence[Words], store: TokenStore, within: range, executor: Executor | None
) -> list[list[int]]:
    """Where each passage starts, up to `MOST_PLACES` times."""
    found: list[list[int]] = [[] for _ in passages]
    for more in _in_tasks(partial(_passages_in, passages, store), within, executor):
        found = [(old + new)[:MOST_PLACES] for old, new in zip(found, more, strict=True)]
    return found


def _grams_in(grams: Grams, store: TokenStore, span: range) -> tuple[Ints, Ints, Ints]:
    first, last = np.full(len(grams), NOWHERE), np.full(len(grams), -1)
    for start, block in _blocks(store, span, grams.n - 1):
        for places, numbers in grams.hits(block) if len(block) >= grams.n else ():
            np.minimum.at(first, numbers, places + start)
            np.maximum.at(last, numbers, places + start)
    found = np.flatnonzero(last >= 0)
    return found, first[found], last[found]


def _passages_in(passages: Sequence[Words], store: TokenStore, span: range) -> list[list[int]]:
    found: list[list[int]] = [[] for _ in passages]
    needles = [passage.tobytes() for passage in passages]
    extra = max(map(len, passages)) - 1
    size = _size_for(store, extra)
    for start, block in _blocks(store, span, extra):
        data, own = block.tobytes(), block.itemsize * min(size, span.stop - start)
        for needle, places in zip(needles, found, strict=True):
            at = -1
            while len(places) < MOST_PLACES and 0 <= (at := data.find(needle, at + 1)) < own:
                if at % block.itemsize == 0:
                    places.append(start + at // block.itemsize)
    return found


def _size_for(store: TokenStore, extra: int) -> int:
    return max(_REQUEST if store.is_remote else _BLOCK, extra)


def _blocks(store: TokenStore, span: range, extra: int) -> Iterator[tuple[int, Words]]:
    """Each runs `extra` tokens into the next, so that nothing is lost at a boundary."""
    size = _size_for(store, extra)

    def read(start: int) -> tuple[int, Words]:
        return start, store.read(start, min(start + size, span.stop) + extra).astype(np.uint32)

    starts = span[::size]
    yield from ReadAhead(read, starts, _REQUESTS_AT_ONCE) if store.is_remote else map(read, starts)


def _in_tasks(task: Callable[[range], T], span: range, executor: Executor | None) -> Iterator[T]:
    """The results for consecutive parts of `span`, in order."""
    size = min(_LARGEST_TASK, max(_SMALLEST_TASK, len(span) // _TASKS_AT_ONCE))
    running: deque[Future[Any]] = deque()
    with progress_bar("Scanning the training tokens", len(span), "tok") as bar:
        try:
            for at in range(0, len(span), size):
                part = span[at : at + size]
                if executor is None:
                    yield task(part)
                    bar.update(len(part))
                    continue
                running.append(executor.submit(task, part))
                while len(running) > (_TASKS_AT_ONCE if part.stop < span.stop else 0):
                    yield running.popleft().result()
                    bar.update(min(size, len(span) - bar.n))
        finally:
            for future in running:
                future.cancel()


# The most tokens at either end that are taken to depend on the context.
_EDGE = 6


def find_text(
    text: str, tokenizer: Tokenizer, store: TokenStore
) -> tuple[list[tuple[int, int]], bool]:
    """The spans of tokens that spell `text`, and whether the search ran to the end."""
    ids = tokenizer.encode(text)
    needles = [ids]
    if len(ids) < len(text.encode()):
        needles += [tokenizer.encode(f" {text}"), _core(ids, tokenizer)]
    arrays = [np.array(needle, np.uint32) for needle in needles if needle]
    places = find_passages(arrays, store, range(len(store)), None) if arrays else []
    spans = set()
    for needle, starts in zip(arrays, places, strict=True):
        margin = _EDGE + 2 if len(needle) < len(ids) else 0
        for start in starts:
            low = max(0, start - margin)
            around = store.read(low, start + len(needle) + margin).tolist()
            first, stop = 0, len(around)
            if text not in tokenizer.decode(around):
                continue
            while first <= start - low and text in tokenizer.decode(around[first + 1 :]):
                first += 1
            while text in tokenizer.decode(around[first : stop - 1]):
                stop -= 1
            spans.add((low + first, low + stop))
    return sorted(spans), all(len(starts) < MOST_PLACES for starts in places)


def _core(ids: list[int], tokenizer: Tokenizer) -> list[int]:
    """Without the first and the last word."""

    def splits_at(at: int) -> bool:
        return len(tokenizer.decode(ids[at - 1 : at + 1]).split()) > 1

    first = next(filter(splits_at, range(1, min(_EDGE, len(ids)))), _EDGE)
    stop = next(filter(splits_at, range(len(ids) - 1, 0, -1)[:_EDGE]), len(ids) - _EDGE)
    return ids[first:stop] if first < stop else ids[1:-1]
