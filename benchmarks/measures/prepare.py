"""From a file of text, with an empty cache, to rows that are ready to load."""

from collections.abc import Iterator
from dataclasses import replace
from time import perf_counter
from typing import Any

from ..contenders import Contender
from ..job import Corpus, Job
from .base import Case, Measure


def _cases(job: Job, small: Corpus) -> Iterator[Case]:
    for name in ("JSONL", "Parquet"):
        yield Case(f"Preparing from {name}", replace(job, file_format=name.lower()))


def _run(contender: Contender, job: Job, tokenizer: Any) -> tuple[float, Any]:
    start = perf_counter()
    prepared = contender.prepare(job, tokenizer)
    return job.corpus.megabytes / (perf_counter() - start), prepared


MEASURE = Measure("MB/s", _cases, _run)
