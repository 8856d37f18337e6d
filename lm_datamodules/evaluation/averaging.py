"""Under Lightning's `WeightAveraging`, a score is of the averaged weights, as validation is."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging


def averagers(trainer: Trainer) -> list[WeightAveraging]:
    return [one for one in getattr(trainer, "callbacks", ()) if isinstance(one, WeightAveraging)]


@contextmanager
def averaged_weights(trainer: Trainer, module: LightningModule) -> Iterator[None]:
    """Between training steps, swap the average in. Validation has done so already."""
    with ExitStack() as stack:
        for one in averagers(trainer) if trainer.training else ():
            # It may come later among the callbacks, and it takes in each step only once.
            WeightAveraging.on_train_batch_end(one, trainer, module, None, None, 0)
            WeightAveraging.on_validation_epoch_start(one, trainer, module)
            stack.callback(WeightAveraging.on_validation_epoch_end, one, trainer, module)
        yield


def average_the_epoch(trainer: Trainer, module: LightningModule) -> bool:
    """Likewise bring forward an update that is due as an epoch ends, and say if there is one."""
    due = [one for one in averagers(trainer) if one.should_update(epoch_idx=trainer.current_epoch)]
    for one in due:
        WeightAveraging.on_train_epoch_end(one, trainer, module)
    return bool(due)
