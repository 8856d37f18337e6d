"""Scanning stored tokens for n-grams, for passages or for a text."""

import copy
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
from .letters import Alphabet, Spelled
from .letters import Words as Words
from .windows import Ints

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
    """The distinct runs of letters among these. `numbers` says which one each start has."""

    def __init__(self, alphabet: Alphabet, letters: Words, starts: Ints, lengths: Ints) -> None:
        self.alphabet, self._letters = alphabet, letters
        self.sizes = np.flatnonzero(np.bincount(lengths)).tolist()
        # Only every so many letters is looked up: a run holds a whole seed at one of those.
        self._stride = min(8, -(-self.sizes[0] // 4))
        self._seed = self.sizes[0] - self._stride + 1
        seeds = hashes_of(letters, self._seed)
        hashes = self._keys(seeds, starts, lengths)
        pending = order = np.argsort(hashes, kind="stable")
        leaders = np.empty_like(order)
        # Each round settles one run of every hash, however often it is repeated.
        while len(pending):
            is_head = np.append(True, np.diff(hashes[pending]) != 0)
            heads = pending[is_head][is_head.cumsum() - 1]
            same, ours, theirs = is_head.copy(), heads[~is_head], pending[~is_head]
            same[~is_head] = (lengths[ours] == lengths[theirs]) & self._equal(
                letters, starts[theirs], starts[ours], lengths[ours]
            )
            leaders[pending[same]] = heads[same]
            pending = pending[~same]
        distinct = order[leaders[order] == order]
        numbers = np.empty_like(order)
        numbers[distinct] = np.arange(len(distinct))
        self.numbers, self._hashes = numbers[leaders], hashes[distinct]
        self.starts, self.lengths = starts[distinct], lengths[distinct]
        bits = min(30, max(16, (8 * len(distinct)).bit_length()))
        self._shift = np.uint32(32 - bits)
        self._sieves = np.zeros((3, 2**bits), bool)
        seeds = seeds[np.convolve(np.bincount(starts), np.ones(self._stride, int)).nonzero()]
        for sieve, values in enumerate([seeds, seeds * _MIX, self._hashes]):
            self._sieves[sieve, values >> self._shift] = True

    def __len__(self) -> int:
        return len(self._hashes)

    def hits(self, block: Words, stop: int) -> tuple[Ints, Ints]:
        """Places in `block` before `stop`, and the run at each, compared letter by letter."""
        found = [np.empty((2, 0), np.int64)]
        seeds = hashes_of(block, self._seed) if len(block) >= self._seed else block[:0]
        step = self._stride
        likely = np.flatnonzero(self._sieves[0].take(seeds[::step] >> self._shift)) * step
        likely = likely[self._sieves[1].take(seeds[likely] * _MIX >> self._shift)]
        likely = (likely[:, None] + np.arange(1 - step, 1)).ravel()
        likely = likely[(likely >= 0) & (likely < stop)]
        for size in self.sizes:
            places = likely[: likely.searchsorted(len(block) - size, "right")]
            keys = self._keys(seeds, places, size)
            order = np.flatnonzero(self._sieves[2].take(keys >> self._shift))
            # Searching in order is kinder to the cache.
            order = order[np.argsort(keys[order])]
            places, keys = places[order], keys[order]
            numbers = self._hashes.searchsorted(keys)
            while len(places):
                alike = (numbers < len(self)) & (self._hashes.take(numbers, mode="clip") == keys)
                places, keys, numbers = places[alike], keys[alike], numbers[alike]
                lengths = self.lengths[numbers]
                same = (lengths == size) & self._equal(block, places, self.starts[numbers], lengths)
                found.append(np.stack([places[same], numbers[same]]))
                places, keys, numbers = places[~same], keys[~same], numbers[~same] + 1
        places, numbers = np.concatenate(found, axis=1)
        return places, numbers

    def _keys(self, seeds: Words, starts: Ints, lengths: Ints | int) -> Words:
        """A run goes by the hashes of its two ends, so that one pass serves every length."""
        return seeds[starts] * np.uint32(_BASE + 1) + seeds[starts + lengths - self._seed]

    def _equal(self, other: Words, theirs: Ints, ours: Ints, lengths: Ints) -> NDArray[np.bool_]:
        same = np.ones(len(ours), bool)
        for at in range(lengths.max(initial=0)):
            left = other.take(theirs + at, mode="clip")
            same &= (left == self._letters.take(ours + at, mode="clip")) | (lengths <= at)
            if not same.any():
                break
        return same


def find_grams(grams: Grams, store: TokenStore, executor: Executor | None) -> tuple[Ints, Ints]:
    """The first and the last position of each run, or `NOWHERE` and -1."""
    first, last = np.full(len(grams), NOWHERE), np.full(len(grams), -1)
    task = partial(_grams_in, grams, store)
    for numbers, firsts, lasts in in_tasks(task, range(len(store)), executor):
        first[numbers], last[numbers] = np.minimum(first[numbers], firsts), lasts
    return first, last


def find_passages(
    passages: Sequence[Words],
    alphabet: Alphabet,
    store: TokenStore,
    within: range,
    executor: Executor | None,
) -> list[list[range]]:
    """The tokens that spell each passage, up to `MOST_PLACES` times."""
    found: list[list[range]] = [[] for _ in passages]
    for more in in_tasks(partial(_passages_in, passages, alphabet, store), within, executor):
        found = [(old + new)[:MOST_PLACES] for old, new in zip(found, more, strict=True)]
    return found


def _grams_in(grams: Grams, store: TokenStore, span: range) -> tuple[Ints, Ints, Ints]:
    first, last = np.full(len(grams), NOWHERE), np.full(len(grams), -1)
    for start, block, stop in blocks(grams.alphabet, store, span, grams.sizes[-1]):
        places, numbers = grams.hits(block.letters, stop)
        np.minimum.at(first, numbers, positions := block.tokens_at(places) + start)
        np.maximum.at(last, numbers, positions)
    found = np.flatnonzero(last >= 0)
    return found, first[found], last[found]


def _passages_in(
    passages: Sequence[Words], alphabet: Alphabet, store: TokenStore, span: range
) -> list[list[range]]:
    found: list[list[range]] = [[] for _ in passages]
    for start, block, stop in blocks(alphabet, store, span, max(map(len, passages))):
        data, size = block.letters.tobytes(), block.letters.itemsize
        for passage, places in zip(passages, found, strict=True):
            at, needle = -1, passage.tobytes()
            while (
                len(places) < MOST_PLACES and 0 <= (at := data.find(needle, at + 1)) < size * stop
            ):
                if at % size == 0:
                    places.append(block.span(at // size, at // size + len(passage), start))
    return found


def read_letters(alphabet: Alphabet, store: TokenStore, start: int, stop: int) -> Spelled:
    ids = store.read(start, stop)
    lengths = store.split_at_documents(start, len(ids)) if store.has_documents else []
    return alphabet.spell(ids, np.cumsum(lengths[:-1], dtype=np.int64))


def blocks(
    alphabet: Alphabet, store: TokenStore, span: range, extra: int
) -> Iterator[tuple[int, Spelled, int]]:
    """Each one's position, its letters and how many are its own: `extra` more follow those."""
    size = max(_REQUEST if store.is_remote else _BLOCK, extra)

    def read(start: int) -> tuple[int, Spelled, int]:
        stop, more = min(start + size, span.stop), 4 * extra
        while True:
            block = read_letters(alphabet, store, start, stop + more)
            own = int(block.bounds[stop - start])
            if len(block.letters) >= own + extra or stop + more >= len(store):
                return start, block, own
            more *= 8

    starts = span[::size]
    yield from ReadAhead(read, starts, _REQUESTS_AT_ONCE) if store.is_remote else map(read, starts)


def in_tasks(task: Callable[[range], T], span: range, executor: Executor | None) -> Iterator[T]:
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
    whole, store = range(len(store)), copy.copy(store)
    store.has_documents = False  # the text may run across them
    places = find_passages(arrays, Alphabet(None), store, whole, None) if arrays else []
    spans = set()
    for needle, starts in zip(arrays, places, strict=True):
        margin = _EDGE + 2 if len(needle) < len(ids) else 0
        for start, *_ in starts:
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
