"""Keeping Lightning's fit loop and the data in step."""

import logging
import warnings
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, TypeVar

from lightning import Callback, LightningModule, Trainer

from .. import lightning_internals as internals
from ..loading.loaders import BatchLoader
from ..loading.ranks import Ranks, tell
from ..loading.run import Course, Run, pace_for
from ..loading.samplers import EpochSampler
from ..loading.state import DataState
from ..loading.timeline import Cursor, Pace

C = TypeVar("C", bound=Callback)

NO_STATE = "The checkpoint has no data state, so the data starts from its beginning."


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


class StateFinder(Callback):
    """Lightning files a DataModule's state under its class's name. This finds another class's."""

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        data = trainer.datamodule  # type: ignore[attr-defined]
        if hasattr(type(data), "_feed") and type(data).__qualname__ not in checkpoint:
            for state in filter(DataState.is_one, checkpoint.values()):
                data.load_state_dict(state)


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

    def pace(self, ranks: int, batch_size: int) -> Pace:
        accumulation, limit = self.trainer.accumulate_grad_batches, self.trainer.limit_train_batches
        return pace_for(self.order, ranks, batch_size, accumulation, limit)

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
        epoch, epoch_rows = resumed_epoch(state.cursor, checkpoint)
        self.go_on(pace := self.pace(ranks, batch_size), epoch=epoch, epoch_rows=epoch_rows)
        cursor = self.timeline.cursor(state.cursor.step)
        self._owes_epoch_end = cursor.epoch > epoch
        self._resumes_mid_epoch = cursor.epoch_rows > 0
        place = cursor.step, cursor.epoch, _batch_index(cursor, pace)
        accumulation = state.stretches[-1].pace.accumulation
        internals.rewrite_counters(self.trainer, checkpoint, *place, accumulation)

    def start_epoch(self, ranks: int, batch_size: int) -> int:
        """Plan the epoch that is about to start, and return its length in Lightning's count."""
        trainer, step, pace = self.trainer, self.step, self.pace(ranks, batch_size)
        if step and not self._has_history:
            tell(NO_STATE, logging.WARNING)
        self._has_history = True
        self.go_on(pace, step=step)
        cursor = self.timeline.cursor(step)
        if trainer.overfit_batches:  # type: ignore[attr-defined]
            self.go_on(pace, epoch=trainer.current_epoch, epoch_rows=0, position=0)
        elif cursor.epoch != trainer.current_epoch or (
            cursor.epoch_rows and not self._resumes_mid_epoch
        ):
            # The last epoch was cut short, so this one takes up the rest of the pass.
            self.go_on(pace, epoch=trainer.current_epoch, epoch_rows=0)
        if self._owes_epoch_end:
            _step_epoch_schedulers(trainer)
        self._resumes_mid_epoch = self._owes_epoch_end = False
        index = _batch_index(self.timeline.cursor(step), pace)
        if index == 0:
            internals.start_epoch_afresh(trainer)
        length = index + sum(len(batches) for _, batches in self.timeline.rest_of_epoch(step))
        internals.resize_epoch(trainer, length)
        return length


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

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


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
