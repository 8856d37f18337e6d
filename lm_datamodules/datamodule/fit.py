"""Keeping Lightning's fit loop and the data in step."""

import warnings
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, TypeVar

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from .. import lightning_internals as internals
from ..errors import UserError
from ..loading.batches import Batch
from ..loading.loaders import BatchLoader
from ..loading.ranks import Ranks
from ..loading.run import Course, Run, pace_for
from ..loading.samplers import EpochSampler
from ..loading.state import DataState
from ..loading.timeline import Cursor, Pace
from .checkpoints import state_in

C = TypeVar("C", bound=Callback)


def add_callback(trainer: Any, kind: type[C]) -> C:
    """The Trainer's callback of this kind. A new one goes ahead of the user's."""
    if (found := next((one for one in trainer.callbacks if isinstance(one, kind)), None)) is None:
        trainer.callbacks.insert(0, found := kind())
    return found


def resumed_epoch(cursor: Cursor, checkpoint: dict[str, Any]) -> tuple[int, int]:
    """The epoch in which a fit from this checkpoint starts, and the rows of it that are done."""
    # A skip, or `on_train_batch_start`, may have ended the epoch early.
    has_ended = cursor.epoch_rows and internals.epoch_has_ended(checkpoint)
    return (cursor.epoch + 1, 0) if has_ended else (cursor.epoch, cursor.epoch_rows)


def is_before_first_step(state: DataState, checkpoint: dict[str, Any]) -> bool:
    """Whether the state was loaded by hand and the Trainer saved it unused, as a tuner does."""
    return bool(state.cursor.step) and checkpoint.get("global_step") == 0


def refuse_without_state(trainer: Trainer, course: Course) -> None:
    """For a fit that has taken steps, but has been given no state of the data."""
    if trainer.ckpt_path is not None and not course.may_restart:
        raise UserError(
            f"{trainer.ckpt_path} has no data state, so the rows that it was trained on would come "
            'again. Pass on_data_change="restart" to start the data from its beginning.'
        )


class StateFinder(Callback):
    """Lightning files a DataModule's state under its class's name. This finds any other."""

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        data = trainer.datamodule  # type: ignore[attr-defined]
        is_unfiled = hasattr(type(data), "_feed") and type(data).__qualname__ not in checkpoint
        if is_unfiled and (state := state_in(checkpoint)):
            data.load_state_dict(state.to_dict())


