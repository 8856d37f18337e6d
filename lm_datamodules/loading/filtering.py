"""Choosing which training documents to keep. The filters themselves are in `filters`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..cache import digest_of
from ..errors import UserError
from ..reporting import counted
from ..tokenization import Tokenizer
from ..tokens import TokenStore
from ..tokens.filtered import FilteredStore, runs_of
from .batches import Ints
from .cached_array import CachedArray

Flags = NDArray[np.bool_]


@dataclass
class Documents:
    """What a filter is given: the training documents of some sources, numbered end to end.

    Attributes:
        stores: Each source's tokens, with the documents that earlier filters dropped.
        tokenizer: None for token files that name none.
        held_out: Gives each source's tokens of "val" or "test".
        executor: Runs the tasks of a filter that divides its work.
    """

    stores: Mapping[str, TokenStore]
    tokenizer: Tokenizer | None
    cache: Path
    held_out: Callable[[str], Mapping[str, TokenStore]]
    executor: Executor | None = None
    # Both by source, and filled in only once some filter has to run.
    _bounds: dict[str, Ints] = field(default_factory=dict)
    _kept: dict[str, Flags] = field(default_factory=dict)

    def bounds(self, source: str) -> Ints:
        """Where each of the source's documents starts, and then where the last one ends."""
        if source not in self._bounds:
            self._bounds[source] = np.concatenate([[0], *self.stores[source].document_ends()])
        return self._bounds[source]

    def kept(self, source: str) -> Flags:
        """For each of the source's documents, whether the earlier filters have kept it."""
        if source not in self._kept:
            self._kept[source] = np.ones(len(self.bounds(source)) - 1, bool)
        return self._kept[source]

    def remaining(self, source: str) -> TokenStore:
        """The tokens of those that are kept."""
        whole, kept = self.stores[source], self.kept(source)
        if kept.all():
            return whole
        runs = runs_of(self.bounds(source), kept)
        name = digest_of([whole.fingerprint, xxhash.xxh3_64_intdigest(runs.data) >> 1])
        return FilteredStore(whole, kept_runs(name, self.cache, runs.copy), name)

    @cached_property
    def numbers(self) -> dict[str, range]:
        """Those of each source's documents."""
        stops = np.cumsum([len(self.bounds(source)) - 1 for source in self.stores]).tolist()
        return dict(zip(self.stores, map(range, [0, *stops], stops), strict=False))

    def source_of(self, number: int) -> tuple[str, int]:
        """A document's source, and its number in that."""
        return next(
            (name, number - own.start) for name, own in self.numbers.items() if number in own
        )

    def place(self, number: int, with_source: bool = True) -> str:
        """Where a document came from, such as "spk/b.jsonl:38", and in a mixture its source."""
        source, own = self.source_of(number)
        place = self.stores[source].place_at(int(self.bounds(source)[own]))
        return f"{place} ({source})" if source and with_source else place


class Filter(ABC):
    """A rule by which training documents are dropped. A subclass is a dataclass."""

    @abstractmethod
    def key(self, documents: Documents) -> object:
        """Plain values for all that decides the result, besides the training tokens."""

    @abstractmethod
    def drops(self, documents: Documents) -> tuple[Ints, Ints]:
        """The numbers of the documents to drop, and for each, a number for what it matched."""

    @abstractmethod
    def explain(self, documents: Documents, matches: Ints) -> Iterator[str]:
        """What each of those numbers stands for."""


