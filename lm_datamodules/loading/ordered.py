"""The run's rows as a plain dataset, for loops that make their own loader."""

from collections.abc import Sequence

import torch
from torch.utils.data import Dataset

from ..errors import UserError
from .batches import Batch, rows_of
from .plan import Plan
from .segments import Pace


class OrderedDataset(Dataset[Batch]):
    """One epoch's rows, or all the stages', for all ranks, in the order of training.

    Attributes:
        accumulation: The batches that each rank must accumulate for one step of the stages.
    """

    def __init__(self, plan: Plan, batch_size: int, ranks: int) -> None:
        self._plan, self._batch_size = plan, batch_size
        size = Pace.of(plan.order, ranks, batch_size).global_batch
        plan.schedule(plan.pace(ranks, batch_size))
        self._step_rows, self._steps = size, plan.order.epoch_rows // size
        if plan.total_steps is not None:
            self._step_rows, self._steps = _rows_of_every_step(plan, size), plan.total_steps
        elif plan.skips:
            raise UserError("A dataset has no steps for skip_steps= to skip. Use iter_batches().")
        self.accumulation = self._step_rows // size
        # Shared, so that it reaches workers that outlive an epoch.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        self._last_read = -1, -1

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch. Accelerate and the Transformers `Trainer` do so by themselves."""
        if epoch and self._plan.stages:
            raise UserError("The stages are over: they are one epoch. Pass num_train_epochs=1.")
        self._epoch.fill_(epoch)
        self._last_read = -1, -1

    def __len__(self) -> int:
        return self._steps * self._step_rows

    def __getitem__(self, index: int) -> Batch:
        batch, row = divmod(range(len(self))[index], self._batch_size)
        return self._read(batch)[row]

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
        return self._read(first // size)

    def _read(self, batch: int) -> list[Batch]:
        """The rows of a batch. Batches are numbered rank by rank within each global one."""
        step, slot = divmod(batch, self._step_rows // self._batch_size)
        step += int(self._epoch) * self._steps
        segment, first = self._plan.segment_at(step), slot * self._batch_size
        (whole,) = segment.wholes(self._plan.indices, range(step, step + 1))
        return rows_of(
            self._plan.dataset[segment.part(whole, range(first, first + self._batch_size))]
        )


def _rows_of_every_step(plan: Plan, global_batch: int) -> int:
    rows, *others = sorted({segment.rows for segment in plan.stages})
    if others or rows % global_batch:
        raise UserError(
            f"The stages' steps have {' or '.join(map(str, [rows, *others]))} rows, and a loop "
            f"with its own loader needs one multiple of {global_batch} (batch_size on all ranks). "
            "Keep tokens_per_step / seq_len at such a number, or loop over iter_steps()."
        )
    return rows