class FitRun(Run):
    """The position follows the Trainer's steps, since a loader's own count runs ahead of them."""

    def __init__(self, trainer: Trainer, course: Course) -> None:
        super().__init__(course)
        self.trainer = trainer
        add_callback(trainer, StateFinder)
        self._has_history = False
        self._resumes_mid_epoch = False
        # The rest of the checkpoint's epoch was skipped, or is less than one of the new batches.
        self._owes_epoch_end = False

    @property
    def step(self) -> int:
        return internals.steps_taken(self.trainer)

    def pace(self, ranks: int, batch_size: int, accumulation: int | None = None) -> Pace:
        trainer = self.trainer
        accumulation = accumulation or trainer.accumulate_grad_batches
        pace = pace_for(self.order, ranks, batch_size, accumulation, trainer.limit_train_batches)
        batches = (pace.epoch_limit or self.order.pass_rows) // pace.global_batch
        if trainer.strategy.handles_gradient_accumulation and 0 < batches % accumulation < batches:
            # DeepSpeed takes no short step, so the next epoch takes up those batches.
            return pace._replace(epoch_limit=(batches - batches % accumulation) * pace.global_batch)
        return pace

    def prepare(self, ranks: int, batch_size: int) -> None:
        """Refuse too little text now, and not after the model has been set up."""
        pace_for(self.order, ranks, batch_size)

    def nominal_length(self, ranks: int, batch_size: int) -> int:
        return self.order.epoch_rows // (ranks * batch_size)

    def rest_of_epoch(self, rank: int, ranks: int, batch_size: int) -> Iterator[list[Any]]:
        # A callback may have changed the accumulation since the epoch was planned.
        self.go_on(self.pace(ranks, batch_size))
        return self.steps(self.step, rank)

    def restore(self, state: DataState) -> None:
        self._has_history = True
        super().restore(state)

    def realign(self, checkpoint: dict[str, Any], ranks: int, batch_size: int) -> None:
        """Rewrite the checkpoint's counters, before Lightning reads them, to fit the new pace.

        Lightning's own are wrong after a `max_steps` stop, in the middle of an accumulation or a
        validation, and with any other global batch size.
        """
        state = self.state()
        if "loops" not in checkpoint or not state.stretches:
            return
        if is_before_first_step(state, checkpoint):
            return
        epoch, epoch_rows = self._resumed_epoch(state.cursor, checkpoint)
        pace = self.pace(ranks, batch_size, _accumulation_in(self.trainer, epoch))
        self.go_on(pace, epoch=epoch, epoch_rows=epoch_rows)
        cursor = self.timeline.cursor(state.cursor.step)
        self._owes_epoch_end = cursor.epoch > epoch
        self._resumes_mid_epoch = cursor.epoch_rows > 0
        place = self._place(cursor, pace, checkpoint)
        accumulation = state.stretches[-1].pace.accumulation
        internals.rewrite_counters(self.trainer, checkpoint, *place, accumulation)

    def start_epoch(self, ranks: int, batch_size: int) -> int:
        """Plan the epoch that is about to start, and return its length in Lightning's count."""
        trainer = self.trainer
        # A schedule sets it in a hook that Lightning leaves out when it resumes mid-epoch.
        trainer.accumulate_grad_batches = _accumulation_in(trainer, trainer.current_epoch)
        step, pace = self.step, self.pace(ranks, batch_size)
        if internals.steps_taken(trainer) and not self._has_history:
            refuse_without_state(trainer, self.course)
        self._has_history = True
        self.go_on(pace, step=step)
        cursor = self.timeline.cursor(step)
        if trainer.overfit_batches and not self._resumes_mid_epoch:  # type: ignore[attr-defined]
            self.go_on(pace, epoch=trainer.current_epoch, epoch_rows=0, position=0)
        elif cursor.epoch != trainer.current_epoch or (
            cursor.epoch_rows and not self._resumes_mid_epoch
        ):
            # The last epoch was cut short, so this one takes up the rest of the pass.
            self.go_on(pace, epoch=trainer.current_epoch, epoch_rows=0)
        if self._owes_epoch_end:
            _step_epoch_schedulers(trainer)
        self._resumes_mid_epoch = self._owes_epoch_end = False
        index = self._first_index(self.timeline.cursor(step), pace)
        if index == 0:
            internals.start_epoch_afresh(trainer)
        length = index + sum(len(batches) for _, batches in self.timeline.rest_of_epoch(step))
        internals.resize_epoch(trainer, length)
        internals.cap_batch_size_search(trainer, self.order.epoch_rows // ranks)
        return length

    def on_fetch(self) -> None:
        """The loader is about to hand over a batch."""

    def _resumed_epoch(self, cursor: Cursor, checkpoint: dict[str, Any]) -> tuple[int, int]:
        return resumed_epoch(cursor, checkpoint)

    def _place(
        self, cursor: Cursor, pace: Pace, checkpoint: dict[str, Any]
    ) -> tuple[int, int, int]:
        """The step, epoch and batch index at which Lightning goes on."""
        return cursor.step, cursor.epoch, _batch_index(cursor, pace)

    def _first_index(self, cursor: Cursor, pace: Pace) -> int:
        return _batch_index(cursor, pace)


class FitSampler(EpochSampler):
    """Lightning calls `set_epoch` at the start of every epoch, a resumed one included."""

    def __init__(self, run: Any, batch_size: Callable[[], int], ranks: Callable[[], Ranks]) -> None:
        super().__init__(run.course, batch_size(), ranks)
        self._run, self._batch_size = run, batch_size
        self._length: int | None = None

    def __len__(self) -> int:
        return self._length or int(self._run.nominal_length(self.num_replicas, self.batch_size))

    def set_epoch(self, epoch: int) -> None:
        trainer = self._run.trainer
        if not internals.is_training_on(trainer, self):
            super().set_epoch(epoch)
            return
        self.batch_size = self._batch_size()
        self._length = self._run.start_epoch(self.num_replicas, self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        if self._length is None:
            yield from super().__iter__()
            return
        steps = self._run.rest_of_epoch(self.rank, self.num_replicas, self.batch_size)
        yield from chain.from_iterable(steps)


class FitLoader(BatchLoader):
    """The state is the DataModule's. These methods only tell Lightning that it can resume."""

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        run = getattr(self.sampler, "_run", None)
        for batch in super().__iter__():
            if isinstance(run, FitRun) and internals.is_training_on(run.trainer, self.sampler):
                run.on_fetch()
            yield batch

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def _accumulation_in(trainer: Any, epoch: int) -> int:
    schedules = [one for one in trainer.callbacks if isinstance(one, GradientAccumulationScheduler)]
    if schedules:
        return schedules[-1].get_accumulate_grad_batches(epoch)
    return int(trainer.accumulate_grad_batches)


def _batch_index(cursor: Cursor, pace: Pace) -> int:
    """Lightning's index for the next batch. It steps at multiples of the accumulation."""
    return cursor.epoch_rows // pace.global_batch // pace.accumulation * pace.accumulation


def _step_epoch_schedulers(trainer: Trainer) -> None:
    """What Lightning would have done at the last batch of the epoch before this one."""
    module = trainer.lightning_module
    for config in trainer.lr_scheduler_configs if module.automatic_optimization else ():
        is_due = config.interval == "epoch" and trainer.current_epoch % config.frequency == 0
        if is_due and not config.reduce_on_plateau:
            # It warns that the optimizer has not stepped, which holds only for this process.
            with warnings.catch_warnings(action="ignore"):
                module.lr_scheduler_step(config.scheduler, None)
