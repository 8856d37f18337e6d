"""What a measure is made of."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..contenders import Contender
from ..job import Corpus, Job


class Case(NamedTuple):
    """A job for a row of the table. Of a contender's cases with one label, the best is shown."""

    label: str
    job: Job
    setting: str = ""


@dataclass(frozen=True)
class Measure:
    """Something to measure on every contender.

    Args:
        unit: Of the value.
        cases: Varies a contender's plain job. It also gets the small corpus.
        run: In the worker, given the tokenizer. Returns the value and what `prepare` returned.
        higher_is_better: Which way the ratios go.
        reuses_output: Whether data that an earlier job prepared may be used again.
    """

    unit: str
    cases: Callable[[Job, Corpus], Iterable[Case]]
    run: Callable[[Contender, Job, Any], tuple[float, Any]]
    higher_is_better: bool = True
    reuses_output: bool = False
