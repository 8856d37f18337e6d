"""A hash and a MinHash signature of each document, kept in the cache's `signatures` folder.

A signature is by one-permutation hashing (Li, Owen and Zhang, 2012): a run's hash picks one of
`BINS` bins, and each bin keeps its extreme. That takes one pass, however many bins there are.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from ..evaluation.letters import Words
from ..evaluation.scan import hashes_of, in_tasks
from ..loading.cached_array import CachedArray
from ..loading.filtering import Documents, Flags
from ..storage import ReadAhead
from ..tokens.store import Ints, TokenStore, divide

# Part of the keys. It changes with anything that could change which documents are kept.
VERSION = 1
BINS = 128
# A row is the document's hash, then two bins to each 64 bits. An empty bin holds 0.
_WIDTH = 1 + BINS // 2
_RUN_LENGTHS = np.array([6, 9, 13, 19, 27])
_SAMPLES, _SAMPLE = 16, 2**12
# A block's hashes stay in the processor's cache. A request is larger, to be worth its latency.
_BLOCK, _REQUEST, _REQUESTS_AT_ONCE = 2**16, 2**20, 8
_FEWEST_IN_A_FILE, _FILES = 2**15, 2**12


def run_length(stores: Iterable[TokenStore]) -> int:
    """The tokens in about five words, judged by a sample's entropy, which needs no tokenizer.

    In English, a byte has 4.5 bits and a subword 10. A Chinese character has 9.
    """
    samples = [
        store.read(start, start + _SAMPLE)
        for store in stores
        for start in range(0, len(store), max(_SAMPLE, len(store) // _SAMPLES))
    ]
    counts = np.unique(np.concatenate(samples or [np.zeros(1, int)]), return_counts=True)[1]
    bits = max(1.0, np.average(np.log2(counts.sum() / counts), weights=counts))
    return int(_RUN_LENGTHS[np.abs(_RUN_LENGTHS - 600 / bits**2).argmin()])


def markers_of(documents: Documents) -> list[int]:
    ids = (documents.tokenizer.bos_id, documents.tokenizer.eos_id) if documents.tokenizer else ()
    return [id_ for id_ in ids if id_ is not None]


class Signatures:
    """Those of all the documents, over runs of `n` tokens. They are mapped, and not in memory."""

    def __init__(self, documents: Documents, n: int) -> None:
        self._parts: list[Ints] = []
        for source, store in documents.stores.items():
            each = max(_FEWEST_IN_A_FILE, len(documents.numbers[source]) // _FILES)
            task = partial(_files_of, store, n, markers_of(documents), documents.cache, each)
            for files in in_tasks(task, range(len(store)), documents.executor):
                self._parts += [file.values.reshape(-1, _WIDTH) for file in files]
        self._bounds = np.cumsum([0, *map(len, self._parts)])

    def hashes(self) -> Ints:
        """Equal for equal documents, whatever marks their ends."""
        return np.concatenate([np.empty(0, np.int64), *(part[:, 0] for part in self._parts)])

    def __getitem__(self, numbers: Ints) -> Words:
        """A row of bins for each of these documents."""
        rows, order = np.empty((len(numbers), _WIDTH), np.int64), numbers.argsort(kind="stable")
        cuts = numbers[order].searchsorted(self._bounds)
        for index in np.flatnonzero(np.diff(cuts)):
            own = order[cuts[index] : cuts[index + 1]]
            rows[own] = self._parts[index][numbers[own] - self._bounds[index]]
        return rows[:, 1:].view(np.uint32)


def _files_of(
    store: TokenStore, n: int, markers: list[int], cache: Path, each: int, span: range
) -> list[CachedArray]:
    """The rows of the documents that end in `span`, so many to a file."""
    first = store.document_at(span.start)[0]
    bounds = np.concatenate([[0], *store.view(first, span.stop).document_ends()]) + first
    if store.document_at(span.stop - 1)[1] > span.stop:
        bounds = bounds[:-1]
    key = [VERSION, store.fingerprint, [file.identity() for file in store.index_files], n, markers]
    return [
        CachedArray(
            [key, span.start, span.stop, at, each],
            cache,
            partial(_rows_of, store, n, markers, bounds[at : at + each + 1]),
            "signatures",
        )
        for at in range(0, len(bounds) - 1, each)
    ]


def _rows_of(store: TokenStore, n: int, markers: list[int], bounds: Ints) -> Ints:
    lengths = np.diff(bounds)
    texts = np.flatnonzero(lengths)
    # A long document is read in pieces, and no block has two of them.
    grid = np.arange(0, lengths.max() + _REQUEST, _REQUEST)
    owners, _, _, sizes = divide(np.zeros_like(texts), lengths[texts], grid)
    rows = np.zeros((len(lengths), _WIDTH), np.int64)
    hashes, bins = rows[:, 0], rows[:, 1:].view(np.uint32)
    for pieces, tokens, mask in _blocks(store, np.append(0, sizes.cumsum()) + bounds[0]):
        own, (hashed, binned) = (
            texts[owners[pieces]],
            _sign(tokens, mask, sizes[pieces], n, markers),
        )
        hashes[own], bins[own] = hashes[own] * 31 + hashed, np.maximum(bins[own], binned)
    return rows.ravel()


def _blocks(store: TokenStore, bounds: Ints) -> Iterator[tuple[slice, Words, Flags | None]]:
    """Some whole pieces at a time, with their tokens and their loss mask."""

    def read(own: slice) -> tuple[slice, Words, Flags | None]:
        span = [int(bounds[own.start])], [int(bounds[own.stop] - bounds[own.start])]
        if store.is_large and not store.is_remote:
            store.expect(*span)
        mask = store.gather_loss_mask(*span) if store.has_loss_mask else None
        return own, store.gather(*span).astype(np.uint32), mask

    blocks = bounds[:-1] // (_REQUEST if store.is_remote else _BLOCK)
    cuts = np.flatnonzero(np.diff(blocks, prepend=-1, append=-2)).tolist()
    parts = [slice(*pair) for pair in pairwise(cuts)]
    yield from ReadAhead(read, parts, _REQUESTS_AT_ONCE) if store.is_remote else map(read, parts)


def _sign(
    tokens: Words, mask: Flags | None, lengths: Ints, n: int, markers: list[int]
) -> tuple[Ints, Words]:
    """The hash and the bins of each of some documents that lie end to end."""
    ends = lengths.cumsum()
    begins = ends - lengths
    starts = begins + np.isin(tokens[begins], markers)
    stops = np.maximum(starts, ends - np.isin(tokens[ends - 1], markers))
    runs = hashes_of(np.append(tokens, np.zeros(n, np.uint32)), n)[:-1]
    # No run holds a marker, or reaches into the next document.
    runs[begins[starts > begins]] = 0
    tails = stops[:, None] + np.arange(1 - n, 1)
    runs[tails.clip(begins[:, None], ends[:, None] - 1)] = 0
    if mask is not None:
        runs = _without_templates(runs, tokens, mask, lengths)
    bins = np.zeros(len(lengths) * BINS, np.uint32)
    places = np.arange(0, len(bins), BINS).repeat(lengths)
    places += runs // np.uint32(2**32 // BINS)
    np.maximum.at(bins, places, runs)
    return _hashes(tokens, starts, stops), bins.reshape(-1, BINS)


def _without_templates(runs: Words, tokens: Words, mask: Flags, lengths: Ints) -> Words:
    """A chat that is mostly prompt may be mostly template, so only an equal prompt is like it.

    Its runs are then those of its answers, salted with its prompts. If all of a chat is trained
    on, nothing tells its template apart, and it has no runs.
    """
    prompts = lengths - np.add.reduceat(mask, lengths.cumsum() - lengths, dtype=np.int64)
    salts = _hashes(tokens[~mask], prompts.cumsum() - prompts, prompts.cumsum()).astype(np.uint32)
    salted = np.where(mask & (runs > 0), runs ^ salts.repeat(lengths), 0)
    runs = np.where((2 * prompts > lengths).repeat(lengths), salted, runs)
    return np.where((prompts > 1).repeat(lengths), runs, 0)


def _hashes(tokens: Words, starts: Ints, stops: Ints) -> Ints:
    texts = map(tokens.data.__getitem__, map(slice, starts.tolist(), stops.tolist()))
    return np.fromiter(map(xxh3_64_intdigest, texts), np.uint64, len(starts)).view(np.int64)
