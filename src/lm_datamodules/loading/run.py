"""One training run's way through the order, and picking it up again from a saved state."""

import logging
from collections.abc import Sequence

from ..errors import UserError
from .order import Order
from .ranks import tell
from .state import DataState
from .timeline import Cursor, Pace, Timeline


class Run:
    """Counts its steps itself, as `iter_batches` needs. Under a Trainer, the Trainer does."""

    def __init__(self, order: Order, skips: Sequence[tuple[int, int]], may_restart: bool) -> None:
        self.order = order
        self.timeline = Timeline(order.pass_rows, skips)
        self._may_restart = may_restart
        # Where to start. None once the timeline has taken over.
        self._origin: Cursor | None = Cursor()
        self.steps_taken = 0

    @property
    def step(self) -> int:
        return self.steps_taken

    def restore(self, state: DataState) -> None:
        """Go on from `state`, if it is for this data."""
        if changes := self.order.resume(state.order, state.cursor.position, self._may_restart):
            problem = f"The checkpoint's data differs from this run's in {' and '.join(changes)}."
            if not self._may_restart:
                raise UserError(
                    f"{problem} Use the checkpoint's settings to go on where it stopped, or pass "
                    'on_data_change="restart" to start this data from its beginning.'
                )
            tell(f"{problem} Starting this data from its beginning.", logging.WARNING)
            state = DataState({}, state.cursor._replace(epoch_rows=0, position=0), [])
        self.timeline.stretches = list(state.stretches)
        self._origin = state.cursor
        self.steps_taken = state.cursor.step

    def state(self) -> DataState:
        if self._origin is None:
            return DataState.at(self.step, self.timeline, self.order)
        return DataState(self.order.describe(), self._origin, self.timeline.stretches)

    def go_on(self, pace: Pace, **changes: int) -> None:
        """Plan the rest of the run, from where it stands but for `changes` to the cursor."""
        before = self.state().cursor
        cursor = before._replace(**changes)
        if cursor.step != before.step:
            # The steps are counted afresh, so skips that were made must not be made again.
            self.timeline.skips = [skip for skip in self.timeline.skips if skip[0] >= before.step]
        self.timeline.continue_from(cursor, pace)
        self._origin = None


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
