"""One training run's way through the order, and picking it up again from a saved state."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from ..errors import UserError
from .dataset import RowDataset
from .dealing import Request, deal
from .order import Order
from .ranks import tell
from .stages import Stage
from .state import DataState
from .timeline import Cursor, Pace, Timeline

_HOW_TO_ADD_TEXT = (
    " If you raised max_train_tokens or added text, that restart is the way on: it keeps the step, "
    "the stage and the optimizer, though rows already seen may come again. To repeat none, resume "
    "into a MixtureDM of the old settings and a source of only the new text."
)


@dataclass(frozen=True)
class Course:
    """What a run goes through, whatever the loop and the devices."""

    order: Order
    dataset: RowDataset
    skips: Sequence[tuple[int, int]]
    may_restart: bool
    # Whether batches tell their step's targets. With None, they do if that can matter.
    is_weighted: bool | None
    stages: Sequence[Stage]
    max_passes: Mapping[str, float | None]


class BaseRun(ABC):
    """Counts its steps itself, as `iter_batches` needs. Under a Trainer, the Trainer does."""

    def __init__(self, course: Course) -> None:
        self.course, self.order = course, course.order
        self.steps_taken = 0
        # See `DataState.tokens_offset`. It allows for the padding of the steps before `_counted`.
        self._tokens_offset = self._counted = 0

    @property
    def step(self) -> int:
        return self.steps_taken

    @abstractmethod
    def restore(self, state: DataState) -> None:
        """Go on from `state`, if it is for this data."""

    @abstractmethod
    def state(self) -> DataState: ...

    @abstractmethod
    def begin(self, ranks: int, batch_size: int, accumulation: int = 1) -> None:
        """Plan the rest of the run for these devices."""

    @abstractmethod
    def accumulation(self, step: int) -> int: ...

    @abstractmethod
    def whole(self, step: int) -> Request:
        """All the rows of a step."""

    @abstractmethod
    def steps(self, step: int, rank: int) -> Iterator[list[Any]]:
        """One rank's batches for each step, from `step` to the end of its epoch."""

    def is_over(self, step: int) -> bool:
        return False

    @property
    def is_weighted(self) -> bool:
        """Whether a batch has `num_items_in_batch`."""
        if self.course.is_weighted is not None:
            return self.course.is_weighted
        return self.course.dataset.batch_format == "hf" and self._targets_vary()

    def _targets_vary(self) -> bool:
        """Whether the batches of a step may differ in their number of targets."""
        return not self.course.dataset.is_plain

    def _items(self, whole: Request, batches: int) -> float:
        """The mean over a step's batches, since the loop averages their gradients."""
        return max(1, self.course.dataset.targets_in(whole)) / batches

    def _count_padding(self, step: int) -> None:
        dataset, sources = self.course.dataset, list(self.order.sources.values())
        for earlier in range(self._counted, step) if dataset.pads else ():
            for number, padding in enumerate(dataset.padding_in(self.whole(earlier))):
                sources[number].tokens_offset -= padding
                self._tokens_offset -= padding
        self._counted = max(step, self._counted)

    def _resume_order(self, state: DataState) -> bool:
        """False if the data is other data, which starts from its beginning."""
        may_restart = self.course.may_restart
        if changes := self.order.resume(state.order, state.cursor.position, may_restart):
            problem = f"The checkpoint's data differs from this run's in {' and '.join(changes)}."
            if not may_restart:
                raise UserError(
                    f"{problem} Use the checkpoint's settings to go on where it stopped, or pass "
                    'on_data_change="restart" to start this data from its beginning.'
                    + _HOW_TO_ADD_TEXT
                    * any(change.startswith("tokens") for change in changes)
                )
            tell(f"{problem} Starting this data from its beginning, in a new shuffle.")
        return not changes


