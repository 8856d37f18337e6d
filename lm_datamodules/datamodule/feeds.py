"""What a DataModule serves: the rows of one corpus, or of several mixed."""

import logging
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from ..errors import UserError
from ..loading.chunking import Chunking, Layout
from ..loading.dataset import ChunkedDataset, RowDataset
from ..loading.mixture_dataset import MixtureDataset
from ..loading.mixture_order import MixtureOrder, normalized, row_shares
from ..loading.order import PassOrder
from ..loading.ranks import tell
from ..split_names import SPLITS
from ..tokenization import Tokenizer
from ..tokens.corpus import Corpus
from ..tokens.tokenized import TokenizedCorpus
from .options import Options
from .text import settings_of


@dataclass
class Speaker:
    """Says each thing once, in the name of a DataModule."""

    name: str
    said: set[str] = field(default_factory=set)

    def __call__(self, message: str, level: int = logging.INFO) -> None:
        if message not in self.said:
            self.said.add(message)
            tell(f"{self.name} {message}", level)


def stand_in(split: str, splits: Collection[str]) -> str:
    return "val" if split == "test" and "test" not in splits else split


def existing(wanted: str, splits: Collection[str], say: Speaker) -> str:
    if (split := stand_in(wanted, splits)) not in splits:
        raise UserError(
            f'{say.name} has no "{wanted}" split. Give it one, or hold some text out with '
            "split=(0.9, 0.1)."
        )
    if split != wanted:
        say("has no test split, so testing uses the validation rows.")
    return split


class CorpusFeed:
    """One corpus, cut into rows. Its own seed, if it has one, outranks the run's."""

    def __init__(
        self,
        make_corpus: Callable[[], Corpus],
        options: Options,
        defaults: tuple[Chunking, Chunking],
        tokenizers: dict[Any, Tokenizer],
        say: Speaker,
        edition: int,
    ) -> None:
        self.options, self.say, self.edition = options, say, edition
        self.training = options.chunking or defaults[0]
        self.evaluation = (
            options.eval_chunking or (options.chunking or defaults[1]).for_evaluation()
        )
        both = self.training, self.evaluation
        needs_bos = any(getattr(chunking, "start_with_bos", False) for chunking in both)
        settings = settings_of(options, needs_bos, edition)
        self.corpus = TokenizedCorpus(make_corpus, settings, tokenizers, say)
        self.refresh = self.corpus.refresh

    @property
    def splits(self) -> Collection[str]:
        return self.corpus.portions

    @property
    def tokenizer(self) -> Tokenizer:
        return self.corpus.tokenizer

    def layout(self, seed: int) -> Layout:
        options, bos, pad = self.options, None, 0
        if self.corpus.settings.tokenizer is not None:
            bos, pads = self.tokenizer.bos_id, (self.tokenizer.pad_id, self.tokenizer.eos_id, 0)
            pad = next(id_ for id_ in pads if id_ is not None)
        seed, overlap = seed if options.seed is None else options.seed, options.batch_format == "xy"
        return Layout(
            options.seq_len, int(overlap), seed, bos, pad, self.corpus.cache, self.edition
        )

    def dataset(self, split: str, seed: int, executor: Executor | None = None) -> ChunkedDataset:
        options, is_train = self.options, split == "train"
        return ChunkedDataset(
            self.corpus.store(split, executor),
            self.training if is_train else self.evaluation,
            self.layout(seed),
            options.batch_format,
            None if is_train else options.max_eval_samples,
            self.edition > 1 or options.drop_targetless_rows or self.corpus.corpus._is_chat,
            self.corpus.corpus._is_chat,
        )

    def order(self, rows: RowDataset, seed: int, salt: str | None = None) -> PassOrder:
        seed = seed if self.options.seed is None else self.options.seed
        return PassOrder(len(rows), seed, self.options.shuffle, rows.identity(), salt)


