"""Where training stands in the data, under a Trainer or in a loop without one."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lightning import Trainer

from ..loading.batches import Batch
from ..loading.order import Order
from ..loading.run import Run
from ..loading.state import DataState
from .fit import FitRun


class Progress:
    def __init__(self) -> None:
        # Kept apart, so that a look at `iter_batches` never moves a Trainer's position.
        self.fit: FitRun | None = None
        self.loop: Run | None = None
        # Loaded by hand, for the next run to go on from.
        self.saved: DataState | None = None
        # Whether an option has changed since `loop` began.
        self.is_stale = False

    def state_dict(self) -> dict[str, Any]:
        run = self.fit or self.loop
        state = self.saved or (run and run.state())
        return state.to_dict() if state else {}

    def load(self, state_dict: dict[str, Any]) -> None:
        self.saved = DataState.from_dict(state_dict) if state_dict else None
        self.fit = self.loop = None

    def start(
        self,
        order: Order,
        skips: Sequence[tuple[int, int]],
        may_restart: bool,
        trainer: Trainer | None,
    ) -> Run:
        """It goes on from a state loaded by hand, or from a run that is not another Trainer's."""
        earlier, fit = self.saved, self.fit
        if trainer is None and self.loop is not None:
            earlier, may_restart = self.loop.state(), True
        elif fit is not None and trainer in (None, fit.trainer) and fit.step:
            earlier = fit.state()
        settings = order, skips, may_restart
        run = Run(*settings) if trainer is None else FitRun(trainer, *settings)
        if earlier:
            run.restore(earlier)
        self.saved, self.is_stale = None, False
        if isinstance(run, FitRun):
            self.fit, self.loop = run, None
        else:
            self.loop = run
        return run

    def follow(
        self, start: Callable[[], Run], batches_of: Callable[[Run], Iterator[Batch]]
    ) -> Iterator[Batch]:
        """Training batches for ever, each of which moves the position."""
        while True:
            run = start() if self.loop is None or self.is_stale else self.loop
            for batch in batches_of(run):
                run.steps_taken = step = run.steps_taken + 1
                yield batch
                # A state may have been loaded meanwhile, or another iterator may have moved on.
                if self.loop is not run or run.steps_taken != step or self.is_stale:
                    break
