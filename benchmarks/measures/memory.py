"""The most memory that preparing adds to the imports and the tokenizer, at two corpus sizes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..contenders import Contender
from ..job import Corpus, Job
from ..memory_watch import MemoryWatch
from .base import Case, Measure


def _cases(job: Job, small: Corpus) -> Iterator[Case]:
    for corpus in (small, job.corpus):
        yield Case(f"Peak memory preparing {corpus.megabytes:.1f} MB", replace(job, corpus=corpus))


def _run(contender: Contender, job: Job, tokenizer: Any) -> tuple[float, Any]:
    with MemoryWatch() as watch:
        prepared = contender.prepare(job, tokenizer)
    return watch.added_bytes / 1e6, prepared


MEASURE = Measure("MB", _cases, _run, higher_is_better=False)
