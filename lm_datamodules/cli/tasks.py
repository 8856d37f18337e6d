"""`lm-datamodules tasks`: score and compare models on tasks of lm-evaluation-harness."""

import math
from argparse import ArgumentParser, Namespace

from torch import nn

from ..evaluation.result import table
from ..evaluation.tasks.evaluate import TaskEvaluation, evaluate_tasks
from ..evaluation.tasks.result import TaskResults
from ..tokenization import Tokenizer
from . import PROGRAM
from .perplexity_report import Report
from .scoring import ScoringRun, add_model_arguments

_OPTIONS = ("tasks", "num_fewshot", "limit", "seed", "seq_len", "batch_tokens")


def main(argv: list[str]) -> None:
    """Run the command."""
    parser = ArgumentParser(
        f"{PROGRAM} tasks", description="Print each model's metrics on each task."
    )
    add_model_arguments(parser)
    add = parser.add_argument
    add("--tasks", nargs="+", required=True, help="Tasks or groups of lm-eval, or YAML files.")
    add("--num_fewshot", type=int, help="Examples before each question. By default the task's.")
    add("--limit", type=int, help="Score only a sample of so many questions of each task.")
    add("--seed", type=int, default=0, help="Of that sample (default: 0).")
    add("--seq_len", type=int, help="By default the model's context.")
    add("--batch_tokens", type=int, help="Tokens in each forward pass.")
    parser.set_defaults(csv=None, markdown=None, plot=None, group_by=None)
    _Run(parser.parse_intermixed_args(argv)).score_all()


class _Run(ScoringRun):
    def __init__(self, args: Namespace) -> None:
        options = {name: getattr(args, name) for name in _OPTIONS}
        super().__init__(args, TaskEvaluation(**options), _Report(args), options)

    def _evaluate(self, model: nn.Module, tokenizer: Tokenizer) -> TaskResults:
        return evaluate_tasks(model, tokenizer, **self._options)

    def _not_finite(self, name: str, results: TaskResults) -> list[str]:
        return [
            f"{name} has no finite {metric} on {task}. Check the weights, and pass --dtype float32."
            for task, result in results.items()
            for metric, value in (*result.metrics.items(), *result.difference.items())
            if not math.isfinite(value)
        ]


class _Report(Report):
    def show(self) -> None:
        scores = self.scores.items()
        if rows := [{"model": name} | row for name, results in scores for row in results._rows()]:
            print(table(rows))
