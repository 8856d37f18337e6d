"""Runs that stop in every way there is, and start again from their checkpoint."""

import contextlib
import os
import signal
from dataclasses import dataclass

from lightning import Callback
from lightning.pytorch.utilities.exceptions import SIGTERMException

from . import quiet_trainer
from .processes import run_ranks
from .training import Recorder, inputs_of


@dataclass
class Leg:
    """One stretch of a run. It stops the `after`-th time that it meets the event `stop`."""

    stop: str | None = None
    after: int = 1
    ranks: int = 1
    batch_size: int = 2
    accumulation: int = 1
    workers: int = 0
    # In place of the run's, for a leg that edits the data.
    make_data: object = None


class Stopped(Exception):
    pass


class Stopper(Callback):
    def __init__(self, leg, checkpoint):
        self.leg, self.checkpoint, self.count = leg, checkpoint, 0

    def meet(self, event, trainer):
        self.count += event == self.leg.stop
        if event == self.leg.stop and self.count == self.leg.after:
            if event == "sigterm":
                os.kill(os.getpid(), signal.SIGTERM)
            else:
                trainer.save_checkpoint(self.checkpoint)
                raise Stopped

    def on_train_batch_start(self, trainer, *_):
        self.meet("batch_start", trainer)
        self.meet("sigterm", trainer)

    def on_train_batch_end(self, trainer, *_):
        self.meet("batch_end", trainer)

    def on_train_epoch_start(self, trainer, _):
        self.meet("epoch_start", trainer)

    def on_train_epoch_end(self, trainer, _):
        self.meet("epoch_end", trainer)

    def on_validation_batch_end(self, trainer, *_):
        self.meet("mid_validation", trainer)

    def on_validation_end(self, trainer, _):
        self.meet("validation_end", trainer)

    def on_exception(self, trainer, module, exception):
        if isinstance(exception, SIGTERMException):
            trainer.save_checkpoint(self.checkpoint)


STOPS = [
    *("batch_start", "batch_end", "epoch_start", "epoch_end"),
    *("mid_validation", "validation_end", "sigterm", "max_steps"),
]


def texts_of(batch):
    """Each row's text, which does not depend on how far its batch pads it."""
    return [bytes(id_ for id_ in row if id_ < 256) for row in inputs_of(batch).tolist()]


def _fit(make_data, leg, checkpoint, resume_from, first_step, options):
    data = (leg.make_data or make_data)(batch_size=leg.batch_size, num_workers=int(leg.workers))
    model = Recorder(texts_of)
    if leg.stop == "max_steps":
        options = options | {"max_steps": first_step + leg.after}
    trainer = quiet_trainer(
        devices=leg.ranks,
        strategy="ddp" if leg.ranks > 1 else "auto",
        accumulate_grad_batches=leg.accumulation,
        callbacks=[Stopper(leg, checkpoint)],
        **options,
    )
    handler = signal.getsignal(signal.SIGTERM)
    # Lightning would go on to call the handler that it found, such as a test runner's.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        with contextlib.suppress(Stopped, SIGTERMException):
            trainer.fit(model, data, ckpt_path=resume_from, weights_only=True)
            trainer.save_checkpoint(checkpoint)
    finally:
        signal.signal(signal.SIGTERM, handler)
    # Batches after the last optimizer step left no trace in the checkpoint.
    kept = [(step, rows) for step, rows in model.seen if step < trainer.global_step]
    return kept, trainer.global_step, model.table.tolist()


def run_legs(make_data, legs, folder, **options):
    """Each global batch trained on, as (step, rows, leg), and the final weights."""
    folder.mkdir(exist_ok=True)
    batches, step, previous = [], 0, None
    for number, leg in enumerate(legs):
        checkpoint = folder / f"{number}.ckpt"
        arguments = make_data, leg, checkpoint, previous, step, options
        results = run_ranks(_fit, leg.ranks, *arguments) if leg.ranks > 1 else [_fit(*arguments)]
        for shares in zip(*(kept for kept, _, _ in results), strict=True):
            batches.append((shares[0][0], [row for _, rows in shares for row in rows], leg))
        (_, step, weights), previous = results[0], checkpoint
    return batches, weights
