"""`lm-datamodules perplexity`: score and compare models on standard slices or on your own text."""

import gc
import math
import traceback
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

import lm_datamodules

from ..cache import cache_root
from ..datamodule import LMDataModule
from ..errors import UserError, first_line
from ..evaluation.perplexity import Evaluation, evaluate_perplexity
from ..evaluation.result import PerplexityResults
from ..evaluation.slices import DEFAULT_SLICES, Slice
from ..loading.serialization import deserialize
from ..loading.state import DataState
from ..model.checkpoints import checkpoint_at
from ..model.networks import load_model
from ..model.pretrained import revision_folder
from ..model.vocabulary import other_meaning
from ..reporting import log
from ..storage import NOT_SAVED
from ..tokenization import Tokenizer, load_tokenizer
from . import PROGRAM
from .perplexity_report import Report

_READING = ("text_column", "quoting", "protocol", "group_by")
_OPTIONS = ("seq_len", "max_windows", "stride", "batch_size", "start_with_bos")
_TOKENIZER_ARGUMENTS = ("tokenizer", "bos_token", "eos_token", "pad_token")
_DTYPES = ("float32", "bfloat16", "float16")
_NEEDS = {
    "protocol": "text",
    "group_by": "text",
    "reference_device": "reference",
    "reference_dtype": "reference",
}


def main(argv: list[str]) -> None:
    """Run the command."""
    args = _parser().parse_intermixed_args(argv)
    for flag, needed in _NEEDS.items():
        if getattr(args, flag) and not getattr(args, needed):
            raise UserError(f"--{flag} applies only to --{needed}. Pass that too, or neither.")
    _Run(args).score_all()


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        f"{PROGRAM} perplexity", description="Print each model's perplexity on each slice."
    )
    add = parser.add_argument
    add(
        "models",
        nargs="+",
        metavar="MODEL",
        help="A Hub name, name@revision, a folder or a CausalLM checkpoint.",
    )
    add("--reference", metavar="MODEL", help="Compare each model with this one, token by token.")
    add("--reference_device", help="By default that of the models.")
    add("--reference_dtype", choices=_DTYPES, help="By default that of the models.")
    add(
        "--slices",
        nargs="+",
        default=[],
        metavar="NAME",
        help="Standard slices. With neither this nor --text: wikitext c4 pg19.",
    )
    add(
        "--text",
        nargs="+",
        default=[],
        metavar="PATH",
        help="Your own text: each file, folder or glob is a slice.",
    )
    add("--text_column", default="text", help="With --text, the field that holds the text.")
    add(
        "--quoting",
        action=BooleanOptionalAction,
        help="With --text, whether quotes in CSV and TSV files enclose fields.",
    )
    add("--protocol", metavar="NAME", help="With --text, cut it as this standard slice is cut.")
    add("--group_by", metavar="COLUMN", help="With --text, also score each value of this field.")
    add("--json", metavar="FILE", help="Also save every field of the results here.")
    add("--csv", metavar="FILE", help="Also save the table here, unrounded and with more columns.")
    add("--markdown", metavar="FILE", help="Also save the table here, as Markdown.")
    add("--plot", metavar="FILE", help="Draw the scores and the loss by position: png, svg or pdf.")
    add("--tokenizer", help="By default the model's own or, for a checkpoint, its DataModule's.")
    add(
        "--allow_other_tokenizer",
        action="store_true",
        help="Take a --tokenizer that gives the model's ids other meanings.",
    )
    add("--seq_len", type=int, help="By default the slice's, or the model's context if shorter.")
    add("--max_windows", type=int, help="Score only each slice's first so many windows.")
    add("--stride", type=int, help="Start a window every so many tokens, and score each once.")
    add("--batch_size", type=int, default=1, help="Windows in each forward pass (default: 1).")
    add("--start_with_bos", action="store_true", help="Start each window with an unscored BOS.")
    add("--device", help="Such as cpu or cuda:1. By default a GPU, if there is one.")
    add("--dtype", choices=_DTYPES, default=_DTYPES[0], help="Of the weights (default: float32).")
    add("--cache_dir", help="By default $LM_DATAMODULES_CACHE, or else the user's cache folder.")
    return parser


