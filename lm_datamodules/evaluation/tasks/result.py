"""A task's metrics, with what is needed to repeat them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from ..breakdown import Estimate, clustered_mean
from ..result import Results, table
from ..windows import Floats
from .harness import Task

BITS = "bits_per_byte"


@dataclass(frozen=True)
class QuestionScore:
    """One question: each choice's score, the `gold` choice, and the metrics that are numbers.

    `index` is the harness's `doc_id`.
    """

    index: int
    gold: int | None
    loglikelihoods: list[float]
    is_greedy: list[bool]
    metrics: dict[str, float]


@dataclass(frozen=True)
class TaskResult:
    """One task's or group's score. `print` shows it as a table.

    Attributes:
        task: Its name.
        metrics: The harness's, such as `acc_norm`, and the `bits_per_byte` of the right answers.
        stderr: The standard error of each metric that is a mean over questions.
        difference: Each metric less the reference's. Empty with no reference.
        difference_interval: `[low, high]`, its 95% interval, paired by question, for the means.
        questions: How many were scored.
        total_questions: How many there are. With more than were scored, those are a sample.
        num_fewshot: Examples before each question. None for a group whose tasks differ.
        task_version: From its YAML.
        limit: As it was asked for.
        seed: Of the sample.
        seq_len: The most tokens that the model read at once.
        by_question: Each question's scores. Empty for a group.
        shares_contexts: Whether the model let shared tokens be computed once.
        model: Where the model came from, or its class.
        reference: The same for the reference.
        tokenizer: The tokenizer's name.
        precision: The types of the model's weights, and any autocast.
        device: The kind of device that the model ran on.
        versions: Of this package, PyTorch, Transformers and `lm_eval`.
    """

    task: str
    metrics: dict[str, float]
    stderr: dict[str, float]
    difference: dict[str, float]
    difference_interval: dict[str, list[float]]
    questions: int
    total_questions: int
    num_fewshot: int | None
    task_version: str | None
    limit: int | None
    seed: int
    seq_len: int
    by_question: list[QuestionScore] = field(repr=False)
    # Equal scores are equal results, whatever made them.
    shares_contexts: bool = field(compare=False)
    model: str = field(compare=False)
    reference: str | None = field(compare=False)
    tokenizer: str = field(compare=False)
    precision: str | None = field(compare=False)
    device: str = field(compare=False)
    versions: dict[str, str] = field(compare=False)

    def __str__(self) -> str:
        return str(TaskResults({self.task: self}))


class TaskResults(Results[TaskResult]):
    """A dict of results by task and by group. `print` shows it as a table."""

    def __str__(self) -> str:
        return table(list(self._rows()))

    def _rows(self) -> Iterator[dict[str, Any]]:
        for one in self.values():
            whole = f" of {one.total_questions:,}" if one.questions < one.total_questions else ""
            shown = {"task": one.task, "shots": one.num_fewshot}
            shown["questions"] = f"{one.questions:,}{whole}"
            for name, value in one.metrics.items():
                columns = ("stderr", "difference", "difference_interval")
                others = {column: getattr(one, column).get(name) for column in columns}
                yield shown | {"metric": name, "value": value} | others


class Graded(NamedTuple):
    """A task's or a group's figures. `nats` is `[models, questions]`, of the right answers."""

    metrics: dict[str, Estimate]
    differences: dict[str, Estimate]
    nats: Floats
    sizes: Floats
    by_question: list[QuestionScore]

    def fields(self) -> dict[str, Any]:
        """By the names that a result has for them."""
        metrics, differences = dict(self.metrics), dict(self.differences)
        if (known := self.sizes > 0).any():
            bits, sizes = self.nats[:, known] / math.log(2), self.sizes[known]
            metrics[BITS] = _mean(bits[0], sizes)
            for other in bits[1:]:
                differences[BITS] = _mean(bits[0] - other, sizes)
        return {
            "metrics": {name: one.mean for name, one in metrics.items()},
            "stderr": {name: e.stderr for name, e in metrics.items() if e.stderr is not None},
            "difference": {name: one.mean for name, one in differences.items()},
            "difference_interval": {n: e.interval for n, e in differences.items() if e.interval},
            "questions": len(self.sizes),
            "by_question": self.by_question,
        }


def grade_task(task: Task, indices: Sequence[int], scores: Floats) -> Graded:
    """From what `RequestScorer.score` gave for the requests of these questions."""
    questions = [task.questions[index] for index in indices]
    bounds = np.cumsum([0, *(len(question.continuations) for question in questions)])
    answers = [
        [[(ll, not misses) for ll, misses in part.tolist()] for part in np.split(one, bounds[1:-1])]
        for one in scores
    ]
    values = [task.grade(indices, answer) for answer in answers]
    metrics, differences = {}, {}
    for name in dict.fromkeys(name for one in values[0] for name in one):
        own, *others = ([one[name] for one in model if name in one] for model in values)
        if (aggregate := task.aggregation(name)) is None:
            metrics[name] = _mean(own)
            for other in others:
                differences[name] = _mean(np.subtract(own, other, dtype=float))
        else:
            metrics[name] = Estimate(mean := _aggregated(aggregate, own))
            for other in others:
                differences[name] = Estimate(mean - _aggregated(aggregate, other))
    golds = bounds[:-1] + [question.gold or 0 for question in questions]
    sizes = [0 if q.gold is None else len(q.requests()[q.gold][1].encode()) for q in questions]
    by_question = [
        QuestionScore(
            index,
            question.gold,
            [loglikelihood for loglikelihood, _ in answer],
            [is_greedy for _, is_greedy in answer],
            {name: float(value) for name, value in own.items() if isinstance(value, Real)},
        )
        for index, question, answer, own in zip(
            indices, questions, answers[0], values[0], strict=True
        )
    ]
    return Graded(metrics, differences, -scores[:, golds, 0], np.array(sizes), by_question)


def grade_group(group: Any, graded: Mapping[str, Graded]) -> Graded:
    """The harness's aggregates of a group's tasks, and the bits per byte of all their answers."""
    parts = {task.task_name: graded[task.task_name] for task in group.get_all_tasks()}

    def aggregated(kind: str) -> dict[str, Estimate]:
        given: dict[str, Any] = {name: {"sample_len": len(p.sizes)} for name, p in parts.items()}
        keys = {}
        for task, part in parts.items():
            for name, (mean, stderr, _) in getattr(part, kind).items():
                key = name if "," in name else f"{name},none"
                keys[name] = key, key.replace(",", "_stderr,")
                given[task] |= zip(
                    keys[name], (mean, "N/A" if stderr is None else stderr), strict=True
                )
        found = group.aggregate(given) if keys else {}
        return {n: _normal(found[key], found[e]) for n, (key, e) in keys.items() if key in found}

    nats = np.concatenate([part.nats for part in parts.values()], 1)
    sizes = np.concatenate([part.sizes for part in parts.values()])
    return Graded(aggregated("metrics"), aggregated("differences"), nats, sizes, [])


def _mean(totals: Any, counts: Any = None) -> Estimate:
    counts = np.ones(len(totals), np.int64) if counts is None else counts
    with np.errstate(invalid="ignore"):  # The caller says what is wrong.
        return clustered_mean(np.asarray(totals, float), counts, np.arange(len(totals)))


def _aggregated(aggregate: Any, values: list[Any]) -> float:
    try:
        return float(aggregate(values))
    except OverflowError:  # The perplexity of a model that has diverged must not end its run.
        return math.inf


def _normal(mean: float, stderr: float | str) -> Estimate:
    if isinstance(stderr, str):
        return Estimate(float(mean))
    margin = NormalDist().inv_cdf(0.975) * (stderr := float(stderr))
    return Estimate(float(mean), stderr, [mean - margin, mean + margin])