@dataclass
class MixedFeed:
    sources: dict[str, CorpusFeed]
    weights: dict[str, Fraction] | None
    epoch_rows: int | None
    has_stages: bool

    @property
    def splits(self) -> Collection[str]:
        return [split for split in SPLITS if self._having(split)]

    @property
    def tokenizer(self) -> Tokenizer:
        # Token files may have none, and then say so themselves.
        known = self._known_tokenizers() or [feed.tokenizer for feed in self.sources.values()]
        return max(known, key=lambda tokenizer: tokenizer.vocab_size)

    def refresh(self, lists_again: bool) -> None:
        for feed in self.sources.values():
            feed.refresh(lists_again)

    def dataset(self, split: str, seed: int, executor: Executor | None = None) -> MixtureDataset:
        self._known_tokenizers()
        datasets = {
            name: feed.dataset(existing(split, feed.splits, feed.say), seed, executor)
            for name, feed in self._having(split).items()
        }
        if split != "train":
            return MixtureDataset(datasets, {})
        # Stages have weights of their own.
        notes = {} if self.has_stages else self._notes(datasets)
        is_weighted = self.weights or self.epoch_rows
        return MixtureDataset(datasets, notes, self._order(datasets, seed) if is_weighted else None)

    def order(self, rows: RowDataset, seed: int) -> MixtureOrder:
        return self._order(rows.by_source, seed)

    def _order(self, datasets: Mapping[str, ChunkedDataset], seed: int) -> MixtureOrder:
        orders = {
            name: feed.order(datasets[name], seed, name) for name, feed in self.sources.items()
        }
        return MixtureOrder(orders, *self._proportions(datasets))

    def _notes(self, datasets: Mapping[str, ChunkedDataset]) -> dict[str, str]:
        """What each source comes to in training."""
        shares, fills, epoch_rows = self._proportions(datasets)
        rows = row_shares(shares, fills)
        tokens = normalized({name: rows[name] * datasets[name].fill for name in rows})
        targets = {name: rows[name] * datasets[name].targets_per_row() for name in rows}
        return {
            name: f"; {float(tokens[name]):.1%} of the mixture's tokens, "
            f"{targets[name] / (sum(targets.values()) or 1):.0%} of its targets, "
            f"{float(rows[name] * epoch_rows / max(1, len(datasets[name]))):.2f} passes an epoch"
            for name in rows
        }

    def _having(self, split: str) -> dict[str, CorpusFeed]:
        return {
            name: feed
            for name, feed in self.sources.items()
            if split == "train" or stand_in(split, feed.splits) in feed.splits
        }

    def _known_tokenizers(self) -> list[Tokenizer]:
        """Those of the sources that have one, which must all be the same."""
        known = {n: f.tokenizer for n, f in self.sources.items() if f.options.tokenizer is not None}
        if len({tokenizer.digest for tokenizer in known.values()}) > 1:
            found = ", ".join(f"{name}: {tokenizer.name}" for name, tokenizer in known.items())
            raise UserError(
                f"The sources differ in tokenizer ({found}). Give them all the same. For "
                'characters use "byte", since "char" takes each source\'s own alphabet.'
            )
        return list(known.values())

    def _proportions(
        self, datasets: Mapping[str, ChunkedDataset]
    ) -> tuple[dict[str, Fraction], dict[str, Fraction], int]:
        """Each source's share of the tokens and how full its rows are, and the rows in an epoch."""
        sizes = {name: len(dataset) for name, dataset in datasets.items()}
        weighs_rows = any(feed.edition == 1 for feed in self.sources.values())
        fills = {name: Fraction(1) if weighs_rows else rows.fill for name, rows in datasets.items()}
        weights = self.weights or {name: size * fills[name] for name, size in sizes.items()}
        for name, size in sizes.items():
            if not size and (weights[name] or not self.weights):
                raise UserError(
                    f'Source "{name}" is too short for one row of seq_len='
                    f"{datasets[name].layout.seq_len}. Lower seq_len, or take it out."
                )
        epoch_rows = self.epoch_rows or sum(sizes[name] for name in weights if weights[name])
        return normalized(weights), fills, epoch_rows
