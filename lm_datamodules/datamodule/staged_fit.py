"""Running stages under a Trainer. Each is an epoch, with an accumulation of its own."""

import sys
from typing import Any

from lightning.pytorch.callbacks import GradientAccumulationScheduler

from .. import lightning_internals as internals
from ..errors import UserError
from ..loading.plan import Plan
from ..loading.segments import Pace
from ..loading.state import DataState
from .fit import Fit


class StagedFit(Fit):
    """It takes over the Trainer's accumulation and limits, and hands them back at the end."""

    def __init__(self, trainer: Any, plan: Plan) -> None:
        limit = 1.0 if trainer.fast_dev_run else trainer.limit_train_batches
        refuse_other_pacing(trainer.callbacks, trainer.overfit_batches, limit)
        super().__init__(trainer, plan)
        self._asked = trainer.accumulate_grad_batches, trainer.max_steps, trainer.max_epochs
        self._is_automatic = trainer.lightning_module.automatic_optimization
        self._fetches_for_itself = internals.fetches_for_itself(trainer)
        # The Trainer's count of steps is ours less `_ahead`, as after a state was loaded by hand.
        self._steps, self._batches, self._ahead = 0, 0, -trainer.global_step
        self._has_history, self._awaits_checkpoint = bool(trainer.global_step), False

    @property
    def step(self) -> int:
        is_loading = self._awaits_checkpoint or internals.checkpoint_being_loaded(self.trainer)
        # With manual optimization, `global_step` counts each optimizer's steps.
        if is_loading or not self._is_automatic:
            return self._steps
        return int(self.trainer.global_step + self._ahead)

    def expect(self, state: DataState, global_step: int) -> None:
        """Plan from a checkpoint now, as a strategy may make the optimizers before it loads one."""
        self.restore(state)
        self._ahead, self._awaits_checkpoint = state.cursor.step - global_step, True

    def restore(self, state: DataState) -> None:
        checkpoint = internals.checkpoint_being_loaded(self.trainer) or {}
        self._ahead = state.cursor.step - checkpoint.get("global_step", self.trainer.global_step)
        self._steps, self._awaits_checkpoint = state.cursor.step, False
        super().restore(state)

    def prepare(self, ranks: int, batch_size: int) -> None:
        trainer, plan, (accumulation, _, epochs) = self.trainer, self.plan, self._asked
        plan.schedule(Pace(ranks, batch_size, accumulation))
        plan.refuse_accumulation(accumulation)
        trainer.accumulate_grad_batches = now = self._accumulation()
        for one in plan.stages if trainer.strategy.handles_gradient_accumulation else ():
            if one.stop > plan.step and one.accumulation != now and not 0 < epochs <= one.stage:
                raise UserError(
                    f"Stage {one.stage} accumulates {one.accumulation} batches a step, but this "
                    f"strategy keeps its first accumulation, {now}. Stop with max_epochs= before "
                    "that stage, and resume."
                )
        self._set_limits()

    def realign(self, checkpoint: dict[str, Any], ranks: int, batch_size: int) -> None:
        planned, plan, step = self.trainer.max_steps, self._plan, self.step
        self.prepare(ranks, batch_size)
        if self.trainer.lr_scheduler_configs and planned != self.trainer.max_steps:
            raise UserError(
                f"The optimizers were made for {planned:,} steps before this strategy loaded the "
                f"checkpoint, with which there are {self.trainer.max_steps:,}. Give the first "
                "stage its tokens_per_step, or resume on as many devices as before."
            )
        if plan.stages and self._has_counters(checkpoint):
            done = 0 if plan.is_over(step) else step - self._steps_of_stage(step).start
            self._resumes_mid_epoch = done > 0
            place = plan.cursor(step).epoch + plan.is_over(step), done * self._accumulation()
            internals.rewrite_counters(self.trainer, checkpoint, step - self._ahead, *place, 1)

    def nominal_length(self, ranks: int, batch_size: int) -> int:
        interval = internals.validation_interval(self.trainer)
        batches = sum(one.steps * one.accumulation for one in self._plan.stages)
        return max(1, batches, interval if isinstance(interval, int) else 0)

    def start_epoch(self, ranks: int, batch_size: int) -> None:
        trainer = self.trainer
        if trainer.global_step and not self._has_history:
            self._check_history()
            self._ahead = -trainer.global_step
            self._set_limits()
        self._has_history, self._batches = True, 0
        self.plan.schedule(Pace(ranks, batch_size, self._asked[0]))
        steps = self._steps_of_stage(self.step)
        trainer.accumulate_grad_batches = accumulation = self._accumulation()
        if not self._resumes_mid_epoch:
            steps = range(self.step, steps.stop)
            internals.start_epoch_afresh(trainer)
        self._resumes_mid_epoch = False
        self.length = min(len(steps) * accumulation, int(trainer.fast_dev_run) or sys.maxsize)
        internals.resize_epoch(trainer, self.length)
        self._validate(False)

    def on_start(self) -> None:
        if not hasattr(self.trainer.lightning_module, "_counts_only_targets"):
            self.plan.refuse_if_uneven()

    def on_load(self, checkpoint: dict[str, Any]) -> None:
        """With no data state, all the stages lie ahead, however far the Trainer has got."""
        if not self._has_history:
            self._ahead = -checkpoint.get("global_step", 0)
            self._set_limits()

    def on_batch_end(self) -> None:
        trainer = self.trainer
        if self._fetches_for_itself and not internals.has_fetched_one_batch_a_call(trainer):
            raise UserError(
                "The stages say what each step takes, so training_step must take one batch a call "
                "from dataloader_iter. Set the size of a step in the stages."
            )
        self._batches += 1
        if has_stepped := self._batches == self.trainer.accumulate_grad_batches:
            self._batches, self._steps = 0, self._steps + 1
        if not self._is_automatic:
            if not has_stepped and self._ahead != self._steps - trainer.global_step:
                raise UserError(
                    f"{type(trainer.lightning_module).__name__} optimizes by hand, and stepped in "
                    "the middle of one of the stages' steps. Step after every "
                    "trainer.accumulate_grad_batches batches, which the stages set."
                )
            # A step may move the Trainer's count by any number.
            self._ahead = self._steps - self.trainer.global_step
            self._set_limits()
        interval = internals.validation_interval(self.trainer)
        if isinstance(interval, int):
            ends_stage = self.step == self._steps_of_stage(self.step - 1).stop
            self._validate(has_stepped and (ends_stage or self.step % interval == 0))

    def on_end(self) -> None:
        self.trainer.accumulate_grad_batches = self._asked[0]
        internals.set_limits(self.trainer, *self._asked[1:])

    def _validate(self, is_due: bool) -> None:
        """A whole `val_check_interval` counts optimizer steps, where Lightning counts batches."""
        if (
            isinstance(internals.validation_interval(self.trainer), int)
            and self.trainer.val_check_batch
        ):
            self.trainer.val_check_batch = 1 if is_due else sys.maxsize

    def _accumulation(self) -> int:
        return self._plan.segment_at(self.step).accumulation if self._plan.stages else 1

    def _steps_of_stage(self, step: int) -> range:
        """All those of the stage that `step` is in."""
        stage = self._plan.cursor(step).epoch
        own = [one for one in self._plan.stages if one.stage == stage]
        return range(own[0].step, own[-1].stop)

    def _set_limits(self) -> None:
        """Only with no limit on epochs does `estimated_stepping_batches` give `max_steps`."""
        _, steps, epochs = self._asked
        later = (one.step for one in self._plan.stages if 0 <= epochs <= one.stage)
        stop = max(0, next(later, self._plan.total_steps or 0) - self._ahead)
        stop = stop if steps < 0 else min(steps, stop)
        internals.set_limits(self.trainer, stop, 1 if self.trainer.fast_dev_run else -1)


def refuse_other_pacing(callbacks: list[Any], overfit_batches: Any, limit: float) -> None:
    """Given a Trainer's settings. `limit` is its `limit_train_batches`."""
    others = {
        "GradientAccumulationScheduler": any(
            isinstance(one, GradientAccumulationScheduler) for one in callbacks
        ),
        "overfit_batches": overfit_batches,
        "limit_train_batches": isinstance(limit, int) or limit != 1,
    }
    for name in filter(others.get, others):
        raise UserError(f"The stages say what each step takes, so {name} cannot. Leave it out.")