class Run(BaseRun):
    """A run with no stages, in which every batch has one size."""

    def __init__(self, course: Course) -> None:
        super().__init__(course)
        self.timeline = Timeline(self.order.pass_rows, course.skips)
        # Where to start. None once the timeline has taken over.
        self._origin: Cursor | None = Cursor()

    def restore(self, state: DataState) -> None:
        if state.staged is not None:
            raise UserError(
                "The checkpoint is of a run in stages. Keep its stages=, and add one to go on."
            )
        if not self._resume_order(state):
            cursor = state.cursor._replace(epoch_rows=0, position=0)
            state = DataState({}, cursor, [], state.tokens_seen)
        self.timeline.stretches = list(state.stretches)
        self._origin, self._tokens_offset = state.cursor, state.tokens_offset
        self.steps_taken = self._counted = state.cursor.step

    def state(self) -> DataState:
        cursor, stretches = self._origin, self.timeline.stretches
        if cursor is None:
            self._count_padding(step := self.step)
            cursor, stretches = self.timeline.consumed(step), self.timeline.before(step)
        return DataState(self.order.describe(), cursor, stretches, self._tokens_offset)

    def begin(self, ranks: int, batch_size: int, accumulation: int = 1) -> None:
        self.go_on(pace_for(self.order, ranks, batch_size, accumulation))

    def go_on(self, pace: Pace, **changes: int) -> None:
        """Plan the rest of the run, from where it stands but for `changes` to the cursor."""
        state = self.state()
        cursor = state.cursor._replace(**changes)
        if cursor.step != state.cursor.step:
            # The steps are counted afresh, so skips that were made must not be made again.
            self.timeline.skips = [s for s in self.timeline.skips if s[0] >= state.cursor.step]
            kept = DataState(state.order, cursor, self.timeline.before(cursor.step))
            self._tokens_offset, self._counted = state.tokens_seen - kept.tokens_seen, cursor.step
        self.timeline.continue_from(cursor, pace)
        self._origin = None

    def batches_left(self) -> int:
        """In this epoch."""
        return sum(len(batches) for _, batches in self.timeline.rest_of_epoch(self.step))

    def accumulation(self, step: int) -> int:
        return self.timeline.stretch_at(step).pace.accumulation

    def whole(self, step: int) -> Request:
        stretch = self.timeline.stretch_at(step)
        firsts = map(stretch.position_of, stretch.locate(step)[1][: stretch.pace.accumulation])
        positions = np.add.outer(list(firsts), np.arange(stretch.pace.global_batch))
        return Request(self.order.draws(positions.ravel()))

    def steps(self, step: int, rank: int) -> Iterator[list[Any]]:
        for stretch, batches in list(self.timeline.rest_of_epoch(step)):
            pace, dealt = stretch.pace, deal(self.order, stretch, batches, rank)
            while mine := list(islice(dealt, pace.accumulation)):
                if self.is_weighted:
                    # Lightning divides by the accumulation even in a short last step.
                    items = self._items(self.whole(step), pace.ranks * pace.accumulation)
                    yield [Request(draws, None, items) for draws in mine]
                else:
                    yield mine
                step += 1


def pace_for(
    order: Order, ranks: int, batch_size: int, accumulation: int = 1, batch_limit: float = 1.0
) -> Pace:
    """`batch_limit` is as `limit_train_batches`: an epoch's batches or, as a float, their share."""
    if order.epoch_rows < ranks * batch_size:
        raise UserError(
            f"There is too little training text: {order.epoch_rows:,} rows, and one batch takes "
            f"{ranks * batch_size:,} (batch_size={batch_size} on {ranks} "
            f"{'device' if ranks == 1 else 'devices'}). Lower batch_size or seq_len, or add text."
        )
    batches = order.epoch_rows // (ranks * batch_size)
    kept = int(batches * batch_limit) if isinstance(batch_limit, float) else batch_limit
    if 0 < kept < batches:
        return Pace(ranks, batch_size, accumulation, kept * ranks * batch_size)
    limit = None if order.epoch_rows == order.pass_rows else order.epoch_rows
    return Pace(ranks, batch_size, accumulation, limit)
