"""A shard: a run of the token stream, read in place."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray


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
