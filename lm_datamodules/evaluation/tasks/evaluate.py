"""Benchmark tasks, with no Trainer or during a run."""

import logging
import os
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer

from ...errors import UserError, whole_number
from ...loading.ranks import tell
from ...model.models import LogitsFn, Model
from ...tokenization import Tokenizer, TokenizerLike
from ..callback import ScoringCallback
from ..protocols import window_length
from ..scorer import Scorer, scorer_for
from .harness import Task, load_tasks
from .requests import requests_of, tokenized
from .result import BITS, TaskResult, TaskResults, grade_group, grade_task
from .trees import Forest, RequestScorer

# The harness's, for a model that states no context.
_SEQ_LEN = 2048
# Of a metric's keys in the logs.
_ENDINGS = "", "_stderr", "_difference", "_difference_low", "_difference_high"


def evaluate_tasks(
    model: Model,
    tokenizer: TokenizerLike,
    tasks: str | Path | Sequence[str | Path],
    num_fewshot: int | None = None,
    limit: int | None = None,
    *,
    seed: int = 0,
    seq_len: int | None = None,
    batch_tokens: int | None = None,
    logits_fn: LogitsFn | None = None,
    device: str | torch.device | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    reference: str | os.PathLike[str] | Model | None = None,
    reference_tokenizer: TokenizerLike | None = None,
    allow_other_tokenizer: bool = False,
) -> TaskResults:
    """Score a model on tasks of lm-evaluation-harness, and return a dict of results by task.

    The arguments that are not described here are those of `evaluate_perplexity`.

    Args:
        tasks: Names of the harness's tasks, groups or tags, or your own task's YAML file.
        num_fewshot: Examples before each question. None is the task's own number. A task whose
            YAML says 0 takes none.
        limit: Score only a sample of so many questions of each task.
        seed: Of that sample.
        seq_len: The most tokens that the model reads at once. None is its context, or else 2048.
        batch_tokens: Tokens in each forward pass. None is 2048 on a CPU, and 8192 elsewhere.
        reference: A second model to score on the same questions, for `difference`.
    """
    evaluation = TaskEvaluation(tasks, num_fewshot, limit, seed, seq_len, batch_tokens)
    scorer = scorer_for(
        model,
        tokenizer,
        cache_dir,
        reference,
        reference_tokenizer,
        seq_len=evaluation.seq_len,
        logits_fn=logits_fn,
        allow_other_tokenizer=allow_other_tokenizer,
        device=device,
    )
    evaluation.load(scorer.cache)
    return evaluation.run(scorer, evaluation.forests(scorer))


class TasksCallback(ScoringCallback):
    """Logs `tasks/<task>/<metric>`: the harness's metrics, and the right answers' `bits_per_byte`.

    It runs when `PerplexityCallback` does, and training goes on exactly as it would without it.
    It also logs `<metric>_stderr` and, with a reference, `<metric>_difference` and the ends of its
    interval. The arguments are those of `evaluate_tasks` and of `PerplexityCallback`.

    Attributes:
        results: The latest result for each task and group, by name.
    """

    def __init__(
        self,
        tasks: str | Path | Sequence[str | Path],
        num_fewshot: int | None = None,
        limit: int | None = None,
        *,
        seed: int = 0,
        seq_len: int | None = None,
        batch_tokens: int | None = None,
        prefix: str = "tasks",
        **options: Any,
    ) -> None:
        self._evaluation = TaskEvaluation(tasks, num_fewshot, limit, seed, seq_len, batch_tokens)
        super().__init__(seq_len=self._evaluation.seq_len, prefix=prefix, **options)
        self._forests: list[Forest] = []
        self.results = TaskResults()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Free the questions. The harness's tasks could not be sent to a spawned process."""
        super().teardown(trainer, pl_module, stage)
        self._forests, self._evaluation.tasks, self._evaluation.groups = [], {}, {}

    def prepare(self, datamodule: object) -> None:
        """Download, build and tokenize the requests. This takes no model and no Trainer."""
        self._evaluation.prepare(*self._tokenizer_and_cache(datamodule))

    def _keys(self) -> dict[str, bool]:
        asked = self._evaluation
        shown = asked.groups or asked.tasks
        metrics = {BITS, *(name for task in asked.tasks.values() for name in task.metric_names)}
        return {
            f"{self._prefix}/{name}/{metric}{end}": name in shown and metric + end == BITS
            for name in (*asked.specs, *asked.tasks, *asked.groups)
            for metric in metrics
            for end in _ENDINGS
        }

    def _start_scoring(self, scorer: Scorer, datamodule: object) -> None:
        self._evaluation.load(scorer.cache)
        self._forests = self._evaluation.forests(scorer)

    def _score(self, scorer: Scorer, max_batches: int | None) -> dict[str, float]:
        forests = self._evaluation.forests(scorer, max_batches) if max_batches else self._forests
        self.results = self._evaluation.run(scorer, forests)
        return {
            f"{self._prefix}/{name}/{metric}{end}": value
            for name, result in self.results.items()
            for end, values in zip(_ENDINGS, _figures(result), strict=True)
            for metric, value in values.items()
        }


