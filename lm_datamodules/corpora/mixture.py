"""A weighted mixture of corpora."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Any, Self

from ..datamodule import LMDataModule
from ..errors import UserError, whole_number
from ..loading.mixture import Mixture
from ..loading.options import KEYWORDS, Options
from ..loading.order import checked_weights
from ..loading.serialization import deserialize, serialize
from ..model.checkpoints import read_checkpoint, state_in
from ..tokenization import Tokenizer

# These are about the run. A source must not have them.
_RUN_ONLY = ("skip_steps", "stages", "token_weighted", "with_origin")
# These are not handed to the sources. On a source, `cache_key` may name the dataset.
_NOT_SHARED = (
    *(*_RUN_ONLY, "batch_size", "eval_batch_size", "num_workers", "seed", "on_data_change"),
    *("allow_other_tokenizer", "cache_key", "filters"),
)


class MixtureDM(LMDataModule):
    """Rows from several corpora, in exact proportion over any part of the run.

    The sources must share a tokenizer, `seq_len` and `batch_format`. A keyword given here applies
    to every source, and it is an error to give a source another value for it. A source that runs
    out starts a new pass.

    Args:
        sources: DataModules by name, or a list of them. Metrics and checkpoints use the names.
        weights: Each source's share of the tokens, padding aside, by name or in order. By default,
            its size. A source with no weight is only evaluated.
        epoch_rows: The length of an epoch. By default, the rows of all sources with a share.
        batch_size: Rows in a training batch, per device. By default, the sources'.
        num_workers: Loader processes. By default, the most that a source asks for.
        options: The keywords of `LMDataModule`.
    """

    def __init__(
        self,
        sources: Mapping[str, LMDataModule] | Sequence[LMDataModule],
        weights: Mapping[str, float] | Sequence[float] | None = None,
        *,
        epoch_rows: int | float | None = None,
        batch_size: int | None = None,
        num_workers: int | None = None,
        **options: Any,
    ) -> None:
        self.sources, self.weights, self.epoch_rows = sources, weights, epoch_rows
        super().__init__(batch_size=batch_size, num_workers=num_workers, **options)  # type: ignore[arg-type]

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """The mixture that a checkpoint was trained on. `kwargs` replace the saved arguments."""
        if isinstance(checkpoint_path, str | Path) and Path(checkpoint_path).is_file():
            checkpoint = read_checkpoint(Path(checkpoint_path))
            kwargs = (
                migrated(checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {}), checkpoint) | kwargs
            )
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    def _configure(self) -> None:
        # As DataModules, where a checkpoint gave their descriptions.
        named = _named(self.sources)
        vars(self)["sources"] = named if isinstance(self.sources, Mapping) else [*named.values()]
        self._merged = {name: self._merge(name, source) for name, source in named.items()}
        super()._configure()
        self._exact_weights()
        if self.epoch_rows is not None:
            vars(self)["epoch_rows"] = whole_number("epoch_rows", self.epoch_rows)
        self._seen = self._stamp()

    def _check_weights(self, weights: Any, whose: str) -> None:
        try:
            checked_weights(weights, [*self._merged], is_past=True)
        except UserError as error:
            raise UserError(f"In {whose.lower()}, {error}") from None

    def _defaults_for(self, chosen: Mapping[str, Any]) -> Mapping[str, Any]:
        merged, defaults = self._merged.values(), {}
        for option in {"seq_len", "batch_format", "batch_size"} - chosen.keys():
            values = {name: getattr(options, option) for name, options in self._merged.items()}
            if len(set(values.values())) > 1:
                found = ", ".join(f"{name}: {value}" for name, value in values.items())
                raise UserError(
                    f"The sources differ in {option} ({found}). Give them all the same."
                )
            defaults[option] = next(iter(values.values()))
        sizes = [options.eval_batch_size for options in merged if options.eval_batch_size]
        defaults["eval_batch_size"] = min(sizes, default=None)
        return defaults | {"num_workers": max(options.num_workers for options in merged)}

    @property
    def _mixture(self) -> Mixture:
        if self._seen != self._stamp():
            self._apply_change("weights, or an option of a source,")
            self._save_argument("weights", self.weights)
            self._save_argument("sources", self.sources)
        return super()._mixture

    def _make_mixture(self) -> Mixture:
        named = _named(self.sources).items()
        sources = {
            name: source._as_source(self._merged[name], self, name) for name, source in named
        }
        weights = self._exact_weights()
        return Mixture(sources, self._options, self._log, weights, int(self.epoch_rows or 0))

    @property
    def _named_tokenizer(self) -> Any:
        return next(filter(None, (options.tokenizer for options in self._merged.values())), None)

    def _exact_weights(self) -> dict[str, Fraction] | None:
        """With stages, the plan checks that those which are still to run name every source."""
        return checked_weights(serialize(self.weights), [*self._merged], bool(self._options.stages))

    @property
    def _special_tokens(self) -> Sequence[str] | None:
        return next(filter(None, (one.special_tokens for one in self._merged.values())), None)

    def _stamp(self) -> object:
        """It changes with an edit in place, which no assignment announces."""
        edits = {name: (source, source._edits) for name, source in _named(self.sources).items()}
        return serialize(self.weights), edits

    def _merge(self, name: str, source: LMDataModule) -> Options:
        """A source's options, with the keywords that the mixture was given."""
        if not name or isinstance(source, MixtureDM):
            problem = "is a mixture. Pass its sources instead" if name else "needs a name"
            raise UserError(f'Source "{name}" {problem}.')
        for option in filter(source._given.get, _RUN_ONLY):
            raise UserError(f'Source "{name}" has {option}. Give that to the MixtureDM instead.')
        if source._options.on_data_change not in ("error", self._given["on_data_change"]):
            raise UserError(f'Source "{name}" has on_data_change. Give that to the MixtureDM.')
        shared = {n: v for n, v in self._given.items() if v is not None and n not in _NOT_SHARED}
        for option, value in shared.items():
            if (own := source._given[option]) is not None and _differ(value, own):
                value, own = (getattr(one, "name", one) for one in (value, own))
                if option == "storage_options":
                    value, own = "another", "one thing"
                raise UserError(
                    f'{option} is {own} for source "{name}" and {value} for the mixture. Give it '
                    "in one place."
                )
        if "transform" in shared and "transform" in source._inapplicable:
            raise UserError(f'Source "{name}" has no text for transform=. Pass it to the others.')
        if "transform" not in shared and self._given["cache_key"] is not None:
            raise UserError(
                "A mixture's cache_key= stands for its transform=, and it has none. Give each "
                "source its own key."
            )
        options = source._resolve(source._given | shared)
        if "transform" in shared:
            options.transform_key = self._given["cache_key"]
        return options


