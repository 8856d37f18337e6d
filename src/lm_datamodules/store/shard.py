"""A shard: a run of the token stream, read in place."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..errors import UserError


@dataclass(frozen=True)
class Region:
    """An array in a file. It pickles as its address, never as its content."""

    path: Path
    dtype: str
    count: int
    offset: int = 0

    @property
    def stop(self) -> int:
        return self.offset + self.count * np.dtype(self.dtype).itemsize

    def __call__(self) -> NDArray[Any]:
        if self.count == 0:
            return np.empty(0, self.dtype)
        try:
            # Unlike Python's, this map outlives its descriptor, so open files are no limit.
            with pa.memory_map(os.fspath(self.path)) as file:
                content = file.read_buffer()
        except OSError as error:
            raise UserError(
                f"{self.path} cannot be opened. If it was moved or removed, start the run again."
            ) from error
        if content.size < self.stop:
            raise UserError(
                f"{self.path} is cut short: {content.size:,} bytes of {self.stop:,}. Restore the "
                "file or, if it is in the cache, start the run again to rebuild it."
            )
        return np.frombuffer(content, self.dtype, self.count, self.offset)


@dataclass(frozen=True)
class Shard:
    """The arrays are given as picklable functions, called on first use."""

    name: str
    count: int
    tokens: Callable[[], NDArray[Any]]
    # Where documents end, in tokens from the shard's start, in order. None if nothing records it.
    ends: Callable[[], NDArray[Any]] | None = None
    # The number of those ends, if it is known without reading them.
    documents: int | None = None
    # A byte per token, 0 where the token is not a target. None if all are.
    loss_mask: Callable[[], NDArray[Any]] | None = None
