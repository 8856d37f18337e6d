"""Scoring the command's models in turn, with one in memory at a time beside the reference."""

import gc
import math
import traceback
from argparse import Namespace
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..cache import cache_root
from ..errors import UserError, first_line
from ..evaluation.c4 import was_trained_on_c4
from ..evaluation.evaluate import evaluate_perplexity
from ..evaluation.evaluation import Evaluation
from ..evaluation.result import PerplexityResults
from ..evaluation.slices import DEFAULT_SLICES, Slice
from ..model.checkpoints import read_checkpoint
from ..reporting import log
from .perplexity_model import ModelSource, choose_device
from .perplexity_report import Report

_READING = ("text_column", "quoting", "protocol", "group_by")
_OPTIONS = ("seq_len", "max_windows", "stride", "batch_size", "start_with_bos")


class Run:
    """All that can fail without the weights does so before they load."""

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
        self._device = choose_device(args.device)
        if args.reference:
            self._options |= self._load_reference()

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

    def _load_reference(self) -> dict[str, Any]:
        args, device = self._args, self._device
        if args.reference_device:
            device = choose_device(args.reference_device, "--reference_device")
        source = ModelSource(args.reference)
        tokenizer = source.tokenizer(args.tokenizer, args.allow_other_tokenizer)
        self._evaluation.prepare(tokenizer, cache_root(args.cache_dir))
        network = source.load(args.reference_dtype or args.dtype).to(device)
        return {"reference": network, "reference_tokenizer": tokenizer}

    def _score(self, name: str) -> PerplexityResults:
        args = self._args
        source = ModelSource(name)
        tokenizer = source.tokenizer(args.tokenizer, args.allow_other_tokenizer)
        self._evaluation.prepare(tokenizer, cache_root(args.cache_dir))
        model = source.load(args.dtype).to(self._device)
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


def _is_trained_on_c4(name: str) -> bool:
    with suppress(UserError):  # It is no checkpoint, or its turn will say what is wrong with it.
        return was_trained_on_c4(read_checkpoint(Path(name).expanduser()))
    return False
