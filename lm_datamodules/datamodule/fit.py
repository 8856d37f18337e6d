"""Keeping Lightning's fit loop and the plan in step."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from .. import lightning_internals as internals
from ..errors import UserError
from ..loading.batches import Batch, Request
from ..loading.loaders import BatchLoader
from ..loading.plan import Plan
from ..loading.ranks import Ranks, tell
from ..loading.samplers import Epochs, EpochSampler
from ..loading.segments import Cursor, EpochSegment, Pace
from ..loading.state import DataState
from ..model.checkpoints import resumed_epoch, state_in
from ..reporting import counted


class Fit(ABC):
    """A Trainer following a plan. The position is the Trainer's step, as a loader runs ahead."""

    def __init__(self, trainer: Any, plan: Plan) -> None:
        self.trainer, self._plan = trainer, plan
        internals.add_callback(trainer, _FitHooks).fit = self
        # Of the epoch that was planned last, in Lightning's count.
        self.length = 0
        # Whether the steps that the Trainer has taken are known to the plan.
        self._has_history = self._resumes_mid_epoch = False

    @property
    @abstractmethod
    def step(self) -> int: ...

    @property
    def plan(self) -> Plan:
        """As far as the Trainer has got."""
        self._plan.step = self.step
        return self._plan

    def restore(self, state: DataState) -> None:
        self._has_history = True
        self._plan.restore(state)

    @abstractmethod
    def prepare(self, ranks: int, batch_size: int) -> None:
        """Before the model is set up and the optimizers are made."""

    @abstractmethod
    def realign(self, checkpoint: dict[str, Any], ranks: int, batch_size: int) -> None:
        """Rewrite the checkpoint's counters, before Lightning reads them, to fit the plan.

        Lightning's own are wrong after a `max_steps` stop, in the middle of an accumulation or a
        validation, and with any other global batch size.
        """

    @abstractmethod
    def start_epoch(self, ranks: int, batch_size: int) -> None:
        """Plan the epoch that is about to start."""

    def nominal_length(self, ranks: int, batch_size: int) -> int:
        """What Lightning checks its intervals against, before the first epoch is planned."""
        return self._plan.order.epoch_rows // (ranks * batch_size)

    def rest_of_epoch(self, rank: int, ranks: int, batch_size: int) -> Iterator[list[Request]]:
        return self._plan.steps(self.step, rank)

    # The Trainer's events, which only some kinds of fit need.
    def on_load(self, checkpoint: dict[str, Any]) -> None: ...  # noqa: B027
    def on_start(self) -> None: ...  # noqa: B027
    def on_fetch(self) -> None: ...  # noqa: B027
    def on_batch_end(self) -> None: ...  # noqa: B027
    def on_end(self) -> None: ...  # noqa: B027

    def _has_counters(self, checkpoint: dict[str, Any]) -> bool:
        # A tuner saves a state that was loaded by hand, before the Trainer's first step.
        is_unused = self._plan.step and checkpoint.get("global_step") == 0
        return "loops" in checkpoint and not is_unused

    def _check_history(self) -> None:
        """For a fit that has taken steps."""
        path, may_restart = self.trainer.ckpt_path, self._plan.options.on_data_change == "restart"
        if not (self._has_history or path is None or may_restart):
            raise UserError(
                f"{path} has no data state, so the rows that it was trained on would come again. "
                'Pass on_data_change="restart" to start the data from its beginning.'
            )


