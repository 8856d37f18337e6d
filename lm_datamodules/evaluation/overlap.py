"""Overlap: how much of a slice or a split is in a DataModule's training tokens."""

import hashlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..cache import cache_root, digest_of, make_cache_folder, read_json, write_json
from ..errors import UserError, whole_number
from ..loading.lookup import Steps
from ..loading.mixture import Mixture, mixture_of
from ..loading.plan import Plan
from ..reporting import counted, printable
from ..tokenization import Tokenizer
from ..tokens import TokenStore
from .protocols import Request
from .scan import NOWHERE, Grams, Words, find_grams, find_passages
from .slices import SLICES, Slice, as_slice
from .windows import Ints

_SHOWN = 200


@dataclass(frozen=True)
class Match:
    """A passage that is, token for token, in the training data.

    Attributes:
        text: The passage, or its ids if there is no tokenizer.
        tokens: Its length.
        start: Where it starts in the tokens that were sought.
        source: The mixture's source or, with one corpus, its label.
        document: The number of its document in that source's training split, if they are recorded.
        position: Where it starts in that source's training tokens.
        occurrences: How often it is in the training data. A source's first 1,000 are counted.
        step: The first step with a row that holds `n` tokens of one of those occurrences or, if no
            row holds that many, its largest piece. None if no step does.
    """

    text: str
    tokens: int
    start: int
    source: str
    document: int | None
    position: int
    occurrences: int
    step: int | None

    def __str__(self) -> str:
        document = "" if self.document is None else f", document {self.document:,}"
        step = "in no step" if self.step is None else f"first at step {self.step}"
        return printable(
            f"{counted(self.tokens, 'token')}, {counted(self.occurrences, 'time')}, {step} "
            f"({self.source}{document}, token {self.position:,}): "
            f"{self.text[:_SHOWN]!r}{'...' * (len(self.text) > _SHOWN)}"
        )


@dataclass(frozen=True)
class OverlapResult:
    """How much of a text is in the training data.

    Attributes:
        name: The text's name.
        n: The shortest run that counts.
        tokens: The tokens that were sought.
        matched: Those in a run of `n` tokens that also occurs in training.
        matches: The worst matches, longest first.
    """

    name: str
    n: int
    tokens: int
    matched: int
    matches: tuple[Match, ...] = ()

    @property
    def fraction(self) -> float:
        """`matched` as a share of `tokens`."""
        return self.matched / self.tokens

    def __str__(self) -> str:
        head = (
            f"{self.name}: {self.fraction:.2%} of its tokens ({self.matched:,} of {self.tokens:,}) "
            f"lie in a run of {self.n} that is also in the training data."
        )
        return "\n  ".join([printable(head), *map(str, self.matches)])


# The texts are held in memory, at about 100 bytes a token.
_MOST_TOKENS = 50_000_000
# Alignments that are tried in one run of matching text.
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
        """Passages that training has in one piece, from the longest runs of hits."""
        edges = np.flatnonzero(np.diff(self.number >= 0, prepend=False, append=False))
        runs = edges.reshape(-1, 2)
        widest = np.argsort(runs[:, 0] - runs[:, 1], kind="stable")[: 4 * count]
        spans = {span for a, b in runs[widest].tolist() for span in self._aligned(a, b, count)}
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


_N, _WORST = 13, 10


def overlap_of(
    data: Any, slices: Any, n: int, executor: Executor | None, plan: Plan | None
) -> dict[str, OverlapResult]:
    n = whole_number("n", n)
    texts = _texts(data, slices, cache_root(data.cache_dir))
    tokenizer = _mixture(data).known_tokenizer
    decode = str if tokenizer is None else tokenizer.decode
    return measure(
        texts, stores_of(data), n, executor, _WORST, Steps(plan) if plan else None, decode
    )


def _mixture(data: object) -> Mixture:
    if (mixture := mixture_of(data)) is None:
        raise UserError(
            "check_overlap=True needs the training tokens. Give the Trainer an LMDataModule as "
            "datamodule=, or leave check_overlap out."
        )
    return mixture


