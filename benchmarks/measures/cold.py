"""Million tokens a second in a first pass, with the prepared files out of the page cache."""

import os
import resource
from time import perf_counter
from typing import Any

from ..contenders import Contender
from ..job import Job, Outcome
from .load import tokens_in_a_pass

_BLOCK_BYTES = 512


def run(contender: Contender, job: Job, tokenizer: Any) -> Outcome:
    """The note says how much came from the disk, since the kernel may ignore the advice."""
    loader = contender.loader(job, tokenizer)
    for path in job.output.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())  # dirty pages would stay
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before, start = _bytes_read(), perf_counter()
    rate = tokens_in_a_pass(loader, job) / (perf_counter() - start) / 1e6
    return Outcome(rate, note=f"{(_bytes_read() - before) / 1e6:.0f} MB from disk")


def _bytes_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * _BLOCK_BYTES
