"""What the commands that score share: finding models and their tokenizers, and taking turns."""

import gc
import traceback
from abc import ABC, abstractmethod
from argparse import ArgumentParser, Namespace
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
from ..loading.serialization import deserialize
from ..loading.state import DataState
from ..model.checkpoints import checkpoint_at
from ..model.networks import load_model
from ..model.pretrained import revision_folder
from ..model.vocabulary import other_meaning
from ..reporting import log
from ..storage import NOT_SAVED
from ..tokenization import Tokenizer, load_tokenizer
from .perplexity_report import Report

_TOKENIZER_ARGUMENTS = ("tokenizer", "bos_token", "eos_token", "pad_token", "special_tokens")
_DTYPES = ("float32", "bfloat16", "float16")
_NEEDS = {
    "protocol": "text",
    "group_by": "text",
    "reference_device": "reference",
    "reference_dtype": "reference",
}


def add_model_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "models",
        nargs="+",
        metavar="MODEL",
        help="A Hub name, name@revision, a folder or a CausalLM checkpoint.",
    )
    add("--reference", metavar="MODEL", help="Compare each model with this one.")
    add("--reference_device", help="By default that of the models.")
    add("--reference_dtype", choices=_DTYPES, help="By default that of the models.")
    add("--json", metavar="FILE", help="Also save every field of the results here.")
    add("--tokenizer", help="By default the model's own or, for a checkpoint, its DataModule's.")
    add(
        "--allow_other_tokenizer",
        action="store_true",
        help="Take a --tokenizer that gives the model's ids other meanings.",
    )
    add("--device", help="Such as cpu or cuda:1. By default a GPU, if there is one.")
    add("--dtype", choices=_DTYPES, default=_DTYPES[0], help="Of the weights (default: float32).")
    add("--cache_dir", help="By default $LM_DATAMODULES_CACHE, or else the user's cache folder.")


class ScoringRun(ABC):
    """Scores the models in turn. All that can fail without the weights does so before they load."""

    def __init__(
        self, args: Namespace, evaluation: Any, report: Report, options: dict[str, Any]
    ) -> None:
        for flag, needed in _NEEDS.items():
            if getattr(args, flag, None) and not getattr(args, needed):
                raise UserError(f"--{flag} applies only to --{needed}. Pass that too, or neither.")
        for name, count in Counter(args.models).items():
            if count > 1:
                raise UserError(f"{name} is given {count} times. Name each model once.")
        self._args, self._evaluation, self._report = args, evaluation, report
        self._options = options | {"cache_dir": args.cache_dir}
        # With no --tokenizer, each model is scored with the one that it was trained with.
        self._options["allow_other_tokenizer"] = args.allow_other_tokenizer or not args.tokenizer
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

    def _score(self, name: str) -> Any:
        results = self._evaluate(*self._load(name, self._args.dtype, self._device))
        # A network does not know which checkpoint, adapter or revision it came from.
        names = {"model": name, "reference": self._args.reference}
        return type(results)({key: replace(value, **names) for key, value in results.items()})

    @abstractmethod
    def _evaluate(self, model: nn.Module, tokenizer: Tokenizer) -> Any:
        """The results by name, with `_options` as the keywords."""

    @abstractmethod
    def _not_finite(self, name: str, results: Any) -> list[str]:
        """What to say of scores that mean nothing."""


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


def _tokenizer_for(name: str, given: str | None, allow_other: bool) -> Tokenizer:
    """The one given, or else the one that the model was trained with."""
    checkpoint, folder = checkpoint_at(name), revision_folder(name)

    def own() -> Tokenizer:
        if checkpoint is not None:
            return _saved_tokenizer(*saved_data(checkpoint))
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


def saved_data(checkpoint: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    """The class and the arguments of the DataModule, which files its state under its class."""
    kinds = (key for key, value in checkpoint.items() if DataState.is_one(value))
    return next(kinds, ""), checkpoint.get("datamodule_hyper_parameters", {})


def saved_sources(arguments: Mapping[str, Any]) -> list[tuple[str, dict[str, Any]]]:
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
    if sources := saved_sources(arguments):
        # A mixture's keywords apply to its sources, which all have the same tokenizer or none.
        shared = {key: arguments[key] for key in _TOKENIZER_ARGUMENTS if arguments.get(key)}
        added = [own["special_tokens"] for _, own in sources if own.get("special_tokens")]
        shared |= {"special_tokens": added[0]} if added else {}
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
