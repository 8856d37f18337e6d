"""Segments of a run. Within one, a step's rows follow from its number, with nothing replayed."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from ..errors import UserError
from ..reporting import counted
from .batches import Cut, Ints, Request
from .order import Order, Shares

# The order is computed for this many rows at a time, which spreads NumPy's overhead thin.
_BLOCK_ROWS = 8192

# From positions of the order, and the step whose data is meant, to the dataset's indices.
IndicesAt = Callable[[Ints, int], Ints]


class Cursor(NamedTuple):
    """Where a run stands just before an optimizer step."""

    step: int = 0
    epoch: int = 0
    # Rows consumed in this epoch, and in the whole order.
    epoch_rows: int = 0
    position: int = 0


class Pace(NamedTuple):
    """How a run with no stages consumes the order."""

    ranks: int
    batch_size: int
    accumulation: int = 1
    # The rows in an epoch. None ends an epoch where the pass ends.
    epoch_limit: int | None = None

    @classmethod
    def of(
        cls, order: Order, ranks: int, batch_size: int, accumulation: int = 1, limit: float = 1.0
    ) -> "Pace":
        """`limit` is as `limit_train_batches`: an epoch's batches or, as a float, their share."""
        if not (batches := order.epoch_rows // (size := ranks * batch_size)):
            raise UserError(
                f"There is too little training text: {order.epoch_rows:,} rows, and one batch "
                f"takes {size:,} (batch_size={batch_size} on {counted(ranks, 'device')}). Lower "
                "batch_size or seq_len, or add text."
            )
        kept = int(batches * limit) if isinstance(limit, float) else limit
        rows = kept * size if 0 < kept < batches else order.epoch_rows
        return cls(ranks, batch_size, accumulation, None if rows == order.pass_rows else rows)

    @property
    def global_batch(self) -> int:
        return self.ranks * self.batch_size

    def steps_for(self, batches: int) -> int:
        """An epoch's last step may accumulate fewer batches than the others."""
        return -(-batches // self.accumulation)


@dataclass(frozen=True)
class EpochSegment:
    """Epoch after epoch at one pace, until the next segment. A pass drops its last short batch."""

    start: Cursor
    pace: Pace
    pass_rows: int
    # The number of steps whose rows were passed over on purpose, to get to `start`.
    skipped_steps: int = 0
    # See `Order.pass_end`.
    pass_end: int = 0

    @property
    def step(self) -> int:
        return self.start.step

    @property
    def ranks(self) -> int:
        return self.pace.ranks

    @property
    def accumulation(self) -> int:
        return self.pace.accumulation

    def position_of(self, batch: int) -> int:
        """Of a global batch, counting from the segment's first."""
        size = self.pace.global_batch
        start, rest = self.start.position, self._rest_of_pass(self.start.position)
        if batch < rest // size:
            return start + batch * size
        passes, batch = divmod(batch - rest // size, self.pass_rows // size)
        return start + rest + passes * self.pass_rows + batch * size

    def locate(self, step: int) -> tuple[Cursor, range]:
        """The cursor at `step`, and the batches from there to the end of its epoch."""
        start, pace = self.start, self.pace
        whole = (pace.epoch_limit or self.pass_rows) // pace.global_batch
        if pace.epoch_limit:
            rows_left = max(0, pace.epoch_limit - start.epoch_rows)
        else:
            rows_left = self._rest_of_pass(start.position)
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

    def cursor(self, step: int) -> Cursor:
        return self.locate(step)[0]

    def until(self, step: int) -> "EpochSegment":
        """It ends where the next one begins."""
        return self

    def end_of_epoch(self, step: int) -> int:
        return step + self.pace.steps_for(len(self.locate(step)[1]))

    def batches(self, steps: range) -> range:
        """The global batches of these steps, which lie in one epoch."""
        return self.locate(steps.start)[1][: len(steps) * self.accumulation]

    def wholes(self, indices_at: IndicesAt, steps: range) -> Iterator[Request]:
        """All the rows of each of these steps, which lie in one epoch."""
        batches = self._indices(indices_at, self.batches(steps), np.arange(self.pace.global_batch))
        while step := [*islice(batches, self.pace.accumulation)]:
            yield Request(step[0] if len(step) == 1 else np.concatenate(step))

    def shard(self, indices_at: IndicesAt, steps: range, rank: int) -> Iterator[list[Request]]:
        """One rank's batches for each of these steps."""
        mine = np.arange(self.pace.batch_size) + rank * self.pace.batch_size
        requests = map(Request, self._indices(indices_at, self.batches(steps), mine))
        return iter(lambda: list(islice(requests, self.pace.accumulation)), [])

    def part(self, whole: Request, rows: range) -> Request:
        """These of a step's rows."""
        return Request(whole.indices[rows.start : rows.stop])

    def skipping(self, first_step: int, stop_step: int) -> "EpochSegment":
        """The segment in which `first_step` takes the rows that `stop_step` would have."""
        here, there = self.cursor(first_step), self.cursor(stop_step)
        start = here._replace(position=there.position)
        if self.pace.epoch_limit is None and there.epoch > here.epoch and here.epoch_rows:
            start = start._replace(epoch=here.epoch + 1, epoch_rows=0)
        return replace(self, start=start, skipped_steps=stop_step - first_step)

    def steps_with(
        self, steps: range, position: int, tokens: range
    ) -> Iterator[tuple[int, int, int]]:
        """Each of `steps` that has some `tokens` of the row at `position`, and which of them."""
        if at := bisect_right(steps, position, key=lambda step: self.cursor(step).position):
            firsts = map(self.position_of, self.batches(steps[at - 1 : at]))
            if any(0 <= position - first < self.pace.global_batch for first in firsts):
                yield steps[at - 1], 0, len(tokens)

    def _rest_of_pass(self, position: int) -> int:
        since = position - self.pass_end
        return -since if since < 0 else self.pass_rows - since % self.pass_rows

    def _indices(self, indices_at: IndicesAt, batches: range, mine: Ints) -> Iterator[Ints]:
        """Those at the places `mine` of each global batch."""
        size, global_size = len(mine), self.pace.global_batch
        while batches:
            first = self.position_of(batches[0])
            in_this_pass = self._rest_of_pass(first) // global_size
            count = min(len(batches), in_this_pass, max(1, _BLOCK_ROWS // size))
            positions = first + np.arange(count)[:, None] * global_size + mine
            yield from indices_at(positions.ravel(), self.step).reshape(count, size)
            batches = batches[count:]


@dataclass(frozen=True)
class StageSegment:
    """Steps of one stage on one set of devices. It cuts the order's long rows into its own."""

    stage: int
    step: int
    steps: int
    # In tokens. If it is in the middle of a row, the first row is only the rest of that one.
    position: int
    seq_len: int
    tokens_per_step: int
    weights: Shares | None
    ranks: int
    # The most tokens that a device holds at once.
    capacity: int
    # The number of steps whose rows were passed over on purpose, to get to `position`.
    skipped_steps: int
    # The length of the order's rows.
    long: int

    @property
    def stop(self) -> int:
        return self.step + self.steps

    @property
    def end(self) -> int:
        """The position after its last step."""
        return self.position_at(self.stop)

    @property
    def rows(self) -> int:
        return self.tokens_per_step // self.seq_len

    @property
    def accumulation(self) -> int:
        return -(-self.tokens_per_step // (self.ranks * self.capacity))

    @property
    def is_uneven(self) -> bool:
        """Whether some of a step's micro-batches hold more rows than others."""
        return bool(self.rows % (self.ranks * self.accumulation))

    def position_at(self, step: int) -> int:
        if step == self.step:
            return self.position
        aligned = self.position - self.position % self.seq_len
        return aligned + (step - self.step) * self.tokens_per_step

    def cursor(self, step: int) -> Cursor:
        """Each stage is an epoch."""
        return Cursor(step, self.stage, 0, -(-self.position_at(step) // self.long))

    def until(self, step: int) -> "StageSegment":
        return replace(self, steps=min(self.stop, step) - self.step)

    def end_of_epoch(self, step: int) -> int:
        return self.stop

    def batches(self, steps: range) -> range:
        return range(len(steps) * self.accumulation)

    def wholes(self, indices_at: IndicesAt, steps: range) -> Iterator[Request]:
        """All the rows of each of these steps."""
        at_once = max(1, _BLOCK_ROWS * self.long // self.tokens_per_step // 8)
        for first in steps[::at_once]:
            places = [*map(self.position_at, range(first, min(first + at_once, steps.stop) + 1))]
            base = places[0] // self.long
            indices = indices_at(np.arange(base, -(-places[-1] // self.long)), self.step)
            for start, stop in pairwise(places):
                own = indices[start // self.long - base : -(-stop // self.long) - base]
                yield Request(own, Cut(self.seq_len, start % self.long, self.rows))

    def shard(self, indices_at: IndicesAt, steps: range, rank: int) -> Iterator[list[Request]]:
        """One rank's batches for each of these steps. The shares differ by one row at most."""
        slots = self.accumulation * self.ranks
        bounds = [-(-slot * self.rows // slots) for slot in range(slots + 1)]
        shares = [range(*bounds[slot : slot + 2]) for slot in range(rank, slots, self.ranks)]
        for whole in self.wholes(indices_at, steps):
            yield [self.part(whole, share) for share in shares]

    def steps_with(
        self, steps: range, position: int, tokens: range
    ) -> Iterator[tuple[int, int, int]]:
        """Each of `steps` that has some `tokens` of the row at `position`, and which of them."""
        first = position * self.long + tokens.start
        start = max(first, self.position)
        stop = min(first + len(tokens), (position + 1) * self.long, self.end)
        while start < stop:
            until = min(stop, (start // self.seq_len + 1) * self.seq_len)
            step = steps[bisect_right(steps, start, key=self.position_at) - 1]
            yield step, start - first, until - first
            start = until

    def part(self, whole: Request, rows: range) -> Request:
        """These of a step's rows."""
        length, first, _ = whole.cut_at(self.long)
        if not rows:
            return Request(whole.indices[:1], Cut(length, 0, 1), is_padding=True)
        start = max(first, (first // length + rows.start) * length)
        stop = (first // length + rows.stop) * length
        indices = whole.indices[start // self.long : -(-stop // self.long)]
        return Request(indices, Cut(length, start % self.long, len(rows)))


Segment: TypeAlias = EpochSegment | StageSegment
