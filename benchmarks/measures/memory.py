"""The most megabytes that preparing adds to the imports and the tokenizer."""

from typing import Any

from ..contenders import Contender
from ..job import Job, Outcome
from ..memory_watch import MemoryWatch


def run(contender: Contender, job: Job, tokenizer: Any) -> Outcome:
    """Apart from the timed runs, because watching takes a share of a core."""
    with MemoryWatch() as watch:
        contender.prepare(job, tokenizer)
    return Outcome(watch.added_bytes / 1e6)
