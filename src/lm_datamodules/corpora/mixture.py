"""A weighted mixture of corpora."""

import copy
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import KW_ONLY
from fractions import Fraction
from typing import Any, Literal

from ..datamodule import LMDataModule
from ..datamodule.hooks import RowsDataModule
from ..datamodule.hparams import plain, revive
from ..datamodule.options import Count, Options
from ..datamodule.signature import generated_init
from ..datamodule.splits import SPLITS
from ..errors import UserError, whole_number
from ..loading.dataset import RowDataset
from ..loading.mixture_dataset import MixtureDataset
from ..loading.mixture_order import MixtureOrder
from ..loading.order import Order, PassOrder
from ..tokenization import Tokenizer, TokenizerLike

# These are about serving the mixed rows. Any other keyword is about a source's own.
_MIXTURE_ONLY = {
    *("batch_size", "eval_batch_size", "num_workers", "seed", "skip_steps", "on_data_change")
}


@generated_init()
class MixtureDM(RowsDataModule):
    """Rows from several corpora, in exact proportion over any stretch of the run.

    The sources must share a tokenizer, `seq_len` and `batch_format`. A keyword given here applies
    to every source that leaves it at its default. A source that runs out starts a new pass.

    Args:
        sources: DataModules by name, or a list of them. Metrics and checkpoints use the names.
        weights: Each source's share of the rows, by name or in order. By default, its size.
        epoch_rows: The length of an epoch. By default, the rows of all sources with a share.
        tokenizer: By default, the sources'.
        seq_len: By default, the sources'.
        batch_size: By default, the sources'.
        batch_format: By default, the sources'.
    """

    sources: Mapping[str, LMDataModule] | Sequence[LMDataModule]
    weights: Mapping[str, float] | Sequence[float] | None = None
    _: KW_ONLY
    epoch_rows: Count | None = None
    tokenizer: TokenizerLike | None = None
    seq_len: int | None = None  # type: ignore[assignment]
    batch_size: int | None = None  # type: ignore[assignment]
    batch_format: Literal["hf", "xy"] | None = None  # type: ignore[assignment]

    def val_dataloader(self) -> Any:
        """A loader for each source that has validation rows, by name."""
        return self._by_source("val") if super().val_dataloader() else []

    def test_dataloader(self) -> Any:
        """A loader for each source that has test or validation rows, by name."""
        return self._by_source("test")

    def prepare_data(self, executor: Executor | None = None) -> None:
        """Prepare every source."""
        for member in self._members.values():
            member._forget()
        super().prepare_data(executor)

    def _check_options(self) -> None:
        # Copies, since the mixture's keywords must not change the caller's objects.
        self._members = {name: self._adapted(name, dm) for name, dm in _named(self.sources).items()}
        self._seeded = {name for name, member in self._members.items() if member.seed is not None}
        for option in ("seq_len", "batch_format", "batch_size"):
            if getattr(self, option) is None:
                setattr(self, option, self._common(option))
        self.num_workers = self.num_workers or max(m.num_workers for m in self._members.values())
        sizes = [m.eval_batch_size for m in self._members.values() if m.eval_batch_size]
        self.eval_batch_size = self.eval_batch_size or min(sizes, default=None)
        super()._check_options()
        self._given_weights = _checked_weights(self.weights, list(self._members))
        if self.epoch_rows is not None:
            self.epoch_rows = whole_number("epoch_rows", self.epoch_rows)

    def _adapted(self, name: str, source: LMDataModule) -> LMDataModule:
        if source.skip_steps:
            raise UserError(f'Source "{name}" has skip_steps. Pass them to the MixtureDM instead.')
        member = copy.copy(source)
        member._uncached = {}
        member._forget()
        for option in Options.__annotations__.keys() - _MIXTURE_ONLY:
            value, theirs = getattr(self, option), getattr(source, option)
            if value != getattr(type(self), option) and value != theirs:
                if theirs != getattr(type(source), option):
                    raise UserError(
                        f'{option} is {theirs} for source "{name}" and {value} for the mixture. '
                        "Give it in one place."
                    )
                setattr(member, option, value)
        member._check_options()
        return member

    def _common(self, option: str) -> Any:
        values = {name: getattr(member, option) for name, member in self._members.items()}
        if len(set(values.values())) > 1:
            found = ", ".join(f"{name}: {value}" for name, value in values.items())
            raise UserError(f"The sources differ in {option} ({found}). Give them all the same.")
        return next(iter(values.values()))

    def _known_tokenizers(self) -> dict[str, Tokenizer]:
        """Those of the sources that have one, which must all be the same."""
        known = {n: dm._tokenizer for n, dm in self._members.items() if dm.tokenizer is not None}
        if len({tokenizer.digest for tokenizer in known.values()}) > 1:
            found = ", ".join(f"{name}: {tokenizer.name}" for name, tokenizer in known.items())
            raise UserError(
                f"The sources differ in tokenizer ({found}). Give them all the same. For "
                'characters use "byte", since "char" takes each source\'s own alphabet.'
            )
        return known

    @property
    def _tokenizer(self) -> Tokenizer:
        # Token files may have none, and then say so themselves.
        known = self._known_tokenizers().values() or [
            dm._tokenizer for dm in self._members.values()
        ]
        return max(known, key=lambda tokenizer: tokenizer.vocab_size)

    def _having(self, split: str) -> dict[str, LMDataModule]:
        return {
            name: member
            for name, member in self._members.items()
            if split == "train" or member._stand_in(split) in member._splits()
        }

    def _splits(self) -> Collection[str]:
        return [split for split in SPLITS if self._having(split)]

    def _make_dataset(self, split: str, executor: Executor | None = None) -> MixtureDataset:
        self._known_tokenizers()
        datasets = {}
        for name, member in self._having(split).items():
            if name not in self._seeded:
                member.seed = self._seed
            datasets[name] = member._make_dataset(member._existing(split), executor)
        if split != "train":
            return MixtureDataset(datasets, {})
        shares, epoch_rows = self._proportions(datasets)
        notes = {
            name: f"; {float(share):.1%} of the mixture, "
            f"{float(share * epoch_rows / max(1, len(datasets[name]))):.2f} passes an epoch"
            for name, share in shares.items()
        }
        return MixtureDataset(datasets, notes)

    def _proportions(self, datasets: Mapping[str, RowDataset]) -> tuple[dict[str, Fraction], int]:
        """Each source's share, and the rows in an epoch."""
        sizes = {name: len(dataset) for name, dataset in datasets.items()}
        weights = self._given_weights or {name: Fraction(size) for name, size in sizes.items()}
        for name, size in sizes.items():
            if not size and (weights[name] or not self._given_weights):
                raise UserError(
                    f'Source "{name}" is too short for one row of seq_len={self.seq_len}. Lower '
                    "seq_len, or take it out."
                )
        shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}
        return shares, self.epoch_rows or sum(sizes[name] for name in shares if shares[name])

    def _order(self) -> Order:
        datasets = self._mixed("train").sources
        orders = {
            name: PassOrder(len(dataset), member._seed, member.shuffle, dataset.identity(), name)
            for (name, dataset), member in zip(
                datasets.items(), self._members.values(), strict=True
            )
        }
        return MixtureOrder(orders, *self._proportions(datasets))

    def _mixed(self, split: str) -> MixtureDataset:
        dataset = self._dataset(split)
        assert isinstance(dataset, MixtureDataset)
        return dataset

    def _by_source(self, split: str) -> dict[str, Any]:
        self._rows_to_evaluate(split)
        sources = self._mixed(split).sources
        return {
            name: self._eval_loader(rows, self._ranks)
            for name, rows in sources.items()
            if len(rows)
        }


