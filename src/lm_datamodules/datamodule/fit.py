"""Keeping Lightning's fit loop and the data in step, through the loop's private state."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lightning import Callback, LightningModule, Trainer

from ..loading.loaders import BatchLoader
from ..loading.order import Order
from ..loading.ranks import Ranks, tell
from ..loading.run import Run, pace_for
from ..loading.samplers import EpochSampler, deal
from ..loading.state import DataState
from ..loading.timeline import Cursor, Pace

_NO_STATE = "The checkpoint has no data state, so the data starts from its beginning."
_COUNTERS = ("ready", "started", "processed", "completed")


def checkpoint_being_loaded(trainer: Trainer | None) -> dict[str, Any] | None:
    return (trainer._checkpoint_connector._loaded_checkpoint or None) if trainer else None


def resumed_epoch(cursor: Cursor, checkpoint: dict[str, Any]) -> tuple[int, int]:
    """The epoch in which a fit from this checkpoint starts, and the rows of it that are done."""
    if cursor.epoch_rows and "loops" in checkpoint:
        batches = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        is_done = batches["current"]["processed"] == batches["current"]["ready"]
        if batches["is_last_batch"] and is_done:
            # A skip, or `on_train_batch_start`, ended the epoch early.
            return cursor.epoch + 1, 0
    return cursor.epoch, cursor.epoch_rows


class StateFinder(Callback):
    """Lightning files a DataModule's state under its class's name. This finds another class's."""

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        data = trainer.datamodule  # type: ignore[attr-defined]
        if hasattr(data, "_fit") and type(data).__qualname__ not in checkpoint:
            for state in filter(DataState.is_one, checkpoint.values()):
                data.load_state_dict(state)


class FitRun(Run):
    """The position follows the Trainer's steps, since a loader's own count runs ahead of them."""

    def __init__(
        self, trainer: Trainer, order: Order, skips: Sequence[tuple[int, int]], may_restart: bool
    ) -> None:
        super().__init__(order, skips, may_restart)
        self.trainer = trainer
        if not any(isinstance(callback, StateFinder) for callback in trainer.callbacks):  # type: ignore[attr-defined]
            trainer.callbacks.insert(0, StateFinder())  # type: ignore[attr-defined]
        self._has_history = False
        self._resumes_mid_epoch = False
        # The rest of the checkpoint's epoch was skipped, or is less than one of the new batches.
        self._owes_epoch_end = False

    @property
    def step(self) -> int:
        # With manual optimization, `global_step` counts each optimizer's steps.
        if self.trainer.lightning_module.automatic_optimization:
            return self.trainer.global_step
        batches: Any = self.trainer.fit_loop.epoch_loop.batch_progress.total
        # A batch that `on_train_batch_start` turns down counts as processed, but not as started.
        return int(min(batches.started, batches.processed))

    def pace(self, ranks: int, batch_size: int) -> Pace:
        accumulation, limit = self.trainer.accumulate_grad_batches, self.trainer.limit_train_batches
        return pace_for(self.order, ranks, batch_size, accumulation, limit)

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
        loop = checkpoint["loops"]["fit_loop"]
        batches = loop["epoch_loop.batch_progress"]
        epoch, epoch_rows = resumed_epoch(state.cursor, checkpoint)
        self.go_on(pace := self.pace(ranks, batch_size), epoch=epoch, epoch_rows=epoch_rows)
        cursor = self.timeline.cursor(state.cursor.step)
        self._owes_epoch_end = cursor.epoch > epoch
        index = _batch_index(cursor, pace)
        self._resumes_mid_epoch = cursor.epoch_rows > 0
        total = batches["total"]["processed"]
        if not self.trainer.lightning_module.automatic_optimization:
            total = cursor.step
        elif not batches["is_last_batch"]:
            total -= batches["current"]["processed"] % state.stretches[-1].pace.accumulation
        # Mid-epoch, the counters are those of a checkpoint saved in `on_train_batch_end`.
        is_open = int(index > 0)
        epochs = _counters(cursor.epoch, ready=is_open, started=is_open)
        loop["epoch_progress"] = {"total": epochs, "current": epochs}
        loop["epoch_loop.batch_progress"] = {
            "total": _counters(total, completed=-is_open),
            "current": _counters(index, completed=-is_open),
            "is_last_batch": False,
        }
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] = cursor.step - is_open
        loop.pop("epoch_loop.val_loop.batch_progress", None)

    def start_epoch(self, ranks: int, batch_size: int) -> int:
        """Plan the epoch that is about to start, and return its length in Lightning's count."""
        trainer, step, pace = self.trainer, self.step, self.pace(ranks, batch_size)
        if step and not self._has_history:
            tell(_NO_STATE, logging.WARNING)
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
            trainer.fit_loop.epoch_loop.restarting = False
        return index + sum(len(batches) for _, batches in self.timeline.rest_of_epoch(step))


