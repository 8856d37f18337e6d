"""Where training stands in the data, under a Trainer or in a loop without one."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from lightning import Trainer

from .. import lightning_internals as internals
from ..errors import UserError
from ..loading.batches import Batch
from ..loading.epochs import Epochs
from ..loading.precedence import Precedence, Ticket
from ..loading.run import BaseRun, Course, Run
from ..loading.staged_run import StagedRun
from ..loading.state import DataState
from .fetching_fit import FetchingFit
from .fit import FitRun, add_callback
from .model_checks import TokenWeighting
from .reports import DataReport
from .staged_fit import StagedFit

BatchesOf = Callable[[BaseRun], Iterator[Batch]]


class Progress:
    def __init__(self) -> None:
        # Kept apart, so that a look at `iter_batches` never moves a Trainer's position.
        self.fit: FitRun | StagedFit | None = None
        self.loop: BaseRun | None = None
        # Loaded by hand, for the next run to go on from.
        self.saved: DataState | None = None
        # That of the checkpoint which the fit is about to load, and its Trainer's step.
        self.coming: tuple[DataState, int] | None = None
        # What `fit` began from.
        self._before_fit: DataState | None = None
        # Whether an option has changed since `loop` began.
        self.is_stale = False
        self.epochs = Epochs()
        self._loops = Precedence()

    def state(self) -> DataState | None:
        run = self.fit or self.loop or self.epochs.run
        if self.epochs.is_bypassed and not (self.fit or self.loop):
            raise UserError(
                "A loader that Accelerate has rebuilt does not move this state. Loop over "
                "iter_batches(), or resume with set_epoch() and skip_first_batches() and no state."
            )
        return self._unspent() or (run.state() if run else self.saved)

    def _unspent(self) -> DataState | None:
        """What a fit began from, if it has taken no step that counts, as after a tuner's trials."""
        if self.fit is None or self._before_fit is None:
            return None
        trainer: Any = self.fit.trainer
        has_trained = not trainer.fast_dev_run and internals.steps_taken(trainer)
        return None if has_trained else self._before_fit

    def load(self, state_dict: dict[str, Any]) -> None:
        self.saved = DataState.from_dict(state_dict) if state_dict else None
        self.fit = self.loop = None
        self.epochs.resume_from(self.saved)

    def going_on(self, course: Course) -> BaseRun:
        """A run from where training stands, which moves nothing."""
        earlier = self.saved
        if self.loop is not None:
            earlier, course = self.loop.state(), replace(course, may_restart=True)
        elif unspent := self._unspent():
            earlier = unspent
        elif self.fit is not None and self.fit.step:
            earlier = self.fit.state()
        run = StagedRun(course) if course.stages else Run(course)
        if earlier:
            run.restore(earlier)
        return run

    def start_fit(self, course: Course, trainer: Trainer) -> FitRun | StagedFit:
        """It goes on from a state loaded by hand, or from an earlier fit of the same Trainer."""
        earlier = self.saved
        if unspent := self._unspent():
            earlier = unspent
        elif self.fit is not None and self.fit.trainer is trainer and self.fit.step:
            earlier = self.fit.state()
        # First, so that it ends up behind the callback that counts a run's steps.
        report = add_callback(trainer, DataReport)
        if fetches_for_itself := internals.fetches_for_itself(trainer):
            internals.zero_gradients_by_call(trainer)
        plain = FetchingFit if fetches_for_itself else FitRun
        run = StagedFit(trainer, course) if course.stages else plain(trainer, course)
        if earlier:
            run.restore(earlier)
        if isinstance(run, StagedFit) and self.coming:
            run.expect(*self.coming)
        self.fit, self.loop, self.saved, self.coming = run, None, None, None
        report.run, self._before_fit = run, earlier
        if course.stages or run.is_weighted:
            add_callback(trainer, TokenWeighting)
        return run

    def follow(
        self, course: Callable[[], Course], batches_of: BatchesOf, peek: bool, fetch_ahead: bool
    ) -> Iterator[tuple[Batch, bool]]:
        """Each training batch, and whether it ends a step. Only one iterator may be counted."""
        if peek:
            return _counted(self.going_on(course()), batches_of, fetch_ahead)
        return self._lead(self._loops.join(), course, batches_of, fetch_ahead)

    def _lead(
        self, ticket: Ticket, course: Callable[[], Course], batches_of: BatchesOf, fetch_ahead: bool
    ) -> Iterator[tuple[Batch, bool]]:
        if not self._loops.is_oldest(ticket):
            raise UserError(
                "An earlier iterator over the training batches is still alive, and the state "
                "follows that one. Pass peek=True to this one, or delete the other first."
            )
        while True:
            if self.loop is None or self.is_stale:
                self.loop, self.saved, self.is_stale = self.going_on(course()), None, False
            run = self.loop
            step = run.step
            for batch, is_last in _counted(run, batches_of, fetch_ahead):
                yield batch, is_last
                step += is_last
                # A state may have been loaded meanwhile, or an option changed.
                if self.loop is not run or (self.is_stale and is_last):
                    run.steps_taken = step
                    break
            else:
                return


def _counted(
    run: BaseRun, batches_of: BatchesOf, fetch_ahead: bool
) -> Iterator[tuple[Batch, bool]]:
    step, left = run.step, 0
    for batch in batches_of(run):
        left = (left or run.accumulation(step)) - 1
        run.steps_taken = step + (not left and not fetch_ahead)
        step += not left
        yield batch, not left
    run.steps_taken = step
