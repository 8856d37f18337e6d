"""Running stages under a Trainer. Each is an epoch, with an accumulation of its own."""

import sys
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from .. import lightning_internals as internals
from ..errors import UserError
from ..loading.run import Course
from ..loading.schedule import leg_at
from ..loading.staged_run import StagedRun
from ..loading.state import DataState
from .fit import StateFinder, add_callback, is_before_first_step, refuse_without_state


class StagedFit(StagedRun):
    """It takes over the Trainer's accumulation and limits, and hands them back at the end."""

    def __init__(self, trainer: Any, course: Course) -> None:
        super().__init__(course)
        self.trainer = trainer
        _refuse_other_pacing(trainer)
        add_callback(trainer, StateFinder)
        add_callback(trainer, _Pacer).run = self
        self._asked = trainer.accumulate_grad_batches, trainer.max_steps, trainer.max_epochs
        self._is_automatic = trainer.lightning_module.automatic_optimization
        self._fetches_for_itself = internals.fetches_for_itself(trainer)
        # The Trainer's count of steps is ours less this, as after a state was loaded by hand.
        self._ahead = -trainer.global_step
        self._batches = 0
        self._resumes_mid_epoch = False
        self._has_history = bool(trainer.global_step)
        self._awaits_checkpoint = False

    @property
    def step(self) -> int:
        # With manual optimization, `global_step` counts each optimizer's steps.
        if not self._is_automatic or self._is_loading:
            return self.steps_taken
        return int(self.trainer.global_step + self._ahead)

    @property
    def _is_loading(self) -> bool:
        return self._awaits_checkpoint or bool(internals.checkpoint_being_loaded(self.trainer))

    def expect(self, state: DataState, global_step: int) -> None:
        """Plan from a checkpoint now, as a strategy may make the optimizers before it loads one."""
        self.restore(state)
        self._ahead, self._awaits_checkpoint = state.cursor.step - global_step, True

    def restore(self, state: DataState) -> None:
        checkpoint = internals.checkpoint_being_loaded(self.trainer) or {}
        self._ahead = state.cursor.step - checkpoint.get("global_step", self.trainer.global_step)
        self._has_history, self._awaits_checkpoint = True, False
        super().restore(state)

    def prepare(self, ranks: int, batch_size: int) -> None:
        """Before the optimizers are made, which may ask for the number of steps."""
        self.begin(ranks, batch_size, asked := self._asked[0])
        trainer = self.trainer
        for leg in (leg for leg in self.legs if leg.stop > self.step):
            fixed = (
                self.accumulation(self.step)
                if trainer.strategy.handles_gradient_accumulation
                else 0
            )
            if (asked > 1 and leg.accumulation != asked) or fixed not in (0, leg.accumulation):
                raise UserError(
                    f"Stage {leg.stage} accumulates {leg.accumulation} batches a step on {ranks} "
                    f"{'device' if ranks == 1 else 'devices'}, but "
                    + (
                        f"the Trainer has accumulate_grad_batches={asked}. Leave that out."
                        if asked > 1
                        else f"this strategy keeps its first accumulation, {fixed}. Stop with "
                        "max_epochs= before that stage, and resume."
                    )
                )
            if 0 < self._asked[2] <= leg.stage + 1 and fixed:
                break
        trainer.accumulate_grad_batches = self.accumulation(self.step) if self.legs else 1
        self._set_limits()

    def realign(self, checkpoint: dict[str, Any], ranks: int, batch_size: int) -> None:
        """Rewrite the checkpoint's counters, before Lightning reads them, to fit the plan."""
        planned = self.trainer.max_steps
        self.prepare(ranks, batch_size)
        if self.trainer.lr_scheduler_configs and planned != self.trainer.max_steps:
            raise UserError(
                f"The optimizers were made for {planned:,} steps before this strategy loaded the "
                f"checkpoint, with which there are {self.trainer.max_steps:,}. Give the first "
                "stage its tokens_per_step, or resume on as many devices as before."
            )
        if (
            "loops" in checkpoint
            and self.legs
            and not is_before_first_step(self.state(), checkpoint)
        ):
            step = self.step
            done = 0 if self.is_over(step) else step - self.steps_of_stage(step).start
            self._resumes_mid_epoch = done > 0
            place = (
                leg_at(self.legs, step).stage + self.is_over(step),
                done * self.accumulation(step),
            )
            internals.rewrite_counters(self.trainer, checkpoint, step - self._ahead, *place, 1)

    def nominal_length(self, ranks: int, batch_size: int) -> int:
        """What Lightning checks its intervals against, before the first epoch is planned."""
        interval = internals.validation_interval(self.trainer)
        batches = sum(leg.steps * leg.accumulation for leg in self.legs)
        return max(1, batches, interval if isinstance(interval, int) else 0)

    def start_epoch(self, ranks: int, batch_size: int) -> int:
        """Plan the stage that is about to start, and return its length in Lightning's count."""
        trainer = self.trainer
        if trainer.global_step and not self._has_history:
            refuse_without_state(trainer, self.course)
            self._ahead = -trainer.global_step
            self._set_limits()
        self._has_history, self._batches = True, 0
        self.begin(ranks, batch_size, self._asked[0])
        steps = self.steps_of_stage(self.step)
        trainer.accumulate_grad_batches = accumulation = self.accumulation(self.step)
        if not self._resumes_mid_epoch:
            steps = range(self.step, steps.stop)
            internals.start_epoch_afresh(trainer)
        self._resumes_mid_epoch = False
        length = min(len(steps) * accumulation, int(trainer.fast_dev_run) or sys.maxsize)
        internals.resize_epoch(trainer, length)
        self._validate(False)
        return length

    def rest_of_epoch(self, rank: int, ranks: int, batch_size: int) -> Any:
        return self.steps(self.step, rank)

    def on_start(self) -> None:
        module = self.trainer.lightning_module
        if not hasattr(module, "_counts_only_targets"):
            self.refuse_if_uneven()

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
            self._batches, self.steps_taken = 0, self.steps_taken + 1
        if not self._is_automatic:
            if not has_stepped and self._ahead != self.steps_taken - trainer.global_step:
                raise UserError(
                    f"{type(trainer.lightning_module).__name__} optimizes by hand, and stepped in "
                    "the middle of one of the stages' steps. Step after every "
                    "trainer.accumulate_grad_batches batches, which the stages set."
                )
            # A step may move the Trainer's count by any number.
            self._ahead = self.steps_taken - self.trainer.global_step
            self._set_limits()
        interval = internals.validation_interval(self.trainer)
        if isinstance(interval, int):
            ends_stage = self.step == self.steps_of_stage(self.step - 1).stop
            self._validate(has_stepped and (ends_stage or self.step % interval == 0))

    def hand_back(self) -> None:
        self.trainer.accumulate_grad_batches = self._asked[0]
        internals.set_limits(self.trainer, *self._asked[1:])

    def _validate(self, is_due: bool) -> None:
        """A whole `val_check_interval` counts optimizer steps, where Lightning counts batches."""
        if (
            isinstance(internals.validation_interval(self.trainer), int)
            and self.trainer.val_check_batch
        ):
            self.trainer.val_check_batch = 1 if is_due else sys.maxsize

    def _set_limits(self) -> None:
        """Only with no limit on epochs does `estimated_stepping_batches` give `max_steps`."""
        _, steps, epochs = self._asked
        stop = next((leg.step for leg in self.legs if 0 <= epochs <= leg.stage), self.total_steps)
        stop = max(0, stop - self._ahead)
        stop = stop if steps < 0 else min(steps, stop)
        internals.set_limits(self.trainer, stop, 1 if self.trainer.fast_dev_run else -1)


class _Pacer(Callback):
    run: StagedFit | None = None

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self.run:
            self.run.on_load(checkpoint)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.run:
            self.run.on_start()

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self.run:
            self.run.on_batch_end()

    def teardown(self, *_: Any, **__: Any) -> None:
        if self.run:
            self.run.hand_back()
        self.run = None

    on_exception = teardown


def _refuse_other_pacing(trainer: Any) -> None:
    limit = trainer.limit_train_batches
    others = {
        "GradientAccumulationScheduler": any(
            isinstance(one, GradientAccumulationScheduler) for one in trainer.callbacks
        ),
        "overfit_batches": trainer.overfit_batches,
        "limit_train_batches": not trainer.fast_dev_run and (isinstance(limit, int) or limit < 1),
    }
    for name in filter(others.get, others):
        raise UserError(f"The stages say what each step takes, so {name} cannot. Leave it out.")
