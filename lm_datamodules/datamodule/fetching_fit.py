"""A fit whose `training_step(dataloader_iter)` takes as many batches as it likes."""

from typing import Any

from lightning import Trainer

from .. import lightning_internals as internals
from ..errors import UserError
from ..loading.plan import Plan
from ..loading.segments import Cursor, Pace
from ..loading.state import DataState
from .fit import EpochFit


class FetchingFit(EpochFit):
    """The position follows the batches handed over, up to the Trainer's last step.

    A step of the data is still one accumulation of batches, so a Trainer's step may take several.
    """

    def __init__(self, trainer: Trainer, plan: Plan) -> None:
        super().__init__(trainer, plan)
        # Batches since `steps_taken`: those handed over, and those of them that were stepped on.
        self._fetched = self._used = 0
        self._left_in_epoch = self._resumed_index = 0
        self._accumulation = 1
        self.steps_taken = self._trainer_steps = internals.steps_taken(trainer)

    @property
    def step(self) -> int:
        self._follow_trainer()
        steps, rest = divmod(self._used, self._accumulation)
        return self.steps_taken + steps + bool(rest and self._used == self._left_in_epoch)

    def on_fetch(self) -> None:
        self._follow_trainer()
        self._fetched += 1

    def restore(self, state: DataState) -> None:
        self.steps_taken, self._fetched, self._used = state.cursor.step, 0, 0
        super().restore(state)

    def start_epoch(self, ranks: int, batch_size: int) -> None:
        # A call that ran out of batches ended the last epoch with no step.
        self._used = self._fetched
        self.steps_taken, self._fetched, self._used = self.step, 0, 0
        super().start_epoch(ranks, batch_size)
        self._accumulation = self.trainer.accumulate_grad_batches
        self._left_in_epoch, self._resumed_index = self.length - self._resumed_index, 0

    def _follow_trainer(self) -> None:
        if (steps := internals.steps_taken(self.trainer)) == self._trainer_steps:
            return
        taken, self._used, self._trainer_steps = self._fetched - self._used, self._fetched, steps
        if taken in (0, self._accumulation) or self._used == self._left_in_epoch:
            return
        if self._used % self._accumulation:
            raise UserError(
                f"training_step took {taken} batches for a step, so a resume would repeat some. "
                f"Take a multiple of accumulate_grad_batches={self._accumulation}."
            )
        if self._plan.options.skip_steps or self._plan.is_weighted:
            raise UserError(
                f"training_step took {taken} batches for a step, but skip_steps and "
                f"num_items_in_batch count {self._accumulation} to a step. Take one batch a call, "
                "and raise accumulate_grad_batches, or do without them (token_weighted=False)."
            )

    def _resumed_epoch(self, cursor: Cursor, checkpoint: dict[str, Any]) -> tuple[int, int]:
        # Lightning may end the epoch with batches that it has not stepped on. They come again.
        return cursor.epoch, cursor.epoch_rows

    def _place(
        self, cursor: Cursor, pace: Pace, checkpoint: dict[str, Any]
    ) -> tuple[int, int, int]:
        calls, in_epoch = internals.calls_made(checkpoint)
        self._resumed_index = in_epoch - in_epoch % pace.accumulation if cursor.epoch_rows else 0
        is_automatic = self.trainer.lightning_module.automatic_optimization
        step = checkpoint["global_step"] if is_automatic else calls
        return step, cursor.epoch, self._resumed_index

    def _first_index(self, cursor: Cursor, pace: Pace) -> int:
        if not cursor.epoch_rows:
            self._resumed_index = 0
        return self._resumed_index
