"""Where training stands in the data, under a Trainer or in a loop without one."""

from collections.abc import Callable, Iterator

from lightning import Trainer

from .. import lightning_internals as internals
from ..errors import UserError
from ..loading.batches import Batch
from ..loading.plan import Plan
from ..loading.samplers import Epochs, Iterators, Ticket
from ..loading.state import DataState
from .callbacks import TokenWeighting
from .fetching_fit import FetchingFit
from .fit import EpochFit, Fit
from .staged_fit import StagedFit

BatchesOf = Callable[[Plan], Iterator[Batch]]
# Each training batch, and whether it ends a step.
Counted = Iterator[tuple[Batch, bool]]


class Progress:
    def __init__(self) -> None:
        # Kept apart, so that a look at `iter_batches` never moves a Trainer's position.
        self.fit: Fit | None = None
        self.loop: Plan | None = None
        self.epochs = Epochs()
        # Loaded by hand, for the next run to go on from.
        self.saved: DataState | None = None
        # That of the checkpoint which the fit is about to load, and its Trainer's step.
        self.coming: tuple[DataState, int] | None = None
        # What `fit` began from.
        self._before_fit: DataState | None = None
        # Whether an option has changed since `loop` began.
        self.is_stale = False
        self._loops = Iterators()

    def state(self) -> DataState | None:
        if self.epochs.is_bypassed and not (self.fit or self.loop):
            raise UserError(
                "A loader that Accelerate has rebuilt does not move this state. Loop over "
                "iter_batches(), or resume with set_epoch() and skip_first_batches() and no state."
            )
        plan = self.fit.plan if self.fit else self.loop or self.epochs.plan
        return self._unspent() or (plan.state() if plan else self.saved)

    def load(self, state: DataState | None) -> None:
        self.saved, self.fit, self.loop = state, None, None
        self.epochs.resume_from(state)

    def going_on(self, plan: Plan) -> Plan:
        """A new `plan`, from where training stands. Following it moves nothing."""
        if self.loop is not None:
            plan.restore(self.loop.state(), may_restart=True)
        elif earlier := self._earlier(self.fit):
            plan.restore(earlier)
        return plan

    def start_fit(self, plan: Plan, trainer: Trainer) -> Fit:
        """It goes on from a state loaded by hand, or from an earlier fit of the same Trainer."""
        earlier = self.earlier(trainer)
        if fetches_for_itself := internals.fetches_for_itself(trainer):
            internals.zero_gradients_by_call(trainer)
        unstaged = FetchingFit if fetches_for_itself else EpochFit
        fit = (StagedFit if plan.options.stages else unstaged)(trainer, plan)
        if earlier:
            fit.restore(earlier)
        if isinstance(fit, StagedFit) and self.coming:
            fit.expect(*self.coming)
        self.fit, self.loop, self.saved, self.coming = fit, None, None, None
        self._before_fit = earlier
        self._weigh_tokens(fit)
        return fit

    def restore_fit(self, state: DataState) -> None:
        assert self.fit is not None
        self.fit.restore(state)
        self._weigh_tokens(self.fit)

    def earlier(self, trainer: Trainer | None) -> DataState | None:
        """What a fit of this Trainer goes on from, if it is given no checkpoint."""
        return self._earlier(self.fit if self.fit and self.fit.trainer is trainer else None)

    def follow(
        self, plan: Callable[[], Plan], batches_of: BatchesOf, peek: bool, fetch_ahead: bool
    ) -> Counted:
        """The training batches for a loop with no Trainer. Only one iterator may be counted."""
        if peek:
            return _counted(self.going_on(plan()), batches_of, fetch_ahead)
        return self._lead(self._loops.join(), plan, batches_of, fetch_ahead)

    def _weigh_tokens(self, fit: Fit) -> None:
        if (plan := fit.plan).options.stages or plan.is_weighted:
            internals.add_callback(fit.trainer, TokenWeighting)

    def _unspent(self) -> DataState | None:
        """What a fit began from, if it has taken no step that counts, as after a tuner's trials."""
        if self.fit is None or self._before_fit is None:
            return None
        has_trained = not self.fit.trainer.fast_dev_run and internals.steps_taken(self.fit.trainer)
        return None if has_trained else self._before_fit

    def _earlier(self, fit: Fit | None) -> DataState | None:
        return self._unspent() or (fit.plan.state() if fit and fit.step else self.saved)

    def _lead(
        self, ticket: Ticket, new_plan: Callable[[], Plan], batches_of: BatchesOf, fetch_ahead: bool
    ) -> Counted:
        if not self._loops.is_oldest(ticket):
            raise UserError(
                "An earlier iterator over the training batches is still alive, and the state "
                "follows that one. Pass peek=True to this one, or delete the other first."
            )
        while True:
            if self.loop is None or self.is_stale:
                self.loop, self.saved, self.is_stale = self.going_on(new_plan()), None, False
            plan, step = self.loop, self.loop.step
            for batch, is_last in _counted(plan, batches_of, fetch_ahead):
                yield batch, is_last
                step += is_last
                # A state may have been loaded meanwhile, or an option changed.
                if self.loop is not plan or (self.is_stale and is_last):
                    plan.step = step
                    break
            else:
                return


def _counted(plan: Plan, batches_of: BatchesOf, fetch_ahead: bool) -> Counted:
    step, left = plan.step, 0
    for batch in batches_of(plan):
        left = (left or plan.segment_at(step).accumulation) - 1
        plan.step = step + (not left and not fetch_ahead)
        step += not left
        yield batch, not left
    plan.step = step