def stores_of(data: Any, split: str = "train") -> dict[str, TokenStore]:
    return {name: rows.store for name, rows in _mixture(data).dataset(split).by_source.items()}


def warn_of_overlap(
    datamodule: object,
    slices: Any,
    tokenizer: Tokenizer,
    cache: Path,
    seq_len: int | None,
    max_windows: int | None,
) -> None:
    """Warn of each slice that the training data overlaps. The figures are kept in `cache`."""
    stores = stores_of(datamodule)
    # The slices must be in the ids of the training data, whatever the model reads.
    texts = _texts(datamodule, slices, cache, tokenizer, seq_len, max_windows)
    sought = [
        hashlib.sha256(b"".join(map(np.ndarray.tobytes, t))).hexdigest() for t in texts.values()
    ]
    key = digest_of([_N, list(texts), sought, sorted(s.fingerprint for s in stores.values())])
    if (counts := read_json(path := cache / "overlap" / f"{key}.json")) is None:
        counts = {name: [r.tokens, r.matched] for name, r in measure(texts, stores, _N).items()}
        with suppress(OSError):  # a cache that is read-only
            make_cache_folder(path.parent)
            write_json(path, counts)
    for name, pair in counts.items():
        if (result := OverlapResult(name, _N, *pair)).matched:
            warnings.warn(
                f"Slice {result} Its perplexity may be too low. For the passages, call "
                "data.overlap() or run `lm-datamodules overlap`.",
                stacklevel=1,
            )


def _texts(
    data: Any,
    slices: Any,
    cache: Path,
    fallback: Tokenizer | None = None,
    seq_len: int | None = None,
    max_windows: int | None = None,
) -> dict[str, Sought]:
    is_one = isinstance(slices, str | Mapping) or not isinstance(slices, Iterable)
    texts: dict[str, Sought] = {}
    for one in map(_as_slice, [slices] if is_one else slices):
        for name, text in _read(data, one, cache, fallback, seq_len, max_windows):
            if texts.setdefault(name, text) is not text:
                raise UserError(f'Two slices are named "{name}". Give each its own name.')
    if not texts:
        raise UserError('There is nothing to seek. Pass a slice, "val", "test" or a file.')
    return texts


def _as_slice(given: Any) -> Slice:
    if given in ("val", "test"):
        return Slice(given, split=given)
    is_path = isinstance(given, str) and (os.path.exists(given) or set(given) & set("./*"))
    if isinstance(given, os.PathLike) or (is_path and given not in SLICES):
        return Slice(f"./{given}" if str(given) in SLICES else str(given), path=given)
    return as_slice(given)


def _read(
    data: Any,
    one: Slice,
    cache: Path,
    fallback: Tokenizer | None,
    seq_len: int | None,
    max_windows: int | None,
) -> Iterator[tuple[str, Sought]]:
    if one.split and one.data in (None, data):
        for source, store in stores_of(data, one.split).items():
            if len(store) or not source:
                name = f"{one.name}/{source}" if source else one.name
                yield name, _whole(name, store)
        return
    mixture, protocol = _mixture(data), one._protocol(data)
    tokenizer = mixture.known_tokenizer or fallback or mixture.tokenizer
    prepared = protocol.prepare(tokenizer, cache)
    if one.name not in SLICES:
        yield one.name, _whole(one.name, prepared.store)
        return
    request = Request(seq_len or protocol.default_seq_len(None), max_windows)
    windows = protocol.cut(prepared, tokenizer, request).windows
    scored = np.zeros(len(windows.tokens), bool)
    scored[windows.targets()[1]] = True
    yield one.name, Sought(windows.tokens.astype(np.uint32), scored)


def _whole(name: str, store: TokenStore) -> Sought:
    """Of conversations only the answers count, since a shared template is no leak."""
    check_size(name, count := len(store))
    is_masked = count and store.has_loss_mask
    scored = store.gather_loss_mask([0], [count]) if is_masked else np.ones(count, bool)
    return Sought(store.read(0, count).astype(np.uint32), scored)
