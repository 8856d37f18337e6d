"""Overlap: how much of a slice or a split is in a DataModule's training tokens."""

import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..cache import cache_root, digest_of, make_cache_folder, read_json, write_json
from ..errors import UserError, whole_number
from ..loading.lookup import Steps
from ..loading.mixture import Mixture, mixture_of
from ..loading.plan import Plan
from ..reporting import counted, printable
from ..tokenization import Tokenizer
from ..tokens import TokenStore
from .letters import END
from .scan import NOWHERE, find_grams, find_passages, read_letters
from .sought import WORDS, Passages, texts_of
from .windows import Ints

_SHOWN = 200


@dataclass(frozen=True)
class Match:
    """A passage that is in the training data, but for case, spacing and punctuation.

    Attributes:
        text: The passage, or its ids if there is no tokenizer.
        tokens: Its length in the tokens that were sought.
        start: Where it starts in those.
        source: The mixture's source or, with one corpus, its label.
        document: The number of its document in that source's training split, if they are recorded.
        position: Where it starts in that source's training tokens.
        occurrences: How often it is in the training data. A source's first 1,000 are counted.
        step: The first step with a row that holds `n` tokens of one of those occurrences or, if no
            row holds that many, its largest piece. None if no step does.
        place: Where its training document came from, such as "spk/b.jsonl:38".
    """

    text: str
    tokens: int
    start: int
    source: str
    document: int | None
    position: int
    occurrences: int
    step: int | None
    place: str

    def __str__(self) -> str:
        step = "in no step" if self.step is None else f"first at step {self.step}"
        return printable(
            f"{counted(self.tokens, 'token')}, {counted(self.occurrences, 'time')}, {step} "
            f"({self.source}, {self.place}): "
            f"{self.text[:_SHOWN]!r}{'...' * (len(self.text) > _SHOWN)}"
        )


