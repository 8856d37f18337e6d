"""What a DataModule serves: a mixture of sources. One corpus alone is a mixture of one."""

from collections.abc import Callable, Collection
from concurrent.futures import Executor
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np

from ..errors import UserError
from ..split_names import SPLITS
from ..tokenization import Tokenizer
from ..tokens import TokenStore
from ..tokens.corpus import Corpus
from ..tokens.filtered import FilteredStore
from ..tokens.tokenized import TokenizedCorpus
from .chunking import Layout
from .dataset import RowDataset
from .filtering import Documents, Filter, Filtering, earlier_store
from .options import Options
from .order import Order, checked_weights, normalized
from .plan import Plan
from .ranks import OnceLogger
from .serialization import deserialize, serialize
from .source_order import SourceOrder, Version
from .source_rows import Rewriting, SourceRows
from .stages import filled_in


class DataSource:
    """One corpus, cut into rows. Its own seed, if it has one, outranks the run's."""

    def __init__(
        self,
        make_corpus: Callable[[], Corpus],
        options: Options,
        tokenizers: dict[Any, Tokenizer],
        log: OnceLogger,
    ) -> None:
        self.options, self.log = options, log
        self.corpus = TokenizedCorpus(make_corpus, options, tokenizers, log)

    @property
    def splits(self) -> Collection[str]:
        return self.corpus.split_ranges

    def layout(self, seed: int) -> Layout:
        options, bos, pad = self.options, None, 0
        if options.tokenizer is not None:
            tokenizer = self.corpus.tokenizer
            bos, pads = tokenizer.bos_id, (tokenizer.pad_id, tokenizer.eos_id, 0)
            pad = next(id_ for id_ in pads if id_ is not None)
        seed, overlap = seed if options.seed is None else options.seed, options.batch_format == "xy"
        return Layout(
            options.seq_len, int(overlap), seed, bos, pad, self.corpus.cache, options.edition
        )

    def store(self, split: str, executor: Executor | None = None) -> TokenStore:
        if _existing(split, self.splits, self.log) == "train":
            return TokenStore.joined(self.corpus.train_stores(executor))
        return self.corpus.store(stand_in(split, self.splits), executor)

    def rows(
        self,
        store: TokenStore,
        split: str,
        seed: int,
        number: int,
        masked: TokenStore | None = None,
    ) -> SourceRows:
        options, is_train = self.options, split == "train"
        is_chat = self.corpus.corpus._is_chat
        rewritings = [
            one for one in vars(options).values() if isinstance(one, Rewriting) and is_train
        ]
        return SourceRows(
            store,
            options.chunking if is_train else options.eval_chunking or options.chunking,
            self.layout(seed),
            options.batch_format,
            max_rows=None if is_train else options.max_eval_samples,
            drops_targetless=options.edition > 1 or options.drop_targetless_rows or is_chat,
            is_chat=is_chat,
            number=number,
            max_passes=options.max_passes,
            masked=masked,
            rewrites=[one.apply(store, self.corpus.tokenizer) for one in rewritings],
        )


