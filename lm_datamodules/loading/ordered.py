"""The run's rows as a plain dataset, for loops that make their own loader."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.utils.data import Dataset

from ..errors import UserError
from .batches import Batch, rows_of
from .dealing import Request
from .run import Course, pace_for
from .staged_run import StagedRun
from .timeline import Cursor, Stretch


class OrderedDataset(Dataset[Batch]):
    """One epoch's rows, or all the stages', for all ranks, in the order of training.

    Attributes:
        accumulation: The batches that each rank must accumulate for one step of the stages.
    """

    def __init__(self, course: Course, batch_size: int, ranks: int) -> None:
        self._course, self._batch_size = course, batch_size
        self._pace = pace_for(course.order, ranks, batch_size)
        self._staged = StagedRun(course) if course.stages else None
        self._rows = course.order.epoch_rows - course.order.epoch_rows % self._pace.global_batch
        self.accumulation = 1
        if self._staged:
            self._staged.begin(ranks, batch_size)
            self._step_rows = _rows_of_every_step(self._staged, self._pace.global_batch)
            self._rows = self._staged.total_steps * self._step_rows
            self.accumulation = self._step_rows // self._pace.global_batch
        elif course.skips:
            raise UserError("A dataset has no steps for skip_steps= to skip. Use iter_batches().")
        # Shared, so that it reaches workers that outlive an epoch.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        self._last_read = -1, -1

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch. Accelerate and the Transformers `Trainer` do so by themselves."""
        if epoch and self._staged:
            raise UserError("The stages are over: they are one epoch. Pass num_train_epochs=1.")
        self._epoch.fill_(epoch)
        self._last_read = -1, -1

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: int) -> Batch:
        return self._read(range(self._rows)[index], 1)[0]

    def __getitems__(self, indexes: Sequence[int]) -> list[Batch]:
        first, size = indexes[0], self._batch_size
        is_a_batch = first % size == 0 and list(indexes) == list(range(first, first + size))
        place = int(self._epoch), first
        if not is_a_batch or place < self._last_read:
            raise UserError(
                f"ordered_dataset() must be read in order, {size} rows at a time, and once "
                'an epoch. Pass train_sampling_strategy="sequential" and '
                f"per_device_train_batch_size={size} to TrainingArguments, or shuffle=False and "
                f"batch_size={size} to a DataLoader, and then call the dataset's set_epoch(). "
                "On several GPUs, start a process for each, with torchrun."
            )
        self._last_read = place
        return self._read(first, size)

    def _read(self, first: int, count: int) -> list[Batch]:
        """Rows that lie in one global batch."""
        order = self._course.order
        if self._staged:
            step, row = divmod(first, self._step_rows)
            asked = self._staged.part(self._staged.whole(step), range(row, row + count))
        else:
            batch, row = divmod(int(self._epoch) * self._rows + first, self._pace.global_batch)
            position = Stretch(Cursor(), self._pace, order.pass_rows).position_of(batch) + row
            asked = Request(order.draws(np.arange(position, position + count)))
        return rows_of(self._course.dataset[asked])


def _rows_of_every_step(run: StagedRun, global_batch: int) -> int:
    rows, *others = sorted({leg.rows for leg in run.legs})
    if others or rows % global_batch:
        raise UserError(
            f"The stages' steps have {' or '.join(map(str, [rows, *others]))} rows, and a loop "
            f"with its own loader needs one multiple of {global_batch} (batch_size on all ranks). "
            "Keep tokens_per_step / seq_len at such a number, or loop over iter_steps()."
        )
    return rows