def _named(sources: Any) -> dict[str, LMDataModule]:
    if not isinstance(sources, Mapping | Sequence) or isinstance(sources, str) or not sources:
        raise UserError(f"sources={sources!r} is not valid. Pass DataModules, in a dict or a list.")
    if isinstance(sources, Mapping):
        return {str(name): revive("sources", dm, LMDataModule) for name, dm in sources.items()}
    named: dict[str, LMDataModule] = {}
    for source in (revive("sources", dm, LMDataModule) for dm in sources):
        name = stem = type(source).__name__.removesuffix("DM").lower()
        for number in range(2, len(named) + 2):
            name = f"{stem}_{number}" if name in named else name
        named[name] = source
    return named


def _checked_weights(weights: Any, names: list[str]) -> dict[str, Fraction] | None:
    """As exact fractions, so that (0.7, 0.3) and (7, 3) give the same order."""
    if weights is None:
        return None
    try:
        values = plain(weights)
        values = [values[name] for name in names] if isinstance(values, Mapping) else values
        exact = [Fraction(str(value)) for value in values]
        if len(weights) == len(names) and min(exact) >= 0 and any(exact):
            return dict(zip(names, exact, strict=True))
    except (KeyError, TypeError, ValueError):
        pass
    raise UserError(
        f"weights={weights!r} is not valid. Pass one number for each of {', '.join(names)}: none "
        "negative, and not all 0."
    )
