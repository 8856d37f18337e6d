"""A weighted mixture of corpora."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, Literal

from ..datamodule import LMDataModule
from ..datamodule.feeds import MixedFeed
from ..datamodule.hparams import plain, revive
from ..datamodule.options import GPT2, Count, Options
from ..datamodule.signature import generated_init
from ..errors import UserError, whole_number
from ..loading.mixture_order import checked_weights
from ..loading.stages import filled_in
from ..tokenization import Tokenizer

# These are about serving the mixed rows. Any other keyword is about a source's own.
_MIXTURE_ONLY = {
    *("batch_size", "eval_batch_size", "num_workers", "seed", "skip_steps", "on_data_change"),
    *("stages", "token_weighted", "with_origin", "allow_other_tokenizer"),
    "cache_key",  # on a source it may name the dataset, which no two may share
}
# Configs that version 0.1 saved spell these out, where it meant to leave them to the sources.
_ONCE_DEFAULTS = {"shuffle": True, "add_eos": True, "split_seed": 0}


@generated_init()
class MixtureDM(LMDataModule):
    """Rows from several corpora, in exact proportion over any stretch of the run.

    The sources must share a tokenizer, `seq_len` and `batch_format`. A keyword given here applies
    to every source, and it is an error to give a source another value for it. A source that runs
    out starts a new pass.

    Args:
        sources: DataModules by name, or a list of them. Metrics and checkpoints use the names.
        weights: Each source's share of the tokens, padding aside, by name or in order. By default,
            its size. A source with no weight is only evaluated.
        epoch_rows: The length of an epoch. By default, the rows of all sources with a share.
        tokenizer: By default, the one that a source names, or else the model's, or else GPT-2's.
        seq_len: By default, the sources'.
        batch_size: By default, the sources'.
        batch_format: By default, the sources'.
    """

    sources: Mapping[str, LMDataModule] | Sequence[LMDataModule]
    weights: Mapping[str, float] | Sequence[float] | None = None
    _: KW_ONLY
    epoch_rows: Count | None = None
    seq_len: int | None = None  # type: ignore[assignment]
    batch_size: int | None = None  # type: ignore[assignment]
    batch_format: Literal["hf", "xy"] | None = None  # type: ignore[assignment]
    shuffle: bool | None = None  # type: ignore[assignment]
    add_eos: bool | None = None  # type: ignore[assignment]
    split_seed: int | None = None  # type: ignore[assignment]

    def _check_options(self) -> None:
        if type(self).documents is not LMDataModule.documents:
            raise UserError("A mixture has no documents of its own. Override those of a source.")
        vars(self)["sources"] = self._kept_sources()
        self._merged = {
            name: self._merge(name, data) for name, data in _named(self.sources).items()
        }
        merged, values = self._merged.values(), vars(self)
        for option in ("seq_len", "batch_format", "batch_size"):
            if self._passed.get(option) is None:
                values[option] = self._common(option)
        for option, default in _ONCE_DEFAULTS.items():
            values[option] = default if values[option] is None else values[option]
        values["num_workers"] = self._passed.get("num_workers", max(m.num_workers for m in merged))
        sizes = [options.eval_batch_size for options in merged if options.eval_batch_size]
        values["eval_batch_size"] = self.eval_batch_size or min(sizes, default=None)
        super()._check_options()
        checked_weights(plain(self.weights), list(self._merged))
        if self.epoch_rows is not None:
            values["epoch_rows"] = whole_number("epoch_rows", self.epoch_rows)
        self._seen = self._stamp()

    def _check_stage_weights(self, number: int, weights: Any) -> None:
        try:
            checked_weights(weights, list(self._merged))
        except UserError as error:
            raise UserError(f"In stage {number}, {error}") from None

    @property
    def _feed(self) -> MixedFeed:
        if self._seen != self._stamp():
            self._apply_change("weights, or an option of a source,")
            self._check_options()
            self._save_argument("weights", self.weights)
            self._save_argument("sources", self.sources)
        if not isinstance(self._made_feed, MixedFeed):
            feeds = {
                name: source._corpus_feed(self._merged[name], self)
                for name, source in _named(self.sources).items()
            }
            weights = checked_weights(plain(self.weights), list(feeds))
            self._made_feed = MixedFeed(feeds, weights, self.epoch_rows, bool(self.stages))
        return self._made_feed

    @property
    def _named_tokenizer(self) -> Any:
        return next(filter(None, (options.tokenizer for options in self._merged.values())), None)

    @property
    def _watched_sources(self) -> frozenset[str]:
        """Those that are only evaluated, since they never have a weight."""
        stages = filled_in(self.stages, self.seq_len or 0, None) if self.stages else [self]
        names = list(self._merged)
        given = [
            checked_weights(plain(self.weights if one.weights is None else one.weights), names)
            for one in stages
        ]
        return frozenset(name for name in names if all(w and not w[name] for w in given))

    def _stamp(self) -> object:
        """It changes with an edit in place, which no assignment announces."""
        return plain(self.weights), {n: (dm, dm._edits) for n, dm in _named(self.sources).items()}

    def _kept_sources(self) -> Any:
        """As DataModules, where a checkpoint gave their descriptions."""
        named = _named(self.sources)
        return named if isinstance(self.sources, Mapping) else list(named.values())

    def _merge(self, name: str, source: LMDataModule) -> Options:
        for option in ("skip_steps", "stages", "token_weighted", "with_origin"):
            if getattr(source, option):
                raise UserError(
                    f'Source "{name}" has {option}. Give that to the MixtureDM instead.'
                )
        if isinstance(source, MixtureDM):
            raise UserError(f'Source "{name}" is a mixture. Pass its sources instead.')
        # An export's own options are in its bucket.
        vars(source)["_mixtures_storage_options"] = self.storage_options
        ours, theirs = self._options(), source._options()
        if ours.transform is not None:
            if "transform" not in source._fields:
                raise UserError(
                    f'Source "{name}" has no text for transform=. Pass it to the other sources.'
                )
            vars(theirs)["transform_key"] = ours.cache_key
        elif ours.cache_key is not None:
            raise UserError(
                "A mixture's cache_key= stands for its transform=, and it has none. Give each "
                "source its own key."
            )
        is_old = self._is_spelled_out and all(
            self._passed.get(o) is not None for o in _ONCE_DEFAULTS
        )
        for option in self._passed.keys() & Options.__annotations__.keys() - _MIXTURE_ONLY:
            value, own = getattr(ours, option), getattr(theirs, option)
            if value is None or (is_old and value == _ONCE_DEFAULTS.get(option)):
                continue
            # Version 0.1 spelled out this default too.
            is_default = option == "tokenizer" and source._is_spelled_out and own == GPT2
            if source._passed.get(option) is not None and not is_default and _differ(value, own):
                value, own = (getattr(one, "name", one) for one in (value, own))
                if option == "storage_options":
                    value, own = "another", "one thing"
                raise UserError(
                    f'{option} is {own} for source "{name}" and {value} for the mixture. Give it '
                    "in one place."
                )
            setattr(theirs, option, value)
        theirs._check_options()
        return theirs

    def _common(self, option: str) -> Any:
        values = {name: getattr(options, option) for name, options in self._merged.items()}
        if len(set(values.values())) > 1:
            found = ", ".join(f"{name}: {value}" for name, value in values.items())
            raise UserError(f"The sources differ in {option} ({found}). Give them all the same.")
        return next(iter(values.values()))


def _differ(value: object, other: object) -> bool:
    if isinstance(value, Tokenizer) and isinstance(other, Tokenizer):
        return value.digest != other.digest
    return value != other and (callable(value) or plain(value) != plain(other))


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
