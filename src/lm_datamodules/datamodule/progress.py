"""Where training stands in the data, under a Trainer or in a loop without one."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from lightning import Trainer

from ..loading.batches import Batch
from ..loading.run import BaseRun, Course, Run
from ..loading.staged_run import StagedRun
from ..loading.state import DataState
from .fit import FitRun, add_callback
from .reports import DataReport
from .staged_fit import StagedFit
from .weight_check import WeightCheck


class Progress:
    def __init__(self) -> None:
        # Kept apart, so that a look at `iter_batches` never moves a Trainer's position.
        self.fit: FitRun | StagedFit | None = None
        self.loop: BaseRun | None = None
        # Loaded by hand, for the next run to go on from.
        self.saved: DataState | None = None
        # Whether an option has changed since `loop` began.
        self.is_stale = False

    def state(self) -> DataState | None:
        run = self.fit or self.loop
        return self.saved or (run.state() if run else None)

    def load(self, state_dict: dict[str, Any]) -> None:
        self.saved = DataState.from_dict(state_dict) if state_dict else None
        self.fit = self.loop = None

    def going_on(self, course: Course) -> BaseRun:
        """A run from where training stands, which moves nothing."""
        earlier = self.saved
        if self.loop is not None:
            earlier, course = self.loop.state(), replace(course, may_restart=True)
        elif self.fit is not None and self.fit.step:
            earlier = self.fit.state()
        run = StagedRun(course) if course.stages else Run(course)
        if earlier:
            run.restore(earlier)
        return run

    def start_fit(self, course: Course, trainer: Trainer) -> FitRun | StagedFit:
        """It goes on from a state loaded by hand, or from an earlier fit of the same Trainer."""
        earlier = self.saved
        if self.fit is not None and self.fit.trainer is trainer and self.fit.step:
            earlier = self.fit.state()
        # First, so that it ends up behind the callback that counts a run's steps.
        report = add_callback(trainer, DataReport)
        run = StagedFit(trainer, course) if course.stages else FitRun(trainer, course)
        if earlier:
            run.restore(earlier)
        self.fit, self.loop, self.saved = run, None, None
        report.run = run
        if course.is_weighted:
            add_callback(trainer, WeightCheck)
        return run

    def follow(
        self, course: Callable[[], Course], batches_of: Callable[[BaseRun], Iterator[Batch]]
    ) -> Iterator[tuple[Batch, bool]]:
        """Each training batch, and whether it ends a step, which moves the position."""
        while True:
            if self.loop is None or self.is_stale:
                self.loop, self.saved, self.is_stale = self.going_on(course()), None, False
            run, left = self.loop, 0
            for batch in batches_of(run):
                left = (left or run.accumulation(run.step)) - 1
                run.steps_taken = step = run.steps_taken + (not left)
                yield batch, not left
                # A state may have been loaded meanwhile, or another iterator may have moved on.
                if self.loop is not run or run.steps_taken != step or (self.is_stale and not left):
                    break
            else:
                return
