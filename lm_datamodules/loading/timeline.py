"""Which positions of the order each optimizer step takes: arithmetic, with nothing replayed."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..errors import UserError


class Cursor(NamedTuple):
    """Where a run stands just before an optimizer step."""

    step: int = 0
    epoch: int = 0
    # Rows consumed in this epoch, and in the whole order.
    epoch_rows: int = 0
    position: int = 0


class Pace(NamedTuple):
    """How a run consumes the order."""

    ranks: int
    batch_size: int
    accumulation: int = 1
    # The rows in an epoch. None ends an epoch where the pass ends.
    epoch_limit: int | None = None

    @property
    def global_batch(self) -> int:
        return self.ranks * self.batch_size

    def steps_for(self, batches: int) -> int:
        """An epoch's last step may accumulate fewer batches than the others."""
        return -(-batches // self.accumulation)


@dataclass(frozen=True)
class Stretch:
    """The run from one step on, for as long as its pace stays the same. Batches count from 0."""

    start: Cursor
    pace: Pace
    pass_rows: int
    # The number of steps whose rows were passed over on purpose, to get to `start`.
    skipped_steps: int = 0

    def position_of(self, batch: int) -> int:
        size = self.pace.global_batch
        pass_, offset = divmod(self.start.position, self.pass_rows)
        if batch < (left := (self.pass_rows - offset) // size):
            return self.start.position + batch * size
        passes, batch = divmod(batch - left, self.pass_rows // size)
        return (pass_ + 1 + passes) * self.pass_rows + batch * size

    def locate(self, step: int) -> tuple[Cursor, range]:
        """The cursor at `step`, and the batches from there to the end of its epoch."""
        start, pace = self.start, self.pace
        whole = (pace.epoch_limit or self.pass_rows) // pace.global_batch
        if pace.epoch_limit:
            rows_left = max(0, pace.epoch_limit - start.epoch_rows)
        else:
            rows_left = self.pass_rows - start.position % self.pass_rows
        first = rows_left // pace.global_batch or (0 if start.epoch_rows else whole)
        steps = step - start.step
        if steps < pace.steps_for(first):
            epoch, epoch_rows, batches = start.epoch, start.epoch_rows, range(first)
        else:
            epochs, steps = divmod(steps - pace.steps_for(first), pace.steps_for(whole))
            begin = first + epochs * whole
            epoch, epoch_rows, batches = start.epoch + 1 + epochs, 0, range(begin, begin + whole)
        done = steps * pace.accumulation
        epoch_rows += done * pace.global_batch
        return Cursor(step, epoch, epoch_rows, self.position_of(batches[done])), batches[done:]

    def skipping(self, first_step: int, stop_step: int) -> "Stretch":
        """The stretch in which `first_step` takes the rows that `stop_step` would have."""
        here, _ = self.locate(first_step)
        there, _ = self.locate(stop_step)
        start = here._replace(position=there.position)
        if self.pace.epoch_limit is None and there.epoch > here.epoch and here.epoch_rows:
            start = start._replace(epoch=here.epoch + 1, epoch_rows=0)
        return Stretch(start, self.pace, self.pass_rows, stop_step - first_step)


@dataclass
class Timeline:
    """A run's stretches, in order. Those for skips that lie ahead are already in place."""

    pass_rows: int
    skips: Sequence[tuple[int, int]] = ()
    stretches: list[Stretch] = field(default_factory=list)

    def continue_from(self, cursor: Cursor, pace: Pace) -> None:
        self.stretches = self.before(cursor.step)
        self._check_no_skip_was_missed(cursor.step)
        stretch = Stretch(cursor, pace, self.pass_rows)
        last = self.stretches[-1] if self.stretches else None
        if last and last.pace == pace and last.locate(cursor.step)[0] == cursor:
            stretch = last
        else:
            self.stretches.append(stretch)
        for first, stop in sorted(self.skips):
            if first >= cursor.step:
                self.stretches.append(stretch := stretch.skipping(first, stop))

    def before(self, step: int) -> list[Stretch]:
        return [stretch for stretch in self.stretches if stretch.start.step < step]

    def stretch_at(self, step: int) -> Stretch:
        return self.stretches[self._index_at(step)]

    def cursor(self, step: int) -> Cursor:
        """Where `step` starts."""
        return self.stretch_at(step).locate(step)[0]

    def consumed(self, step: int) -> Cursor:
        """Where the step before ended. It differs from `cursor` only if `step` starts a skip."""
        index = self._index_at(step)
        while self.stretches[index].start.step == step and self.stretches[index].skipped_steps:
            index -= 1
        return self.stretches[index].locate(step)[0]

    def rest_of_epoch(self, step: int) -> Iterator[tuple[Stretch, range]]:
        """The batches from `step` to the end of its epoch."""
        epoch = self.cursor(step).epoch
        while (cursor := self.cursor(step)).epoch == epoch:
            index = self._index_at(step)
            stretch = self.stretches[index]
            _, batches = stretch.locate(cursor.step)
            for following in self.stretches[index + 1 : index + 2]:
                batches = batches[: (following.start.step - step) * stretch.pace.accumulation]
            yield stretch, batches
            step += stretch.pace.steps_for(len(batches))

    def _index_at(self, step: int) -> int:
        return max(0, bisect_right(self.stretches, step, key=lambda one: one.start.step) - 1)

    def _check_no_skip_was_missed(self, step: int) -> None:
        applied = {(one.start.step, one.start.step + one.skipped_steps) for one in self.stretches}
        began = self.stretches[0].start.step if self.stretches else step
        for first, stop in self.skips:
            if began <= first < step and (first, stop) not in applied:
                raise missed_skip((first, stop), step)


def missed_skip(skip: tuple[int, int], step: int) -> UserError:
    return UserError(
        f"skip_steps has {skip}, but this run is at step {step} and has trained on those rows. "
        f"Resume from a checkpoint at or before step {skip[0]}."
    )
