"""Million tokens a second of shuffled batches, from a warm page cache."""

from collections.abc import Iterable, Mapping
from time import perf_counter
from typing import Any

import numpy as np

from ..contenders import BARE_GATHER, Contender
from ..job import BenchmarkError, Job, Outcome

_MIN_SECONDS = 0.7


def run(contender: Contender, job: Job, tokenizer: Any) -> Outcome:
    """Whole passes, after one that starts the workers, maps the pages and checks the batches."""
    loader = contender.loader(job, tokenizer)
    if not [_check(batch, job) for batch in loader]:
        raise BenchmarkError("The corpus is too small for one batch. Raise --megabytes.")
    tokens, start = 0, perf_counter()
    while (seconds := perf_counter() - start) < _MIN_SECONDS:
        tokens += tokens_in_a_pass(loader, job)
    return Outcome(tokens / seconds / 1e6)


def tokens_in_a_pass(loader: Iterable[Mapping[str, Any]], job: Job) -> int:
    """Padding, which only `BestFit` adds, counts too."""
    return sum(len(batch["input_ids"]) for batch in loader) * job.seq_len


def _check(batch: Mapping[str, Any], job: Job) -> None:
    third = "position_ids" if job.variant in ("isolation", "BestFit") else "attention_mask"
    names = ["input_ids"] if job.contender == BARE_GATHER else ["input_ids", "labels", third]
    for name in names:
        array = np.asarray(batch[name])
        if array.dtype != np.int64 or array.shape != (job.batch_size, job.seq_len):
            raise BenchmarkError(f"{name} is {array.dtype} {array.shape}, unlike the others'.")
