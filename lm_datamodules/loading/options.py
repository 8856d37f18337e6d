"""The keywords that every DataModule takes, with their defaults and checks.

`LMDataModule` documents them.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from ..errors import UserError, check_choice, check_flags, check_texts, whole_number
from ..tokens.splits import parse_split
from ..tokens.tokenized import Settings
from .batches import FORMATS
from .chunking import Chunking, Packed
from .filtering import Filter
from .serialization import deserialize, serialize
from .source_rows import Rewriting
from .stages import Stage, filled_in

_MINIMUMS = {
    **dict.fromkeys(("seed", "split_seed", "num_workers"), 0),
    **dict.fromkeys(("batch_size", "eval_batch_size", "max_eval_samples"), 1),
    **dict.fromkeys(("max_train_tokens", "max_eval_tokens"), 1),
    "seq_len": 2,
}
_FLAGS = (
    *("shuffle", "add_bos", "add_eos", "drop_targetless_rows"),
    *("token_weighted", "with_origin", "allow_other_tokenizer"),
)


@dataclass(kw_only=True)
class Options(Settings):
    """Those that decide the tokens are in `Settings`. These make rows of them, and serve those."""

    allow_other_tokenizer: bool = False
    seq_len: int = 1024
    batch_size: int = 8
    eval_batch_size: int | None = None
    seed: int | None = None
    shuffle: bool = True
    chunking: Chunking = Packed()
    eval_chunking: Chunking | None = None
    drop_targetless_rows: bool = False
    batch_format: str = "hf"
    filters: Sequence[Filter] = ()
    infill: Rewriting | None = None
    max_eval_samples: int | None = None
    stages: Sequence[Stage] | None = None
    max_passes: float | None = None
    token_weighted: bool | None = None
    with_origin: bool = False
    skip_steps: Sequence[tuple[int, int]] = ()
    on_data_change: str = "error"
    num_workers: int = 0

    def __post_init__(self) -> None:
        for name, minimum in _MINIMUMS.items():
            if (value := getattr(self, name)) is not None:
                setattr(self, name, whole_number(name, value, minimum))
        check_flags(self, *(name for name in _FLAGS if getattr(self, name) is not None))
        check_texts(self, "bos_token", "eos_token", "pad_token")
        if (added := self.special_tokens) is not None and not (
            isinstance(added, list | tuple) and all(isinstance(t, str) and t.strip() for t in added)
        ):
            raise UserError(
                f'special_tokens={added!r} is not valid. Pass a list, like ["<|im_end|>"].'
            )
        check_choice("batch_format", self.batch_format, FORMATS)
        check_choice("on_data_change", self.on_data_change, ("error", "restart"))
        check_choice("limit_by", self.limit_by, ("first", "sample"))
        if self.split_by is not None:
            check_choice("split_by", self.split_by, ("document", "position"))
        if self.split is not None:
            parse_split(self.split)
        for name in ("token_weighted", "with_origin"):
            if getattr(self, name) and self.batch_format != "hf":
                raise UserError(f'{name}=True adds a key to a batch. Pass batch_format="hf".')
        if not isinstance(self.storage_options, Mapping | None):
            raise UserError('storage_options= is not valid. Pass a dict, like {"region": "eu"}.')
        if self.transform is not None and not callable(self.transform):
            raise UserError(f"transform={self.transform!r} is not valid. Pass a function.")
        if not isinstance(key := self.cache_key, str | None) or key == "":
            raise UserError(f'cache_key={key!r} is not valid. Pass text, like "news-v1".')
        if (most := self.max_passes) is not None and not (isinstance(most, Real) and most > 0):
            raise UserError(f"max_passes={most!r} is not valid. Pass a number above 0.")
        self.chunking = deserialize("chunking", self.chunking, Chunking)
        evaluation = self.eval_chunking or self.chunking.for_evaluation()
        self.eval_chunking = deserialize("eval_chunking", evaluation, Chunking)
        if not isinstance(self.filters, Sequence) or isinstance(self.filters, str):
            raise UserError(f"filters={self.filters!r} is not valid. Pass a list.")
        self.filters = tuple(deserialize("filters", one, Filter) for one in self.filters)
        if self.infill is not None:
            self.infill = deserialize("infill", self.infill, Rewriting)
        self.skip_steps = [_step_range(pair) for pair in self.skip_steps]
        if self.stages is not None:
            self.stages = _checked_stages(self.stages)
            filled_in(self.stages, self.seq_len, None)
        both = self.chunking, self.eval_chunking
        self.needs_bos = any(getattr(chunking, "start_with_bos", False) for chunking in both)
        self.longest_record = self.seq_len + (self.batch_format == "xy")

    @property
    def run_seed(self) -> int:
        return int(os.environ.get("PL_GLOBAL_SEED", 0)) if self.seed is None else self.seed


KEYWORDS = tuple(field.name for field in fields(Options) if not field.metadata.get("derived"))


def _checked_stages(stages: object) -> tuple[Stage, ...]:
    given, known = serialize(stages), {field.name for field in fields(Stage)}
    are_stages = isinstance(given, list) and all(
        isinstance(one, dict) and {"tokens"} <= one.keys() <= known for one in given
    )
    if not (given and are_stages):
        raise UserError(f'stages={stages!r} is not valid. Pass a list like [Stage(tokens="1B")].')
    return tuple(Stage(**stage) for stage in given)


def _step_range(pair: Any) -> tuple[int, int]:
    if not isinstance(pair, Sequence) or len(pair) != 2:
        raise UserError(f"skip_steps has {pair!r}. Pass a list of pairs, such as [(1200, 1300)].")
    first = whole_number("the first of skip_steps", pair[0], minimum=0)
    return first, whole_number("the stop of skip_steps", pair[1], minimum=first + 1)