@dataclass
class Mixture:
    """A DataModule's sources, and the dataset of each split.

    Args:
        sources: By name. A corpus that is in no MixtureDM has the empty name.
        options: The DataModule's own.
        weights: Each source's share of the tokens. By default, its size.
        epoch_rows: The length of an epoch. By default, the rows of all sources with a share.
    """

    sources: dict[str, DataSource]
    options: Options
    log: OnceLogger
    weights: dict[str, Fraction] | None = None
    epoch_rows: int | None = None
    # Those that are open, and the seed that they were opened with.
    datasets: dict[str, RowDataset] = field(default_factory=dict)
    _seed: int | None = None

    @property
    def splits(self) -> list[str]:
        return [s for s in SPLITS if any(s in source.splits for source in self.sources.values())]

    @property
    def tokenizer(self) -> Tokenizer:
        """Token files may have none, and then raise an AttributeError that says so."""
        return self.known_tokenizer or next(iter(self.sources.values())).corpus.tokenizer

    @property
    def known_tokenizer(self) -> Tokenizer | None:
        """That of the sources that have one, which must all be the same."""
        sources = self.sources.items()
        known = {n: s.corpus.tokenizer for n, s in sources if s.options.tokenizer is not None}
        if len({tokenizer.digest for tokenizer in known.values()}) > 1:
            found = ", ".join(f"{name}: {tokenizer.name}" for name, tokenizer in known.items())
            raise UserError(
                f"The sources differ in tokenizer ({found}). Give them all the same. For "
                'characters use "byte", since "char" takes each source\'s own alphabet.'
            )
        return max(known.values(), key=lambda tokenizer: tokenizer.vocab_size, default=None)

    @property
    def is_old(self) -> bool:
        """Whether a source goes on under the first edition of the defaults."""
        return any(source.options.edition == 1 for source in self.sources.values())

    @property
    def pad_id(self) -> int:
        return next(iter(self.sources.values())).layout(0).pad

    @property
    def evaluated_only(self) -> frozenset[str]:
        """The sources that never have a weight."""
        stages = filled_in(self.options.stages or (), self.options.seq_len, None)
        given = [checked_weights(s.weights, [*self.sources], True) or self.weights for s in stages]
        given = given or [self.weights]
        return frozenset(name for name in self.sources if all(w and not w.get(name) for w in given))

    def refresh(self, lists_again: bool) -> None:
        for source in self.sources.values():
            source.corpus.refresh(lists_again)

    def dataset(self, wanted: str) -> RowDataset:
        """The split, opened on first use."""
        if self._seed != self.options.run_seed:
            self.datasets, self._seed = {}, self.options.run_seed
        if (split := _existing(wanted, self.splits, self.log)) not in self.datasets:
            self.datasets[split] = self.open(split)
            self.log(f"{split}: {self.datasets[split].summary()}")
        self.datasets[split].make_part = self._make_part
        return self.datasets[split]

    def open(self, split: str, executor: Executor | None = None) -> RowDataset:
        """The split afresh, building what the cache lacks."""
        stores, filtering = self.stores(split, executor), None
        if split == "train":
            filtering = self.filtering(stores, executor)
            stores = {name: filtering.store(name) for name in stores}
        by_source = {
            name: source.rows(stores[name], split, self.options.run_seed, number)
            for number, (name, source) in enumerate(self.sources.items())
            if name in stores
        }
        dataset = RowDataset(by_source, self.options.with_origin)
        if filtering:
            for name, rows in by_source.items():
                rows.filter_notes = filtering.notes(name)
            dataset.is_training, dataset.has_stages = True, bool(self.options.stages)
            dataset.follows_order = bool(self.weights or self.epoch_rows)
            self._put_in_order(dataset)
        return dataset

    def stores(self, split: str, executor: Executor | None = None) -> dict[str, TokenStore]:
        """The tokens of each source that has the split, before any filter."""
        self.known_tokenizer  # noqa: B018 (refused before any text is tokenized)
        return {
            name: source.store(split, executor)
            for name, source in self.sources.items()
            if split == "train" or stand_in(split, source.splits) in source.splits
        }

    def documents(self, stores: dict[str, TokenStore], executor: Executor | None) -> Documents:
        """The training `stores`, as a filter is given them."""
        cache = next(iter(self.sources.values())).corpus.cache
        return Documents(stores, self.known_tokenizer, cache, self.stores, executor)

    def filtering(self, stores: dict[str, TokenStore], executor: Executor | None) -> Filtering:
        """What the filters keep of the training `stores`."""
        return Filtering(self.documents(stores, executor), self._filters())

    def plan(self) -> Plan:
        """A run through the training rows, from its start."""
        limits = (source.options.max_passes for source in self.sources.values())
        if any(limits) and not self.options.stages:
            raise UserError("max_passes= checks a plan, and there is none. Pass stages= too.")
        return Plan(self.dataset("train"), self.options)

    def _filters(self) -> list[tuple[Filter, list[str]]]:
        """In order, each with the sources that it sees."""
        sources = self.sources
        filters = [(one, [name]) for name in sources for one in sources[name].options.filters]
        # A source that is never trained on must not be the one to keep a shared document.
        trained = [name for name in sources if name not in self.evaluated_only]
        return filters + ([] if "" in sources else [(f, trained) for f in self.options.filters])

    def _put_in_order(self, dataset: RowDataset) -> None:
        orders, filters = {}, self._filters()
        groups = {name: one.corpus.train_stores() for name, one in self.sources.items()}
        for name, rows in dataset.by_source.items():
            if name and not len(rows) and (not self.weights or self.weights.get(name)):
                raise UserError(
                    f'Source "{name}" is too short for one row of seq_len={self.options.seq_len}. '
                    "Lower seq_len, or take it out."
                )
            # Those that decide its documents, and how many groups of files each of them saw.
            scope = {other for _, names in filters if name in names for other in names}
            own = [
                [f, {n: len(groups[n]) for n in names}] for f, names in filters if scope & {*names}
            ]
            facts = serialize(own) or None, len(groups[name]), len(rows), str(rows.fill)
            identity = rows.identity() | {"tokens": groups[name][0].fingerprint}
            source, versions = self.sources[name], [Version(rows.store.fingerprint, *facts)]
            order = rows.layout.seed, source.options.shuffle, identity, source.corpus.file_records()
            orders[name] = SourceOrder(versions, *order, salt=name or None)
        dataset.order = Order(orders, self.weights, self.epoch_rows, self.is_old)
        if "" not in orders and not self.options.stages:  # stages have weights of their own
            dataset.notes = _notes(dataset.by_source, dataset.order)

    def _make_part(self, name: str, now: Version, version: Version, is_added: bool) -> SourceRows:
        source, store = self.sources[name], self._store_of(name, version)
        if is_added:
            before = sum(map(len, source.corpus.train_stores()[: version.groups - 1]))
            store = FilteredStore.of(store)
            store = store.view(int(store.kept_before(np.array(before))), len(store))
        masked = FilteredStore.of(store).masked(FilteredStore.of(self._store_of(name, now)))
        number = [*self.sources].index(name)
        return source.rows(store, "train", self.options.run_seed, number, masked)

    def _store_of(self, name: str, version: Version) -> TokenStore:
        """The tokens that the source had in that version."""

        def whole(source: str, groups: int) -> TokenStore:
            return TokenStore.joined(self.sources[source].corpus.train_stores()[:groups])

        def filter_again() -> Filtering:
            saved = version.filters if isinstance(version.filters, list) else []
            groups = {name: version.groups} | {n: g for _, seen in saved for n, g in seen.items()}
            stores = {n: whole(n, count) for n, count in groups.items() if n in self.sources}
            filters = [
                (deserialize("filters", f, Filter), [*filter(stores.get, seen)])
                for f, seen in saved
            ]
            return Filtering(self.documents(stores, None), filters)

        cache = self.sources[name].corpus.cache
        return earlier_store(whole(name, version.groups), version.tokens, cache, filter_again, name)


