"""A yardstick: shuffled rows of a mapped file, widened to int64. One array, and no DataLoader."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..job import Job
from . import ours

PACKAGES = ("numpy",)


def prepare(job: Job, tokenizer: Any) -> list[NDArray[Any]]:
    """Borrow lm-datamodules' tokens. This is not reported."""
    ids = ours.all_ids(ours.prepare(job, tokenizer))
    np.save(job.output / "ids.npy", ids)
    return [ids]


tokens = iter


def loader(job: Job, tokenizer: Any) -> "_Gather":
    """Batches of `input_ids` alone."""
    ids = np.asarray(np.load(job.output / "ids.npy", mmap_mode="r"))
    return _Gather(ids[: len(ids) - len(ids) % job.seq_len].reshape(-1, job.seq_len), job)


class _Gather:
    def __init__(self, rows: NDArray[Any], job: Job) -> None:
        self._rows = rows
        self._batch_size = job.batch_size
        self._random = np.random.default_rng(0)

    def __iter__(self) -> Iterator[dict[str, NDArray[np.int64]]]:
        order = self._random.permutation(len(self._rows))
        for indexes in order[len(order) % self._batch_size :].reshape(-1, self._batch_size):
            yield {"input_ids": self._rows[indexes].astype(np.int64)}