class EpochFit(Fit):
    """With no stages, the Trainer sets the accumulation and the length of an epoch."""

    # The rest of the checkpoint's epoch was skipped, or is less than one of the new batches.
    _owes_epoch_end = False

    @property
    def step(self) -> int:
        return internals.steps_taken(self.trainer)

    @property
    def plan(self) -> Plan:
        # Until the first epoch is planned, the Trainer's counters may be those of no checkpoint.
        return super().plan if self._plan.is_scheduled else self._plan

    def prepare(self, ranks: int, batch_size: int) -> None:
        self._plan.pace(ranks, batch_size)

    def rest_of_epoch(self, rank: int, ranks: int, batch_size: int) -> Iterator[list[Request]]:
        # A callback may have changed the accumulation since the epoch was planned.
        self.plan.schedule(self._pace(ranks, batch_size))
        return super().rest_of_epoch(rank, ranks, batch_size)

    def realign(self, checkpoint: dict[str, Any], ranks: int, batch_size: int) -> None:
        plan, state = self._plan, self._plan.state()
        if not (state.segments and self._has_counters(checkpoint)):
            return
        epoch, epoch_rows = self._resumed_epoch(state.cursor, checkpoint)
        pace = self._pace(ranks, batch_size, _accumulation_in(self.trainer, epoch))
        if isinstance(last := state.segments[-1], EpochSegment):
            before, now = (one.global_batch * one.accumulation for one in (last.pace, pace))
            if before != now:
                rows = counted(now, "row")
                tell(f"From step {plan.step:,}, a step has {rows} in place of {before:,}.")
        plan.schedule(pace, epoch=epoch, epoch_rows=epoch_rows)
        cursor = plan.cursor(plan.step)
        self._owes_epoch_end = cursor.epoch > epoch
        self._resumes_mid_epoch = cursor.epoch_rows > 0
        place, accumulation = self._place(cursor, pace, checkpoint), state.segments[-1].accumulation
        internals.rewrite_counters(self.trainer, checkpoint, *place, accumulation)

    def start_epoch(self, ranks: int, batch_size: int) -> None:
        trainer, plan = self.trainer, self.plan
        # A schedule sets it in a hook that Lightning leaves out when it resumes mid-epoch.
        trainer.accumulate_grad_batches = _accumulation_in(trainer, epoch := trainer.current_epoch)
        step, pace = self.step, self._pace(ranks, batch_size)
        if internals.steps_taken(trainer):
            self._check_history()
        self._has_history = True
        plan.schedule(pace, step=step)
        cursor = plan.cursor(step)
        if trainer.overfit_batches and not self._resumes_mid_epoch:
            plan.schedule(pace, epoch=epoch, epoch_rows=0, position=0)
        elif cursor.epoch != epoch or (cursor.epoch_rows and not self._resumes_mid_epoch):
            # The last epoch was cut short, so this one takes up the rest of the pass.
            plan.schedule(pace, epoch=epoch, epoch_rows=0)
        if self._owes_epoch_end:
            _step_epoch_schedulers(trainer)
        self._resumes_mid_epoch = self._owes_epoch_end = False
        if (index := self._first_index(plan.cursor(step), pace)) == 0:
            internals.start_epoch_afresh(trainer)
        self.length = index + plan.batches_left(step)
        internals.resize_epoch(trainer, self.length)
        internals.cap_batch_size_search(trainer, plan.order.epoch_rows // ranks)

    def _pace(self, ranks: int, batch_size: int, accumulation: int | None = None) -> Pace:
        trainer, order = self.trainer, self._plan.order
        accumulation = accumulation or trainer.accumulate_grad_batches
        pace = Pace.of(order, ranks, batch_size, accumulation, trainer.limit_train_batches)
        batches = (pace.epoch_limit or order.pass_rows) // pace.global_batch
        if trainer.strategy.handles_gradient_accumulation and 0 < batches % accumulation < batches:
            # DeepSpeed takes no short step, so the next epoch takes up those batches.
            return pace._replace(epoch_limit=(batches - batches % accumulation) * pace.global_batch)
        return pace

    def _resumed_epoch(self, cursor: Cursor, checkpoint: dict[str, Any]) -> tuple[int, int]:
        return resumed_epoch(cursor, checkpoint)

    def _place(
        self, cursor: Cursor, pace: Pace, checkpoint: dict[str, Any]
    ) -> tuple[int, int, int]:
        """The step, epoch and batch index at which Lightning goes on."""
        return cursor.step, cursor.epoch, self._first_index(cursor, pace)

    def _first_index(self, cursor: Cursor, pace: Pace) -> int:
        """Lightning's index for the next batch. It steps at multiples of the accumulation."""
        return cursor.epoch_rows // pace.global_batch // pace.accumulation * pace.accumulation


class FitSampler(EpochSampler):
    """Lightning calls `set_epoch` at the start of every epoch, a resumed one included."""

    def __init__(self, fit: Fit, batch_size: Callable[[], int], ranks: Callable[[], Ranks]) -> None:
        super().__init__(fit.plan, batch_size(), ranks, Epochs())
        self.fit, self._batch_size = fit, batch_size
        self._is_trained_on = False

    def __len__(self) -> int:
        planned = self.fit.length if self._is_trained_on else 0
        return planned or self.fit.nominal_length(self.num_replicas, self.batch_size)

    def set_epoch(self, epoch: int) -> None:
        if not internals.is_training_on(self.fit.trainer, self):
            super().set_epoch(epoch)
            return
        self.batch_size, self._is_trained_on = self._batch_size(), True
        self.fit.start_epoch(self.num_replicas, self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        if not self._is_trained_on:
            yield from super().__iter__()
            return
        steps = self.fit.rest_of_epoch(self.rank, self.num_replicas, self.batch_size)
        yield from chain.from_iterable(steps)


class FitLoader(BatchLoader):
    """The state is the DataModule's. These methods only tell Lightning that it can resume."""

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        fit = getattr(self.sampler, "fit", None)
        for batch in super().__iter__():
            if fit and internals.is_training_on(fit.trainer, self.sampler):
                fit.on_fetch()
            yield batch

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


class _FitHooks(Callback):
    """Tells the fit of the Trainer's events, and the loggers where it stands in the data."""

    fit: Fit | None = None

    def on_load_checkpoint(self, trainer: Any, _: Any, checkpoint: dict[str, Any]) -> None:
        if self.fit:
            self.fit.on_load(checkpoint)
        # Lightning files a DataModule's state under its class's name. This finds any other.
        kind = type(trainer.datamodule)
        is_unfiled = hasattr(kind, "_mixture") and kind.__qualname__ not in checkpoint
        if is_unfiled and (state := state_in(checkpoint)):
            trainer.datamodule.load_state_dict(state.to_dict())

    def on_train_start(self, *_: Any) -> None:
        if self.fit:
            self.fit.on_start()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self.fit:
            self.fit.on_batch_end()
            # Through the module, so that a loss and its tokens reach a logger together.
            if trainer.loggers and internals.is_about_to_log(trainer):
                pl_module.log_dict(_progress_of(self.fit.plan), on_step=True, on_epoch=False)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.fit and trainer.loggers and not trainer.sanity_checking:
            # Every rank has the same values, so there is nothing to exchange.
            values = _progress_of(self.fit.plan)
            pl_module.log_dict(values, reduce_fx="max", sync_dist=True, rank_zero_only=True)

    def teardown(self, *_: Any, **__: Any) -> None:
        if self.fit:
            self.fit.on_end()
        self.fit = None

    on_exception = teardown


def _progress_of(plan: Plan) -> dict[str, torch.Tensor]:
    state = plan.state()
    values: dict[str, float] = {"data/tokens_seen": state.tokens_seen}
    if state.stages:
        values["data/stage"] = state.stages[-1].stage
    for name, (tokens, passes) in plan.order.counts(state.cursor.position).items():
        values |= {f"data/{name}/tokens": tokens} if name else {}
        values[f"data/{name}/passes" if name else "data/passes"] = passes
    # Single precision would round a count of tokens.
    return {key: torch.tensor(value, dtype=torch.float64) for key, value in values.items()}


def _accumulation_in(trainer: Any, epoch: int) -> int:
    schedules = [one for one in trainer.callbacks if isinstance(one, GradientAccumulationScheduler)]
    if schedules:
        return schedules[-1].get_accumulate_grad_batches(epoch)
    return int(trainer.accumulate_grad_batches)


def _step_epoch_schedulers(trainer: Trainer) -> None:
    """What Lightning would have done at the last batch of the epoch before this one."""
    module = trainer.lightning_module
    for config in trainer.lr_scheduler_configs if module.automatic_optimization else ():
        is_due = config.interval == "epoch" and trainer.current_epoch % config.frequency == 0
        if is_due and not config.reduce_on_plateau:
            # It warns that the optimizer has not stepped, which holds only for this process.
            with warnings.catch_warnings(action="ignore"):
                module.lr_scheduler_step(config.scheduler, None)
