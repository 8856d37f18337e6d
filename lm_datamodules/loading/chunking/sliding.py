"""A window that slides over the tokens."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...errors import whole_number
from ...tokens import TokenStore
from .base import Chunking, Layout, Rows, SavedAs, Spans


@dataclass(frozen=True)
class Sliding(Chunking):
    """A row at every `stride` tokens. Rows overlap if that is less than their length.

    Args:
        stride: Tokens from one row's start to the next one's.
    """

    stride: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "stride", whole_number("stride", self.stride))

    def _saved_as(self) -> SavedAs:
        return "Sliding", {"stride": (self.stride, 1)}

    def apply(self, store: TokenStore, layout: Layout) -> Rows:
        return _SlidingRows(self.stride, len(store), layout.width)


class _SlidingRows(Rows):
    def __init__(self, stride: int, tokens: int, width: int) -> None:
        self._stride = stride
        self._width = width
        self.count = max(0, (tokens - width) // stride + 1)
        self.dropped = tokens - (self.count and (self.count - 1) * min(stride, width) + width)

    def spans(self, draws: NDArray[np.int64]) -> Spans:
        return Spans((draws % self.count * self._stride).tolist(), [self._width] * len(draws))