@dataclass(frozen=True)
class OverlapResult:
    """How much of a text is in the training data.

    Attributes:
        name: The text's name.
        n: The shortest run of words that counts.
        tokens: The tokens that were sought.
        matched: Those in a run of `n` words that also occurs in training.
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
            f"lie in a run of {self.n} words that is also in the training data."
        )
        return "\n  ".join([printable(head), *map(str, self.matches)])


# Alignments that are tried in one run of matching text, and the most letters read to each side.
_TRIES, _REACH = 8, 2**18
_WORST = 10


def measure(
    sought: Passages,
    stores: Mapping[str, TokenStore],
    executor: Executor | None = None,
    worst: int = 0,
    steps: Steps | None = None,
) -> dict[str, OverlapResult]:
    (letters, bounds), n = sought.spelled, sought.n
    edges = sought.starts.searchsorted(bounds[sought.bases])
    for name in np.array([*sought.texts])[np.diff(edges) == 0]:
        raise UserError(f'"{name}" is too short for a run of n={n} words, or half of one. Lower n.')
    grams = sought.grams()
    found = {source: find_grams(grams, store, executor) for source, store in stores.items()}
    is_found = np.any([last >= 0 for _, last in found.values()], axis=0)[grams.numbers]
    covered = sought.covered(is_found)
    covered[1:] |= covered[:-1] & (letters[1:] == END)
    # A token with no letters goes with those on either side of it.
    is_matched = sought.scored & (covered[bounds[:-1]] | covered[bounds[1:] - 1])
    tracer, results = _Tracer(sought, grams.numbers, stores, found), {}
    for at, name in enumerate(sought.texts):
        own = slice(*sought.bases[at : at + 2].tolist())
        hits = edges[at] + np.flatnonzero(is_found[edges[at] : edges[at + 1]])
        matches = tracer.matches(tracer.longest(hits, worst), own.start, steps, executor)
        counts = int(sought.scored[own].sum()), int(is_matched[own].sum())
        results[name] = OverlapResult(name, n, *counts, tuple(matches))
    return results


class _Copy(NamedTuple):
    """Letters `start` to `stop` of the texts are spelled by these `tokens` of a source."""

    start: int
    stop: int
    source: str
    tokens: range


class _Tracer(NamedTuple):
    """From matching n-grams to whole passages, and to their places and steps."""

    sought: Passages
    numbers: Ints
    stores: Mapping[str, TokenStore]
    found: Mapping[str, tuple[Ints, Ints]]

    def longest(self, hits: Ints, count: int) -> list[_Copy]:
        """Passages that training has in one piece, from the longest runs of hits."""
        runs = np.split(hits, np.flatnonzero(np.diff(self.sought.starts[hits]) > 1) + 1)
        widest = sorted(filter(len, runs), key=len, reverse=True)[: 4 * count]
        copies = [copy for run in widest for copy in self._aligned(run, max(count, _TRIES))]
        chosen: dict[bytes, _Copy] = {}
        for copy in sorted(copies, key=lambda copy: (copy.start - copy.stop, copy.start)):
            if all(copy.start < one.start or copy.stop > one.stop for one in chosen.values()):
                chosen.setdefault(
                    self.sought.spelled.letters[copy.start : copy.stop].tobytes(), copy
                )
        return list(chosen.values())[:count]

    def _aligned(self, run: Ints, tries: int) -> Iterator[_Copy]:
        """The copies of the run's first n-gram, extended, then of the first that they leave out."""
        starts, size = self.sought.starts[run], int(self.sought.lengths[run[0]])
        at, within = 0, range(starts[0], starts[-1] + size)
        while at < len(run) and (tries := tries - 1) >= 0:
            copies = [
                self._extended(source, position, int(starts[at]), size, within)
                for source, ends in self.found.items()
                for position in sorted({int(end[self.numbers[run[at]]]) for end in ends})
                if 0 <= position < NOWHERE
            ]
            yield from copies
            at = max(copy.stop for copy in copies) - size + 1 - within.start

    def _extended(self, source: str, position: int, start: int, size: int, within: range) -> _Copy:
        """All of `within` that goes on matching around the n-gram at `start` and `position`."""
        store, letters = self.stores[source], self.sought.spelled.letters
        ours, reach = letters[start : start + size].tobytes(), 4 * min(len(within), _REACH)
        while True:  # any amount of punctuation may lie between its letters
            base = max(0, position - reach)
            theirs = read_letters(self.sought.alphabet, store, base, position + reach)
            after = int(theirs.bounds[position - base]) * END.itemsize
            if (at := theirs.letters.tobytes().find(ours, after)) >= 0 or reach > len(store):
                break
            reach *= 8
        shift = at // END.itemsize - start
        low, high = max(within.start, -shift), min(within.stop, len(theirs.letters) - shift)
        differs = theirs.letters[low + shift : high + shift] != letters[low:high]
        breaks = np.r_[low - 1, low + np.flatnonzero(differs), high]
        before, stop = breaks[breaks.searchsorted(start) - 1 :][:2].tolist()
        return _Copy(before + 1, stop, source, theirs.span(before + 1 + shift, stop + shift, base))

    def matches(
        self, copies: list[_Copy], base: int, steps: Steps | None, executor: Executor | None
    ) -> Iterator[Match]:
        places = {source: self._places(source, copies, executor) for source in self.stores}
        for at, copy in enumerate(copies):
            options = []
            for source, each in places.items():
                for length in set(map(len, each[at])):
                    starts = [span.start for span in each[at] if len(span) == length]
                    seen = (
                        steps.sightings(source, starts, length, self.sought.n, 1) if steps else []
                    )
                    first = (seen[0].step, seen[0].position) if seen else (NOWHERE, starts[0])
                    options.append((*first, source))
            step, position, source = min(options)
            store, span = self.stores[source], self.sought.spelled.span(copy.start, copy.stop)
            yield Match(
                text=self.sought.quote(span),
                tokens=len(span),
                start=span.start - base,
                source=source or store.label,
                document=store.documents_before(position) if store.has_documents else None,
                position=position,
                occurrences=sum(len(each[at]) for each in places.values()),
                step=None if step == NOWHERE else step,
                place=store.place_at(position),
            )

    def _places(
        self, source: str, copies: list[_Copy], executor: Executor | None
    ) -> list[list[range]]:
        """Only a passage whose every n-gram is repeated takes a second scan."""
        (first, last), sought = self.found[source], self.sought
        places: list[list[range]] = [[] for _ in copies]
        repeated = {}
        for at, copy in enumerate(copies):
            gram = int(sought.starts.searchsorted(copy.start))
            numbers = self.numbers[gram:][: copy.stop - copy.start - sought.lengths[gram] + 1]
            if source == copy.source and (first[numbers] == last[numbers]).any():
                places[at] = [copy.tokens]
            elif (last[numbers] >= 0).all():
                repeated[at] = int(first[numbers[0]]), int(last[numbers[0]]) + 1
        if repeated:
            lows, highs = zip(*repeated.values(), strict=True)
            passages = [
                sought.spelled.letters[copies[at].start : copies[at].stop] for at in repeated
            ]
            within = range(min(lows), max(highs))
            again = find_passages(passages, sought.alphabet, self.stores[source], within, executor)
            for at, spans in zip(repeated, again, strict=True):
                places[at] = spans
        return places


def overlap_of(
    data: Any, slices: Any, n: int, executor: Executor | None, plan: Plan | None
) -> dict[str, OverlapResult]:
    n, tokenizer = whole_number("n", n), _mixture(data).known_tokenizer
    texts = texts_of(slices, partial(stores_of, data), tokenizer, cache_root(data.cache_dir), data)
    sought = Passages(texts, tokenizer, n)
    return measure(sought, stores_of(data), executor, _WORST, Steps(plan) if plan else None)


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
    stores, own = stores_of(datamodule), _mixture(datamodule).known_tokenizer
    # The slices must be in the ids of the training data, whatever the model reads.
    held_out = partial(stores_of, datamodule)
    texts = texts_of(slices, held_out, own or tokenizer, cache, datamodule, seq_len, max_windows)
    sought = {name: text.store.fingerprint for name, text in texts.items()}
    trained = sorted(store.fingerprint for store in stores.values())
    key = digest_of(["words", WORDS, own and own.digest, sought, trained])
    if (counts := read_json(path := cache / "overlap" / f"{key}.json")) is None:
        results = measure(Passages(texts, own, WORDS), stores)
        counts = {name: [result.tokens, result.matched] for name, result in results.items()}
        with suppress(OSError):  # a cache that is read-only
            make_cache_folder(path.parent)
            write_json(path, counts)
    for name, pair in counts.items():
        if (result := OverlapResult(name, WORDS, *pair)).matched:
            warnings.warn(
                f"Slice {result} Its perplexity may be too low. For the passages, call "
                "data.overlap() or run `lm-datamodules overlap`.",
                stacklevel=1,
            )
