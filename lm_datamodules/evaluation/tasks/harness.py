"""The harness's tasks: their questions, which are built once and cached, and their metrics."""

import glob
import inspect
import json
import os
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from ...cache import digest_of, make_cache_folder, read_json, write_json
from ...errors import UserError, first_line
from ...model.models import evaluating
from .names import manager_for

# The defaults of `lm_eval`: of Python's generator, and of every other.
_PYTHON_SEED, _SEED = 0, 1234


class Question(NamedTuple):
    """A document of a task, with a request for each continuation. `gold` is the right one."""

    doc: dict[str, Any]
    # One, if all continuations share it.
    contexts: list[str]
    continuations: list[str]
    gold: int | None

    def requests(self) -> list[tuple[str, str]]:
        """(context, continuation) pairs. Space that ends a context is scored, as in the harness."""
        contexts = self.contexts * (len(self.continuations) // len(self.contexts))
        return [
            (stem := context.rstrip() or context, context[len(stem) :] + continuation)
            for context, continuation in zip(contexts, self.continuations, strict=True)
        ]


@dataclass
class Task:
    """A task with its questions. `key` covers all that decides them."""

    name: str
    key: str
    num_fewshot: int
    questions: list[Question]
    original: Any

    @cached_property
    def metric_names(self) -> list[str]:
        """Those that grading gives, which a task's own code may not have declared."""
        return list(self.grade([0], [[(-1.0, False)] * len(self.questions[0].continuations)])[0])

    def grade(
        self, indices: Sequence[int], answers: Sequence[Sequence[tuple[float, bool]]]
    ) -> list[dict[str, Any]]:
        """Each question's metrics, from (log-likelihood, is greedy) for each of its requests."""
        task, docs = self.original, [self.questions[index].doc for index in indices]
        asked = [
            [SimpleNamespace(doc=doc, resps=[one], filtered_resps={}) for one in answer]
            for doc, answer in zip(docs, answers, strict=True)
        ]
        task._instances = [request for requests in asked for request in requests]
        task.apply_filters()
        return [
            {
                f"{metric},{kind}".removesuffix(",none"): value
                for kind in requests[0].filtered_resps
                for results in [[request.filtered_resps[kind] for request in requests]]
                for metric, value in task.process_results(doc, results).items()
            }
            for doc, requests in zip(docs, asked, strict=True)
        ]

    def aggregation(self, metric: str) -> Callable[[list[Any]], float] | None:
        """The harness's function from the questions' values to the task's. None for the mean."""
        from lm_eval.api.metrics import mean

        function = self.original.aggregation().get(metric.partition(",")[0])
        return None if function is mean else function


def load_tasks(
    spec: str, num_fewshot: int | None, cache: Path
) -> tuple[dict[str, Task], dict[str, Any]]:
    """The tasks and the groups that a name or a file stands for. Cached ones read no data."""
    cpu, folder = torch.device("cpu"), cache / "tasks"
    with evaluating(load_tasks, cpu):  # It puts the generators back.
        manager, known_as = manager_for(spec)
        from lm_eval.api.task import ConfigurableTask

        download, found = ConfigurableTask.download, {}

        def look_up(task: Any) -> tuple[str, Any]:
            if task not in found:
                _check_kind(task)
                key = _key_of(task, _shots(task, num_fewshot))
                found[task] = key, read_json(folder / f"{key}.json")
            return found[task]

        def download_if_new(task: Any, *args: Any, **kwargs: Any) -> None:
            if (saved := look_up(task)[1]) is None:
                download(task, *args, **kwargs)
            else:
                docs = _Docs(doc for doc, *_ in saved["questions"])
                task.test_docs = task.validation_docs = lambda: docs
                task.fewshot_docs = lambda: None

        # Some tasks shuffle their choices.
        random.seed(_PYTHON_SEED)
        np.random.seed(_SEED)
        torch.default_generator.manual_seed(_SEED)
        try:
            # A task downloads its data as it is made, and has no option not to.
            with patch.object(ConfigurableTask, "download", download_if_new):
                loaded = manager.load([known_as])
            tasks = {}
            for name, task in loaded["tasks"].items():
                (key, saved), shots = look_up(task), _shots(task, num_fewshot)
                rows = (saved or _build(task, shots, folder / f"{key}.json"))["questions"]
                tasks[name] = Task(name, key, shots, [Question(*row) for row in rows], task)
        except UserError:
            raise
        except Exception as error:  # A task runs its own templates and code.
            raise UserError(
                f'lm-eval could not build "{spec}" ({type(error).__name__}: {first_line(error)}). '
                "Check the task's YAML, and that its data can be reached."
            ) from error
    return tasks, loaded["groups"]


def answered(spec: str, cache: Path) -> list[str]:
    """Each question with its right answer and no examples, as text that training might leak."""
    tasks, _ = load_tasks(spec, 0, cache)
    questions = (question for task in tasks.values() for question in task.questions)
    return ["".join(question.requests()[question.gold or 0]) for question in questions]


class _Docs(list[dict[str, Any]]):
    """As much of a `Dataset` as a task needs in order to grade."""

    @property
    def features(self) -> Mapping[str, Any]:
        return self[0]


def _check_kind(task: Any) -> None:
    config = task.config
    if task.OUTPUT_TYPE == "loglikelihood_rolling":
        cause = "is a perplexity. Score its text with PerplexityCallback or evaluate_perplexity"
    elif task.OUTPUT_TYPE not in ("loglikelihood", "multiple_choice"):
        cause = "is generative. Pass log-likelihood or multiple-choice tasks, or run lm_eval on it"
    elif config.doc_to_image or config.doc_to_audio or config.unsafe_code:
        cause = "needs images, audio or code that is marked unsafe. Run lm_eval on it"
    else:
        return
    raise UserError(f'The task "{config.task}" {cause}.')


def _shots(task: Any, asked: int | None) -> int:
    """A task whose YAML says 0 takes no examples."""
    own = task.config.num_fewshot
    return int(own or 0) if asked is None or own == 0 else asked


def _key_of(task: Any, shots: int) -> str:
    def plain(value: Any) -> Any:
        if inspect.isfunction(value):
            with suppress(OSError):
                return value.__qualname__, Path(inspect.getfile(value)).read_text("utf-8")
        return getattr(value, "__dict__", None) or type(value).__name__

    config, options = task.config, task.config.dataset_kwargs or {}
    places = tree_leaves([config.dataset_path, options.get("data_files"), options.get("data_dir")])
    patterns = (os.path.expanduser(place) + end for place in places if place for end in ("", "/**"))
    paths = sorted(path for pattern in patterns for path in glob.glob(pattern, recursive=True))
    files = [
        (path, (s := os.stat(path)).st_size, s.st_ctime_ns)
        for path in filter(os.path.isfile, paths)
    ]
    # Where the YAML lies decides nothing.
    settings = json.dumps(vars(config) | {"metadata": _metadata(config)}, default=plain)
    return digest_of([version("lm_eval"), settings, files, shots])


def _metadata(config: Any) -> dict[str, Any]:
    return {key: one for key, one in (config.metadata or {}).items() if key != "config_source"}


def _build(task: Any, shots: int, path: Path) -> Any:
    task.set_config(key="num_fewshot", value=shots)
    task.set_fewshot_seed(seed=_SEED)
    task.build_all_requests()
    by_doc: dict[int, list[Any]] = {}
    for request in task.instances:
        by_doc.setdefault(request.doc_id, []).append(request)
    questions = []
    for requests in by_doc.values():
        contexts, continuations = zip(*(request.args for request in requests), strict=True)
        shared = contexts[:1] if len(set(contexts)) == 1 else contexts
        questions.append([doc := requests[0].doc, shared, continuations, _gold(task, doc)])
    # The first run grades what later ones will read.
    saved = json.loads(json.dumps({"questions": questions}, default=str))
    with suppress(OSError):  # a cache that is read-only
        make_cache_folder(path.parent)
        write_json(path, saved)
    return saved


def _gold(task: Any, doc: Any) -> int | None:
    """The number of the right choice, or of the first if several are right."""
    if task.OUTPUT_TYPE == "loglikelihood":
        return 0
    choices = task.doc_to_choice(doc)
    gold = task.doc_to_text(doc) if task.multiple_input else task.doc_to_target(doc)
    gold = gold[0] if gold and isinstance(gold, list) else gold
    if isinstance(gold, str):
        return choices.index(gold) if gold in choices else None
    return int(gold) if gold in range(len(choices)) else None