class Filtering:
    """The documents that some filters keep. Each filter's result is cached.

    Args:
        documents: Those of all the sources.
        filters: In order, each with the names of the sources that it sees.
    """

    def __init__(self, documents: Documents, filters: Sequence[tuple[Filter, list[str]]]) -> None:
        self._documents = documents
        self._steps: list[tuple[Filter, Documents, str]] = []
        key = ""
        for one, names in filters:
            seen = replace(documents, stores={name: documents.stores[name] for name in names})
            for store in (store for store in seen.stores.values() if not store.has_documents):
                raise UserError(
                    f"{type(one).__name__} needs to know where documents end, and {store.label} "
                    "does not record that. Use token files with a document index."
                )
            tokens = [
                [s.fingerprint, [f.identity() for f in s.index_files]] for s in seen.stores.values()
            ]
            key = digest_of([key, names, tokens, type(one).__qualname__, one.key(seen)])
            self._steps.append((one, seen, key))
        self._key, self._applied = key, 0

    def store(self, source: str) -> TokenStore:
        """The source's tokens, without those of the documents that are dropped."""
        whole = self._documents.stores[source]
        if not any(dropped for _, dropped, _ in self._counts(source)):
            return whole
        if sum(tokens for *_, tokens in self._counts(source)) == len(whole):
            raise UserError(
                f"filters= leaves nothing of {whole.label}: {'; '.join(self.notes(source))}. "
                "Loosen them, or take that source out."
            )
        runs = kept_runs(
            name := self.name(source), self._documents.cache, partial(self.runs, source)
        )
        return FilteredStore(whole, runs, name)

    def name(self, source: str) -> str:
        return digest_of(
            [self._documents.stores[source].fingerprint, int(self._summary(source)[0])]
        )

    def runs(self, source: str) -> Ints:
        self._apply()
        return runs_of(self._documents.bounds(source), self._documents.kept(source))

    def notes(self, source: str) -> list[str]:
        """What each filter dropped of the source."""
        return [
            f"{name} dropped {counted(documents, 'document')} of {counted(tokens, 'token')}"
            for name, documents, tokens in self._counts(source)
        ]

    def dropped(self) -> Iterator[dict[str, Any]]:
        """A record for each document that is dropped."""
        for step, (one, seen, _) in enumerate(self._steps):
            numbers, matches = self._drops(step)
            for number, match in zip(map(int, numbers), one.explain(seen, matches), strict=True):
                source, own = seen.source_of(number)
                tokens = int(np.diff(seen.bounds(source)[own : own + 2])[0])
                place = {"source": source} if source else {}
                place |= {"place": seen.place(number, with_source=False)}
                yield {**place, "tokens": tokens, "filter": type(one).__name__, "matched": match}

    def _counts(self, source: str) -> list[tuple[str, int, int]]:
        names = [type(one).__name__ for one, seen, _ in self._steps if source in seen.stores]
        counts = self._summary(source)[1:].reshape(-1, 2).tolist() if names else []
        return [(name, one[0], one[1]) for name, one in zip(names, counts, strict=True)]

    def _summary(self, source: str) -> Ints:
        """All that a start reads: a hash of what is kept, and each filter's counts."""

        def compute() -> Ints:
            self._apply()
            lengths, counts = np.diff(self._documents.bounds(source)), []
            for step, (_, seen, _) in enumerate(self._steps):
                if source in seen.stores:
                    own = _within(self._drops(step)[0], seen.numbers[source])
                    counts += [len(own), lengths[own].sum()]
            return np.array([xxhash.xxh3_64_intdigest(self.runs(source).data) >> 1, *counts])

        return CachedArray(["filters", self._key, source], self._documents.cache, compute).values

    def _drops(self, step: int) -> Ints:
        """That filter's two arrays, for the documents that it is the first to drop."""
        one, seen, key = self._steps[step]

        def compute() -> Ints:
            self._apply(step)
            found = np.array(one.drops(seen), np.int64).reshape(2, -1)
            are_left = [seen.kept(name) & (np.diff(seen.bounds(name)) > 0) for name in seen.stores]
            found = found[:, np.concatenate(are_left)[found[0]]]
            return found[:, np.unique(found[0], return_index=True)[1]].ravel()

        return CachedArray(["dropped", key], seen.cache, compute).values.reshape(2, -1)

    def _apply(self, steps: int | None = None) -> None:
        """Mark what the first so many filters drop or, by default, all of them."""
        while self._applied < (len(self._steps) if steps is None else steps):
            seen, numbers = self._steps[self._applied][1], self._drops(self._applied)[0]
            for source, own in seen.numbers.items():
                seen.kept(source)[_within(numbers, own)] = False
            self._applied += 1


def earlier_store(
    whole: TokenStore,
    fingerprint: str,
    cache: Path,
    filter_again: Callable[[], Filtering],
    source: str,
) -> TokenStore:
    """What a run's filters once kept of `whole`: from the cache, or else by running them again."""
    name = fingerprint.partition(":")[0]

    def compute() -> Ints:
        with suppress(UserError):
            if (filtering := filter_again()).name(source) == name:
                return filtering.runs(source)
        raise UserError(
            f"The run's earlier filters no longer give what they kept of {whole.label}, and the "
            "cache does not hold that. Use the run's cache, or resume once with the checkpoint's "
            "own filters and their files."
        )

    is_whole = fingerprint == whole.fingerprint
    return whole if is_whole else FilteredStore(whole, kept_runs(name, cache, compute), name)


def kept_runs(name: str, cache: Path, compute: Callable[[], Ints]) -> CachedArray:
    """It goes by its content, and not by the filters."""
    return CachedArray(["kept", name], cache, compute)


def _within(numbers: Ints, own: range) -> Ints:
    first, stop = numbers.searchsorted([own.start, own.stop])
    return numbers[first:stop] - own.start
