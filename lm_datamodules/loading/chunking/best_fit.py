"""Best-fit-decreasing packing, from "Fewer Truncations Improve Language Modeling"."""

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...errors import check_flags
from ...tokens import TokenStore
from .base import Chunking, Layout, Rows, SavedAs, Spans
from .plans import Plan


@dataclass(frozen=True)
class BestFit(Chunking):
    """Whole documents packed into rows with little padding (Ding et al., 2024).

    Only a document longer than a row is split, and no token is lost.

    Args:
        isolate_documents: Keep documents in a row from attending to, or predicting, each other.
    """

    isolate_documents: bool = True

    def __post_init__(self) -> None:
        check_flags(self, "isolate_documents")

    def _saved_as(self) -> SavedAs:
        return "BestFit", {"isolate_documents": (self.isolate_documents, True)}

    def apply(self, store: TokenStore, layout: Layout) -> Rows:
        self._require_documents(store)
        plan = Plan("best fit", store, layout, _work_out)
        return _BestFitRows(plan, len(store), layout.width, self.isolate_documents)


def _work_out(bounds: NDArray[np.int64], width: int) -> NDArray[np.int64]:
    """The number of rows, where each row's pieces begin, then each piece's start and length."""
    counts = -(-np.diff(bounds) // width)
    starts = np.repeat(bounds[:-1], counts) + _count_within(counts) * width
    lengths = np.minimum(np.repeat(bounds[1:], counts) - starts, width)
    longest_first = np.argsort(-lengths, kind="stable")
    rows = np.array(_assign_rows(lengths[longest_first].tolist(), width), np.int64)
    pieces = np.column_stack([starts, lengths])[longest_first[np.argsort(rows, kind="stable")]]
    per_row = np.bincount(rows)
    return np.concatenate([[len(per_row), 0], per_row.cumsum(), pieces.ravel()])


def _assign_rows(lengths: list[int], width: int) -> list[int]:
    """Put each piece in the row with the least room that takes it, or else in a new one."""
    rows_with: defaultdict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []
    assigned = []
    count = 0
    for length in lengths:
        if (at := bisect_left(rooms, length)) == len(rooms):
            row, room = count, width
            count += 1
        else:
            row = rows_with[room := rooms[at]].pop()
            if not rows_with[room]:
                del rooms[at]
        if room := room - length:
            if not rows_with[room]:
                insort(rooms, room)
            rows_with[room].append(row)
        assigned.append(row)
    return assigned


def _count_within(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    firsts: NDArray[np.int64] = np.repeat(counts.cumsum() - counts, counts)
    return np.arange(len(firsts), dtype=np.int64) - firsts


class _BestFitRows(Rows):
    def __init__(self, plan: Plan, tokens: int, width: int, isolates: bool) -> None:
        self.isolates = isolates
        self._plan = plan
        self.count = int(plan.values[0])
        self.padded = self.count * width - tokens

    def spans(self, draws: NDArray[np.int64]) -> Spans:
        rows, firsts = draws % self.count, self._plan.values[1:]
        pieces = self._plan.values[self.count + 2 :].reshape(-1, 2)
        per_row = firsts[rows + 1] - firsts[rows]
        starts, lengths = pieces[np.repeat(firsts[rows], per_row) + _count_within(per_row)].T
        return Spans(starts.tolist(), lengths.tolist(), per_row.tolist())

    def doubtful(self) -> NDArray[np.int64]:
        # Rows start with their longest piece, and come in falling order of it.
        firsts, lengths = self._plan.values[1:], self._plan.values[self.count + 3 :: 2]
        first = bisect_left(range(self.count), True, key=lambda row: lengths[firsts[row]] == 1)
        return np.arange(first, self.count)
