"""When `ModelCheckpoint` and `EarlyStopping` are about to read a score. Lightning has no hook."""

from collections.abc import Collection
from typing import Literal

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from .. import lightning_internals as internals
from ..errors import UserError

Moment = Literal["batch", "validation", "epoch"]


def has_validation(trainer: Trainer) -> bool:
    is_empty = trainer.val_dataloaders is not None and not sum(trainer.num_val_batches)
    return trainer.enable_validation and not is_empty


class Monitors:
    """The callbacks of one fit that read any of `keys`."""

    def __init__(self, trainer: Trainer, keys: Collection[str]) -> None:
        self._savers = [
            one
            for one in trainer.checkpoint_callbacks
            if isinstance(one, ModelCheckpoint)
            and (one.monitor in keys or any(f"{{{key}" in (one.filename or "") for key in keys))
        ]
        self._stoppers = [one for one in trainer.early_stopping_callbacks if one.monitor in keys]
        self._muted: list[EarlyStopping] = []
        if any(map(internals.saves_by_time, self._savers)):
            raise UserError(
                "A ModelCheckpoint that saves by train_time_interval would get the perplexity of "
                "earlier weights. Give it every_n_train_steps instead, or have it monitor nothing."
            )

    def will_read(self, trainer: Trainer, moment: Moment) -> bool:
        if any(internals.will_save(one, trainer, moment) for one in self._savers):
            return True
        if moment == "batch" or not has_validation(trainer):
            return False
        return any(
            internals.checks_at_epoch_end(one) == (moment == "epoch") for one in self._stoppers
        )

    def check_for_a_stop(self, trainer: Trainer) -> None:
        """With no validation to set the pace, patience counts the evaluations."""
        if not has_validation(trainer):
            for one in self._stoppers:
                internals.check_for_a_stop(one, trainer)

    def mute_at_epoch_end(self, trainer: Trainer) -> None:
        """Or one evaluation would count twice, and an epoch with none would fail."""
        if not has_validation(trainer):
            for one in self._stoppers:
                if internals.checks_at_epoch_end(one):
                    internals.set_checks_at_epoch_end(one, False)
                    self._muted.append(one)

    def release(self) -> None:
        while self._muted:
            internals.set_checks_at_epoch_end(self._muted.pop(), True)
