"""Seconds from a loaded tokenizer to the first batch, in a new process with the data prepared."""

from time import perf_counter
from typing import Any

from ..contenders import Contender
from ..job import Job, Outcome


def run(contender: Contender, job: Job, tokenizer: Any) -> Outcome:
    """It covers the constructor, `prepare_data`, `setup` and the loader."""
    start = perf_counter()
    next(iter(contender.loader(job, tokenizer)))
    return Outcome(perf_counter() - start)