def migrated(arguments: Mapping[str, Any], checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The changes that a mixture's arguments need if version 0.1 saved them with `checkpoint`.

    It spelled every default out, and those would now count as chosen.
    """
    state = state_in(checkpoint)
    if not (state and state.tokens_of_edition_1 and "sources" in arguments):
        return {}
    defaults: dict[str, Any] = {
        "drop_targetless_rows": False,
        "limit_by": "first",
        "num_workers": 0,
    }
    once = {"shuffle": True, "add_eos": True, "split_seed": 0}
    if all(arguments.get(name) is not None for name in once):
        defaults |= once
    changes: dict[str, Any] = {
        n: None for n, value in defaults.items() if arguments.get(n) == value
    }
    chosen = {n for n in KEYWORDS if {**arguments, **changes}.get(n) is not None} - {*_NOT_SHARED}

    def left_to_mixture(source: Any) -> Any:
        if not isinstance(source, Mapping):
            return source
        own = {n: None if n in chosen else value for n, value in source["init_args"].items()}
        return {**source, "init_args": own}

    if isinstance(sources := arguments["sources"], Mapping):
        changes["sources"] = {name: left_to_mixture(source) for name, source in sources.items()}
    elif isinstance(sources, list):
        changes["sources"] = [*map(left_to_mixture, sources)]
    return changes


def _differ(value: object, other: object) -> bool:
    if isinstance(value, Tokenizer) and isinstance(other, Tokenizer):
        return value.digest != other.digest
    return value != other and (callable(value) or serialize(value) != serialize(other))


def _named(sources: Any) -> dict[str, LMDataModule]:
    if not isinstance(sources, Mapping | Sequence) or isinstance(sources, str) or not sources:
        raise UserError(f"sources={sources!r} is not valid. Pass DataModules, in a dict or a list.")
    given = sources.values() if isinstance(sources, Mapping) else sources
    if any(isinstance(source, Mapping) for source in given):
        # A checkpoint names their classes, and only those that are imported can be found.
        for module in iter_modules([str(Path(__file__).parent)]):
            import_module(f".{module.name}", __package__)
    if isinstance(sources, Mapping):
        return {str(name): deserialize("sources", dm, LMDataModule) for name, dm in sources.items()}
    named: dict[str, LMDataModule] = {}
    for source in (deserialize("sources", dm, LMDataModule) for dm in sources):
        name = stem = type(source).__name__.removesuffix("DM").lower()
        for number in range(2, len(named) + 2):
            name = f"{stem}_{number}" if name in named else name
        named[name] = source
    return named
