"""`lm-datamodules perplexity`: score and compare models on standard slices or on your own text."""

import math
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from contextlib import suppress

from torch import nn

from ..errors import UserError
from ..evaluation.perplexity import Evaluation, evaluate_perplexity
from ..evaluation.result import PerplexityResults
from ..evaluation.slices import DEFAULT_SLICES, Slice
from ..model.checkpoints import checkpoint_at
from ..tokenization import Tokenizer
from . import PROGRAM
from .perplexity_report import Report
from .scoring import ScoringRun, add_model_arguments, saved_data, saved_sources

_READING = ("text_column", "quoting", "protocol", "group_by")
_OPTIONS = ("seq_len", "max_windows", "stride", "batch_size", "start_with_bos")


def main(argv: list[str]) -> None:
    """Run the command."""
    args = _parser().parse_intermixed_args(argv)
    _Run(args).score_all()


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        f"{PROGRAM} perplexity", description="Print each model's perplexity on each slice."
    )
    add_model_arguments(parser)
    add = parser.add_argument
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
    add("--csv", metavar="FILE", help="Also save the table here, unrounded and with more columns.")
    add("--markdown", metavar="FILE", help="Also save the table here, as Markdown.")
    add("--plot", metavar="FILE", help="Draw the scores and the loss by position: png, svg or pdf.")
    add("--seq_len", type=int, help="By default the slice's, or the model's context if shorter.")
    add("--max_windows", type=int, help="Score only each slice's first so many windows.")
    add("--stride", type=int, help="Start a window every so many tokens, and score each once.")
    add("--batch_size", type=int, default=1, help="Windows in each forward pass (default: 1).")
    add("--start_with_bos", action="store_true", help="Start each window with an unscored BOS.")
    return parser


class _Run(ScoringRun):
    def __init__(self, args: Namespace) -> None:
        reading = {name: getattr(args, name) for name in _READING}
        own = [Slice(path, path=path, **reading) for path in args.text]
        options = {name: getattr(args, name) for name in _OPTIONS}
        evaluation = Evaluation([*args.slices, *own] or DEFAULT_SLICES, **options)
        if any(map(_is_trained_on_c4, filter(None, [*args.models, args.reference]))):
            evaluation = evaluation.held_out_from_c4()
        super().__init__(args, evaluation, Report(args), options)

    def _evaluate(self, model: nn.Module, tokenizer: Tokenizer) -> PerplexityResults:
        return evaluate_perplexity(model, tokenizer, self._evaluation.slices, **self._options)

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
    with suppress(UserError):  # Its turn will say what is wrong with it.
        if (checkpoint := checkpoint_at(name)) is not None:
            kind, arguments = saved_data(checkpoint)
            return "C4DM" in [kind, *(kind for kind, _ in saved_sources(arguments))]
    return False