class _Run:
    """Scores the models in turn. All that can fail without the weights does so before they load."""

    def __init__(self, args: Namespace) -> None:
        self._args = args
        for name, count in Counter(args.models).items():
            if count > 1:
                raise UserError(f"{name} is given {count} times. Name each model once.")
        reading = {name: getattr(args, name) for name in _READING}
        own = [Slice(path, path=path, **reading) for path in args.text]
        self._options = {name: getattr(args, name) for name in _OPTIONS}
        self._evaluation = Evaluation([*args.slices, *own] or DEFAULT_SLICES, **self._options)
        if any(map(_is_trained_on_c4, filter(None, [*args.models, args.reference]))):
            self._evaluation = self._evaluation.held_out_from_c4()
        # With no --tokenizer, each model is scored with the one that it was trained with.
        self._options["allow_other_tokenizer"] = args.allow_other_tokenizer or not args.tokenizer
        self._report = Report(args)
        self._device = _choose_device(args.device)
        if args.reference:
            name, flag = args.reference_device or args.device, "--reference_device"
            dtype = args.reference_dtype or args.dtype
            network, tokenizer = self._load(args.reference, dtype, _choose_device(name, flag))
            self._options |= {"reference": network, "reference_tokenizer": tokenizer}

    def score_all(self) -> None:
        """A model that fails does not stop the others. The command then fails at the end."""
        models, failures = self._args.models, []
        try:
            for name in models:
                try:
                    self._report.scores[name] = results = self._score(name)
                except Exception as error:
                    if len(models) == 1:
                        raise
                    if not isinstance(error, UserError):
                        traceback.print_exc()
                    cause = str(error) if isinstance(error, UserError) else first_line(error)
                    failures.append(f"{name} was not scored: {cause}")
                    log.info("%s", failures[-1])
                else:
                    self._report.save()
                    failures += self._not_finite(name, results)
                if name != models[-1]:
                    gc.collect()  # Hooks and tracebacks hold a model in cycles.
                    torch.cuda.empty_cache()
        finally:
            self._report.show()
        if failures:
            raise UserError("\n".join(failures))

    def _load(self, name: str, dtype: str, device: torch.device) -> tuple[nn.Module, Tokenizer]:
        tokenizer = _tokenizer_for(name, self._args.tokenizer, self._args.allow_other_tokenizer)
        self._evaluation.prepare(tokenizer, cache_root(self._args.cache_dir))
        return load_model(name, getattr(torch, dtype)).to(device), tokenizer

    def _score(self, name: str) -> PerplexityResults:
        args = self._args
        model, tokenizer = self._load(name, args.dtype, self._device)
        results = evaluate_perplexity(
            model, tokenizer, self._evaluation.slices, cache_dir=args.cache_dir, **self._options
        )
        # A network does not know which checkpoint, adapter or revision it came from.
        names = {"model": name, "reference": args.reference}
        return PerplexityResults({key: replace(value, **names) for key, value in results.items()})

    def _not_finite(self, name: str, results: PerplexityResults) -> list[str]:
        fix = "Pass --dtype float32." if self._args.dtype != "float32" else "Check its weights."
        if failed := [key for key, result in results.items() if not math.isfinite(result.loss)]:
            return [f"{name} has no finite perplexity on {', '.join(failed)}. {fix}"]
        if any(math.isnan(result.loss_difference or 0) for result in results.values()):
            return [
                f"{self._args.reference} has no finite perplexity. Check its weights, and pass "
                "--reference_dtype float32."
            ]
        return []


def _choose_device(name: str | None, flag: str = "--device") -> torch.device:
    """The named device, if it works here, or else a GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise UserError(
            f"{flag} {name} cannot be used ({first_line(error)[:200]}). Pass one that this "
            "machine has, such as cpu."
        ) from error


def _is_trained_on_c4(name: str) -> bool:
    with suppress(UserError):  # Its turn will say what is wrong with it.
        if (checkpoint := checkpoint_at(name)) is not None:
            kind, arguments = _saved_data(checkpoint)
            return "C4DM" in [kind, *(kind for kind, _ in _sources(arguments))]
    return False


def _tokenizer_for(name: str, given: str | None, allow_other: bool) -> Tokenizer:
    """The one given, or else the one that the model was trained with."""
    checkpoint, folder = checkpoint_at(name), revision_folder(name)

    def own() -> Tokenizer:
        if checkpoint is not None:
            return _saved_tokenizer(*_saved_data(checkpoint))
        tokenizer = load_tokenizer(folder or name)
        tokenizer.name = name if folder else tokenizer.name
        return tokenizer

    if given is None:
        try:
            return own()
        except UserError as error:
            raise UserError(
                f"Could not find the tokenizer of {name} ({first_line(error.__cause__ or error)}). "
                "Check the name, or pass --tokenizer."
            ) from error
    tokenizer, conflict = load_tokenizer(given), None
    with suppress(Exception):  # One is often given because the saved one cannot be had.
        conflict = None if allow_other else other_meaning(tokenizer, own())
    if conflict:
        raise UserError(
            f"--tokenizer {given} is not the one that {name} was trained with: {conflict}. Leave "
            "it out or, if that is on purpose, add --allow_other_tokenizer."
        )
    return tokenizer


def _saved_data(checkpoint: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    """The class and the arguments of the DataModule, which files its state under its class."""
    kinds = (key for key, value in checkpoint.items() if DataState.is_one(value))
    return next(kinds, ""), checkpoint.get("datamodule_hyper_parameters", {})


def _sources(arguments: Mapping[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """The same for each source of a mixture."""
    sources = arguments.get("sources") or ()
    return [
        (source["class_path"].rpartition(".")[2], source["init_args"])
        for source in (sources.values() if isinstance(sources, Mapping) else sources)
        if isinstance(source, Mapping)
    ]


def _saved_tokenizer(class_name: str, arguments: Mapping[str, Any]) -> Tokenizer:
    """The tokenizer of the DataModule that was made with these arguments."""
    spec, *tokens = map(arguments.get, _TOKENIZER_ARGUMENTS)
    if sources := _sources(arguments):
        # A mixture's keywords apply to its sources, which all have the same tokenizer or none.
        shared = {key: arguments[key] for key in _TOKENIZER_ARGUMENTS if arguments.get(key)}
        kind, own = max(
            sources, key=lambda one: (bool(one[1].get("tokenizer")), bool(_default_of(one[0])))
        )
        return _saved_tokenizer(kind, own | shared)
    spec = spec or _default_of(class_name)
    if spec is None or spec == NOT_SAVED:
        raise UserError("the checkpoint names none")
    if spec != "char":
        return load_tokenizer(spec, *tokens)
    # The alphabet is the corpus's, so this takes the DataModule.
    if not hasattr(lm_datamodules, class_name):
        raise UserError('"char" needs the DataModule, which the checkpoint does not describe')
    settings = {key: value for key, value in arguments.items() if not key.startswith("_")}
    saved = {"class_path": class_name, "init_args": settings}
    return deserialize("The DataModule", saved, LMDataModule)._tokenizer


def _default_of(class_name: str) -> str | None:
    """The tokenizer that one of our DataModules takes if none is passed."""
    return getattr(getattr(lm_datamodules, class_name, None), "_usual_tokenizer", None)