class FitSampler(EpochSampler):
    """Lightning calls `set_epoch` at the start of every epoch, a resumed one included."""

    def __init__(self, run: FitRun, batch_size: int, ranks: Callable[[], Ranks]) -> None:
        super().__init__(run.order, batch_size, ranks)
        self._run = run
        self._length: int | None = None

    def __len__(self) -> int:
        return super().__len__() if self._length is None else self._length

    def set_epoch(self, epoch: int) -> None:
        trainer = self._run.trainer
        if not self._is_in_fit_loop():
            super().set_epoch(epoch)
            return
        self._length = self._run.start_epoch(self.num_replicas, self.batch_size)
        _resize_epoch(trainer, self._length)

    def __iter__(self) -> Iterator[Any]:
        if self._length is None:
            yield from super().__iter__()
            return
        run = self._run
        # A callback may have changed the accumulation since `set_epoch`.
        run.go_on(run.pace(self.num_replicas, self.batch_size))
        yield from deal(run.order, list(run.timeline.rest_of_epoch(run.step)), self.rank)

    def _is_in_fit_loop(self) -> bool:
        loaders = self._run.trainer.fit_loop._combined_loader
        return loaders is not None and any(
            getattr(loader, "sampler", None) is self for loader in loaders.flattened
        )


class FitLoader(BatchLoader):
    """The state is the DataModule's. These methods only tell Lightning that it can resume."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def _batch_index(cursor: Cursor, pace: Pace) -> int:
    """Lightning's index for the next batch. It steps at multiples of the accumulation."""
    return cursor.epoch_rows // pace.global_batch // pace.accumulation * pace.accumulation


def _counters(count: int, **offsets: int) -> dict[str, int]:
    return {name: count + offsets.get(name, 0) for name in _COUNTERS}


def _step_epoch_schedulers(trainer: Trainer) -> None:
    """What Lightning would have done at the last batch of the epoch before this one."""
    module = trainer.lightning_module
    for config in trainer.lr_scheduler_configs if module.automatic_optimization else ():
        is_due = config.interval == "epoch" and trainer.current_epoch % config.frequency == 0
        if is_due and not config.reduce_on_plateau:
            # It warns that the optimizer has not stepped, which holds only for this process.
            with warnings.catch_warnings(action="ignore"):
                module.lr_scheduler_step(config.scheduler, None)


def _resize_epoch(trainer: Trainer, length: int) -> None:
    loop = trainer.fit_loop
    assert loop._combined_loader is not None
    assert loop._data_fetcher is not None
    if length == loop.max_batches or len(loop._combined_loader.flattened) > 1:
        return
    loop.max_batches = length
    loop._combined_loader.limits = [length]
    if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
        trainer.val_check_batch = max(1, int(length * trainer.val_check_interval))
    elif isinstance(trainer.val_check_interval, int) and trainer.check_val_every_n_epoch:
        trainer.val_check_batch = min(trainer.val_check_interval, length)
    iter(loop._data_fetcher)