def _figures(result: TaskResult) -> tuple[dict[str, float], ...]:
    low, high = (
        {name: ends[i] for name, ends in result.difference_interval.items()} for i in (0, 1)
    )
    return result.metrics, result.stderr, result.difference, low, high


class TaskEvaluation:
    """Which tasks to score, and which of their questions."""

    def __init__(
        self,
        tasks: str | Path | Sequence[str | Path],
        num_fewshot: int | None,
        limit: int | None,
        seed: int,
        seq_len: int | None,
        batch_tokens: int | None,
    ) -> None:
        listed = tasks if isinstance(tasks, list | tuple) else [tasks]
        if not listed or not all(isinstance(one, str | os.PathLike) for one in listed):
            raise UserError(f'tasks={tasks!r} is not valid. Pass names, as in ["hellaswag"].')
        self.specs = list(dict.fromkeys(map(str, listed)))
        self.shots = None if num_fewshot is None else whole_number("num_fewshot", num_fewshot, 0)
        self.limit = None if limit is None else whole_number("limit", limit)
        self.seed, self.seq_len = whole_number("seed", seed, 0), window_length(seq_len)
        self.batch_tokens = (
            None if batch_tokens is None else whole_number("batch_tokens", batch_tokens)
        )
        self.tasks: dict[str, Task] = {}
        self.groups: dict[str, Any] = {}

    def load(self, cache: Path) -> None:
        """Read the questions, or build them if they are not cached."""
        if self.tasks:
            return
        tasks: dict[str, Task] = {}
        for spec in self.specs:
            found, groups = load_tasks(spec, self.shots, cache)
            self.groups |= groups
            for name, task in found.items():
                if tasks.setdefault(name, task).key != task.key:
                    raise UserError(f'Two tasks are named "{name}". Rename one, or pass only one.')
        self.tasks = tasks

    def prepare(self, tokenizer: Tokenizer, cache: Path) -> None:
        """Fill the cache, for any context and any sample. This needs no model."""
        self.load(cache)
        for task in self.tasks.values():
            tokenized(task, tokenizer, cache)

    def forests(self, scorer: Scorer, limit: int | None = None) -> list[Forest]:
        """The requests of each task's sample, for this model."""
        seq_len, forests = self.seq_len or scorer.context or _SEQ_LEN, []
        for name, task in self.tasks.items():
            # A larger sample holds every smaller one. This generator's stream never changes.
            order = np.random.RandomState(self.seed).permutation(len(task.questions))
            indices = sorted(order[: self.limit][:limit].tolist())
            requests = requests_of(task, indices, scorer.tokenizer, scorer.cache, seq_len)
            forests.append(Forest(name, indices, requests, seq_len))
        return forests

    def run(self, scorer: Scorer, forests: list[Forest]) -> TaskResults:
        """Score and grade each task, and then each group."""
        runner, graded = RequestScorer(scorer, self.batch_tokens), {}
        with runner.running(forests):
            for one in forests:
                if not np.isfinite(scores := runner.score(one)).all():
                    tell(
                        f'A model gave scores that are not finite on "{one.name}", so its metrics '
                        "mean nothing. Check its weights, and avoid float16, which overflows.",
                        logging.WARNING,
                    )
                graded[one.name] = grade_task(self.tasks[one.name], one.questions, scores)
        common: dict[str, Any] = scorer.provenance() | {"limit": self.limit, "seed": self.seed}
        common |= {"seq_len": forests[0].seq_len, "shares_contexts": runner.shares_contexts}
        common["versions"]["lm_eval"] = version("lm_eval")
        results = TaskResults()
        for name in (*self.groups, *self.tasks):
            if (group := self.groups.get(name)) is None:
                tasks, figures = [self.tasks[name]], graded[name]
                metadata = tasks[0].original.config.metadata
            else:
                tasks = [self.tasks[task.task_name] for task in group.get_all_tasks()]
                figures, metadata = grade_group(group, graded), group.metadata
            shots, own = {task.num_fewshot for task in tasks}, (metadata or {}).get("version")
            results[name] = TaskResult(
                task=name,
                total_questions=sum(len(task.questions) for task in tasks),
                num_fewshot=shots.pop() if len(shots) == 1 else None,
                task_version=None if own is None else str(own),
                **figures.fields(),
                **common,
            )
        return results
