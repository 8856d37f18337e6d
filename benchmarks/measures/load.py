"""Shuffled batches from a warm page cache."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any

from ..contenders import OURS, Contender
from ..job import BenchmarkError, Corpus, Job
from .base import Case, Measure

_MIN_SECONDS = 2


def _cases(job: Job, small: Corpus) -> Iterator[Case]:
    # Peers get their best worker count, and we keep our default.
    counts = {0} if job.contender == OURS else {0, job.cores // 4, job.cores // 2, job.cores}
    label = f"Loading shuffled {job.batch_size} × {job.seq_len} batches"
    for count in sorted(counts):
        yield Case(label, replace(job, num_workers=count), f"num_workers={count}")


def _run(contender: Contender, job: Job, tokenizer: Any) -> tuple[float, Any]:
    prepared = contender.prepare(job, tokenizer)
    loader = contender.loader(prepared, job)
    # The first pass starts the workers and maps the pages.
    if not _tokens_in_a_pass(loader):
        raise BenchmarkError("The corpus is too small for one batch. Raise --megabytes.")
    tokens, start = 0, perf_counter()
    while (seconds := perf_counter() - start) < _MIN_SECONDS:
        tokens += _tokens_in_a_pass(loader)
    return tokens / seconds / 1e6, prepared


def _tokens_in_a_pass(loader: Iterable[Mapping[str, Any]]) -> int:
    return sum(batch["input_ids"].numel() for batch in loader)


MEASURE = Measure("M tokens/s", _cases, _run, reuses_output=True)
