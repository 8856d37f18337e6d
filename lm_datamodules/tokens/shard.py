"""A shard: a run of the token stream, read in place."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ..storage import Region

# What a store's notes call the number of its targets, and of the records that were skipped.
TRAINED, BAD = "trained", "bad"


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
    # Whether reading it waits on a network. If `tokens` is a region's view, the region says.
    is_remote: bool = False

    def __post_init__(self) -> None:
        if isinstance(region := getattr(self.tokens, "__self__", None), Region):
            object.__setattr__(self, "is_remote", region.path.is_remote)
