"""Where the training loaders stand when no Trainer counts their steps."""

from copy import deepcopy
from dataclasses import replace

from .precedence import Precedence
from .run import Course, Run
from .state import DataState


class Epochs:
    """The loaders of one DataModule share it, so that a new loader goes on from the last."""

    def __init__(self) -> None:
        self.iterations = Precedence()
        # The next epoch, as the loop counts them.
        self.number = 0
        self.resume_from(None)

    def resume_from(self, saved: DataState | None) -> None:
        self.saved = saved
        # That of the iteration whose batches are counted.
        self.run: Run | None = None
        # Whether another loader has drawn the batches, so that they could not be counted.
        self.is_bypassed = False
        # Fabric counts epochs from 0 in each process, and Lightning counts a stop as one's end.
        self._offset: int | None = None

    def start(self, course: Course, ranks: int, batch_size: int) -> Run:
        """A run at the start of this epoch or, if the saved state lies in it, at that state."""
        if self.run and self._offset is not None:
            unfinished = self.run.timeline.cursor(self.run.step).epoch
            if unfinished == self.number + self._offset - 1:
                # The loop cut the last epoch short, so this one takes up where that stopped.
                self.saved, self._offset = self.run.state(), None
        if self._offset is None:
            self._offset = self.saved.cursor.epoch - self.number if self.saved else 0
        epoch = max(0, self.number + self._offset)
        run = Run(replace(course, order=deepcopy(course.order)))
        if self.saved and self.saved.cursor.epoch <= epoch:
            run.restore(self.saved)
        run.begin(ranks, batch_size)
        cursor = run.timeline.cursor(run.step)
        if cursor.epoch > epoch:  # what was left of it is less than a batch
            self._offset += cursor.epoch - epoch
        elif cursor.epoch < epoch:
            batches = course.order.epoch_rows // (ranks * batch_size)
            run.steps_taken += run.batches_left() + (epoch - cursor.epoch - 1) * batches
        return run
