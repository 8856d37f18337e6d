"""The keywords that every DataModule takes."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from ..errors import UserError, check_choice, check_flags, whole_number
from ..loading.batches import FORMATS
from ..loading.chunking import Chunking
from ..loading.stages import Stage, filled_in
from ..tokenization import TokenizerLike
from ..tokens.splits import parse_split
from .hparams import plain, revive
from .signature import generated_init

if TYPE_CHECKING:
    Count = int
else:
    # A command line checks values against the annotation, and YAML reads 1e9 as a float.
    Count = int | float

GPT2 = "openai-community/gpt2"
_TEXTS = ("bos_token", "eos_token", "pad_token", "text_column", "separator", "revision")
_FLAGS = ("shuffle", "add_eos", "drop_targetless_rows", "with_origin", "allow_other_tokenizer")
_OPTIONAL_FLAGS = ("add_bos", "quoting", "token_weighted")
_ADDING_KEYS = ("token_weighted", "with_origin")
_MINIMUMS = {"seq_len": 2, "batch_size": 1, "num_workers": 0, "split_seed": 0}
_OPTIONAL_MINIMUMS = {
    "seed": 0,
    "eval_batch_size": 1,
    "max_train_tokens": 1,
    "max_eval_tokens": 1,
    "max_eval_samples": 1,
}


@generated_init(kw_only=True, init=False)
class Options:
    """The keywords that every DataModule takes.

    Args:
        tokenizer: A Hub name, a folder, a tokenizer.json, a tokenizer object, "char" or "byte".
            By default, that of the pretrained model in the Trainer's module, or else GPT-2's.
        allow_other_tokenizer: Accept one that gives a pretrained model's ids other meanings.
        seq_len: Tokens in a row.
        batch_size: Rows in a training batch, per device.
        eval_batch_size: Rows in any other batch, per device. By default, `batch_size`.
        seed: Of the order. By default, the one given to `seed_everything`, or else 0.
        shuffle: Whether training rows come in a new order each pass.
        chunking: How tokens become rows. By default, `Packed()`.
        eval_chunking: The same for evaluation. By default, `chunking` without its randomness.
        drop_targetless_rows: For a run that version 0.1 began: keep the value that it had. In any
            other, rows with nothing to predict are always left out.
        batch_format: "hf" for a dict that `model(**batch)` takes, or "xy" for inputs and targets.
        add_bos: Whether a document starts with BOS. By default, if the tokenizer adds one.
        add_eos: Whether a document ends with EOS.
        bos_token: Replaces the tokenizer's.
        eos_token: Replaces the tokenizer's.
        pad_token: Replaces the tokenizer's. Without one, EOS pads.
        transform: A function from a record, a dict of all its columns, to the document's text, or
            to None to drop it.
        cache_key: Stands for `transform` in the cache, in place of its code. Change it when the
            function's results change.
        split: For a source with no validation split: the shares of train, validation and perhaps
            test, such as (0.9, 0.1), which is the default, or "0.8-0.1-0.1".
        split_seed: Of the hash that assigns documents to splits, and of `limit_by="sample"`.
        split_by: "document" assigns each by a hash of its text, and "position" cuts the tokens.
            By default, "position" for plain text and token files, and "document" for the rest.
        max_train_tokens: Stop reading, and downloading, the training text there. A split by
            position still tokenizes everything once, to find where validation starts.
        max_eval_tokens: The same for validation and test. By default 10 million for a split that
            is held out by document and for C4, and no limit for any other.
        limit_by: What those limits keep: the "first" tokens, or a "sample" of the whole split,
            drawn by `split_seed`. For a sample, all of the split is downloaded and tokenized once.
        max_eval_samples: Evaluate on a seeded sample of this many rows.
        stages: The run as a list of `Stage`s, each so many tokens long. They set the Trainer's
            accumulation and its last step.
        max_passes: Refuse stages that go through the text, or a mixture's source, more often.
        token_weighted: Add `num_items_in_batch` to training batches, by which to divide the sum of
            the losses so that every target of a step counts the same. By default, "hf" batches
            have it wherever they can differ in their number of targets.
        with_origin: Add each row's `source_index`, into `source_names`, and its `row_index` in
            that source to the batches.
        skip_steps: Pairs (first, stop). Step `first` takes the rows that step `stop` would have.
        on_data_change: What to do with a checkpoint of other data: "error", or "restart" the data
            in a new shuffle.
        num_workers: Loader processes. Reading a batch is faster than sending it through a pipe.
        storage_options: Credentials and settings for URLs, where the environment's will not do.
            Keys, tokens and headers are never saved.
        cache_dir: By default, $LM_DATAMODULES_CACHE, or else the user's cache folder.
    """

    tokenizer: TokenizerLike | None = None
    allow_other_tokenizer: bool = False
    seq_len: int = 1024
    batch_size: int = 8
    eval_batch_size: int | None = None
    seed: int | None = None
    shuffle: bool = True
    chunking: Chunking | None = None
    eval_chunking: Chunking | None = None
    drop_targetless_rows: bool = False
    batch_format: Literal["hf", "xy"] = "hf"
    add_bos: bool | None = None
    add_eos: bool = True
    bos_token: str | None = None
    eos_token: str | None = None
    pad_token: str | None = None
    transform: Callable[[dict[str, Any]], Any] | None = None
    cache_key: str | None = None
    split: str | Sequence[float] | None = None
    split_seed: int = 0
    split_by: Literal["document", "position"] | None = None
    max_train_tokens: Count | None = None
    max_eval_tokens: Count | None = None
    limit_by: Literal["first", "sample"] = "first"
    max_eval_samples: Count | None = None
    stages: Sequence[Stage] | None = None
    max_passes: float | None = None
    token_weighted: bool | None = None
    with_origin: bool = False
    skip_steps: Sequence[tuple[int, int]] = ()
    on_data_change: Literal["error", "restart"] = "error"
    num_workers: int = 0
    storage_options: Mapping[str, Any] | None = None
    cache_dir: str | os.PathLike[str] | None = None

    def _check_options(self) -> None:
        values = vars(self)
        for name, minimum in (_MINIMUMS | _OPTIONAL_MINIMUMS).items():
            if values[name] is not None or name in _MINIMUMS:
                values[name] = whole_number(name, values[name], minimum)
        check_flags(self, *_FLAGS)
        check_flags(self, *(name for name in _OPTIONAL_FLAGS if values.get(name) is not None))
        for name in _TEXTS:
            if not isinstance(values.get(name), str | None):
                raise UserError(f"{name}={values[name]!r} is not valid. Pass a string.")
        check_choice("batch_format", self.batch_format, FORMATS)
        for name in _ADDING_KEYS:
            if values[name] and self.batch_format != "hf":
                raise UserError(f'{name}=True adds a key to a batch. Pass batch_format="hf".')
        check_choice("on_data_change", self.on_data_change, ("error", "restart"))
        check_choice("limit_by", self.limit_by, ("first", "sample"))
        if self.split_by is not None:
            check_choice("split_by", self.split_by, ("document", "position"))
        if self.split is not None:
            parse_split(self.split)
        for name in ("chunking", "eval_chunking"):
            if values[name] is not None:
                values[name] = revive(name, values[name], Chunking)  # type: ignore[type-abstract]
        values["skip_steps"] = [_step_range(pair) for pair in self.skip_steps or ()]
        if not isinstance(self.storage_options, Mapping | None):
            raise UserError('storage_options= is not valid. Pass a dict, like {"region": "eu"}.')
        self._check_stages()
        passed = values.get("_passed", {})
        if (transform := passed.get("transform")) is not None and not callable(transform):
            raise UserError(f"transform={transform!r} is not valid. Pass a function.")
        if not isinstance(key := passed.get("cache_key"), str | None) or key == "":
            raise UserError(f'cache_key={key!r} is not valid. Pass text, like "news-v1".')

    def _check_stages(self) -> None:
        if (
            not isinstance(most := self.max_passes, int | float | None)
            or (most or 1) < 0
            or most == 0
        ):
            raise UserError(f"max_passes={most!r} is not valid. Pass a number above 0.")
        if self.stages is not None:
            given = plain(self.stages)
            if not given or not isinstance(given, list) or not all(map(_is_stage, given)):
                raise UserError(
                    f'stages={self.stages!r} is not valid. Pass a list like [Stage(tokens="1B")].'
                )
            vars(self)["stages"] = stages = tuple(Stage(**stage) for stage in given)
            for number, stage in enumerate(filled_in(stages, self.seq_len, None)):
                self._check_stage_weights(number, stage.weights)

    def _check_stage_weights(self, number: int, weights: Any) -> None:
        if weights is not None:
            raise UserError(f"Stage {number} has weights, which only a MixtureDM can use.")


def _is_stage(values: object) -> bool:
    return isinstance(values, dict) and {"tokens"} <= values.keys() <= Stage.__annotations__.keys()


def _step_range(pair: Any) -> tuple[int, int]:
    if not isinstance(pair, Sequence) or len(pair) != 2:
        raise UserError(f"skip_steps has {pair!r}. Pass a list of pairs, such as [(1200, 1300)].")
    first = whole_number("the first of skip_steps", pair[0], minimum=0)
    return first, whole_number("the stop of skip_steps", pair[1], minimum=first + 1)