def mixture_of(data: object) -> Mixture | None:
    """That of a DataModule or its training loader, or None if it is not one of ours."""
    return data._mixture if hasattr(type(data), "_mixture") else None  # type: ignore[attr-defined]


def stand_in(split: str, splits: Collection[str]) -> str:
    return "val" if split == "test" and "test" not in splits else split


def _existing(wanted: str, splits: Collection[str], log: OnceLogger) -> str:
    if (split := stand_in(wanted, splits)) not in splits:
        raise UserError(
            f'{log.name} has no "{wanted}" split. Give it one, or hold some text out with '
            "split=(0.9, 0.1)."
        )
    if split != wanted:
        log("has no test split, so testing uses the validation rows.")
    return split


def _notes(rows: dict[str, SourceRows], order: Order) -> dict[str, str]:
    """What each source comes to in training."""
    of_rows, epoch_rows = order.of_rows(order.usual), order.epoch_rows
    shares = {name: Fraction(of_rows.get(name, 0)) for name in rows}
    tokens = normalized({name: shares[name] * rows[name].fill for name in rows})
    targets = {name: shares[name] * rows[name].targets_per_row() for name in rows}
    return {
        name: f"; {float(tokens[name]):.1%} of the mixture's tokens, "
        f"{targets[name] / (sum(targets.values()) or 1):.0%} of its targets, "
        f"{float(shares[name] * epoch_rows / max(1, len(rows[name]))):.2f} passes an epoch"
        for name in rows
    }
