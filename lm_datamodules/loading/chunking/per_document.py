"""One document a row."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...tokens import TokenStore
from .base import Chunking, Layout, Rows, SavedAs, Spans
from .plans import Plan


@dataclass(frozen=True)
class PerDocument(Chunking):
    """One document a row, truncated to `seq_len` and padded to the longest in its batch."""

    def _saved_as(self) -> SavedAs:
        return "PerDocument", {}

    def apply(self, store: TokenStore, layout: Layout) -> Rows:
        self._require_documents(store)
        return _DocumentRows(Plan("per document", store, layout, _work_out), layout.width)


def _work_out(bounds: NDArray[np.int64], width: int) -> NDArray[np.int64]:
    """The bounds, then the number of tokens that truncation drops."""
    return np.append(bounds, np.maximum(np.diff(bounds) - width, 0).sum())


class _DocumentRows(Rows):
    padded = None
    is_ragged = True

    def __init__(self, plan: Plan, width: int) -> None:
        self._plan = plan
        self._width = width
        self.count = len(plan.values) - 2
        self.dropped = int(plan.values[-1])

    def spans(self, draws: NDArray[np.int64]) -> Spans:
        rows, bounds = draws % self.count, self._plan.values
        starts = bounds[rows]
        return Spans(starts.tolist(), np.minimum(bounds[rows + 1] - starts, self._width).tolist())

    def doubtful(self) -> NDArray[np.int64]:
        return np.flatnonzero(np.diff(self._plan.values[:-1]) == 1)
