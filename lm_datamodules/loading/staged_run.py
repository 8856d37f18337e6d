"""A run in stages: its way through the order, on any number of devices."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import UserError
from .dealing import FILLER, Cut, Request
from .ranks import tell
from .run import BaseRun, Course
from .schedule import Leg, Target, before, lay_out, leg_at, steps_left
from .stages import filled_in
from .state import DataState, Staged
from .timeline import Cursor, missed_skip


class StagedRun(BaseRun):
    """It has a plan once `begin` has been told the devices."""

    def __init__(self, course: Course) -> None:
        super().__init__(course)
        self._row = course.dataset.layout.seq_len
        self.legs: list[Leg] = []
        # As far as it had got when it was restored, with its order not yet resumed.
        self._start = DataState({}, Cursor(), [], staged=Staged(0, 0, []))
        self._is_resumed = True
        self._devices: tuple[int, int, int] | None = None

    @property
    def total_steps(self) -> int:
        return self.legs[-1].stop if self.legs else self._start.cursor.step

    def restore(self, state: DataState) -> None:
        if state.staged is None:
            credit = state.tokens_seen + max(0, -state.tokens_offset)
            staged = Staged(state.cursor.position * self._row, credit, [])
            state = replace(state, staged=staged, tokens_offset=state.tokens_seen)
        assert state.staged is not None
        self._start, self._is_resumed, self.legs = state, False, list(state.staged.legs)
        self.steps_taken = self._counted = state.cursor.step
        self._tokens_offset = state.tokens_offset
        if self._devices:
            self.begin(*self._devices)

    def state(self) -> DataState:
        if not self._is_resumed:
            return self._start
        step, staged = self.step, self._progress()
        self._count_padding(step)
        stage = leg_at(self.legs, step).stage if self.legs else 0
        cursor = Cursor(step, stage, 0, -(-staged.position // self._row))
        described, stretches = self.order.describe(), self._start.stretches
        return DataState(described, cursor, stretches, self._tokens_offset, staged)

    def begin(self, ranks: int, batch_size: int, accumulation: int = 1) -> None:
        """Plan the rest. `accumulation` counts only for a stage with no `tokens_per_step`."""
        self._devices = ranks, batch_size, accumulation
        step, capacity = self.step, batch_size * self._row
        position, credit, past = self._progress()
        # The devices may change, and the step may not.
        usual = past[0].tokens_per_step if past else ranks * capacity * accumulation
        targets = [
            Target(int(s.tokens), int(s.tokens_per_step or 0), s.seq_len or 0, self._shares(s))
            for s in filled_in(self.course.stages, self._row, usual)
        ]
        shapes = [
            Leg(number, 0, steps, 0, to.seq_len, to.tokens_per_step, to.weights, ranks, capacity)
            for number, steps in enumerate(steps_left(targets, past, credit))
            for to in [targets[number]]
            if steps
        ]
        if not self._is_resumed:
            position = self._resume(position, (shapes or targets[-1:])[0].weights)
        made = {(leg.step, leg.step + leg.skipped_steps) for leg in past}
        began = past[0].step if past else step
        for skip in set(self.course.skips) - made:
            if began <= skip[0] < step:
                raise missed_skip(skip, step)
        future = lay_out(shapes, step, position, self.course.skips)
        starts = [position, *(leg.position_at(leg.stop) for leg in future)]
        pairs = zip(starts, future, strict=False)
        self.order.reweigh([(-(-start // self._row), leg.weights) for start, leg in pairs])
        self.legs = _joined(past, future)
        self._check(future)

    def accumulation(self, step: int) -> int:
        return leg_at(self.legs, step).accumulation

    def is_over(self, step: int) -> bool:
        return step >= self.total_steps

    def steps_of_stage(self, step: int) -> range:
        """All those of the stage that `step` is in."""
        stage = leg_at(self.legs, step).stage
        own = [leg for leg in self.legs if leg.stage == stage]
        return range(own[0].step, own[-1].stop)

    def whole(self, step: int) -> Request:
        leg = leg_at(self.legs, step)
        first, stop = leg.position_at(step), leg.position_at(step + 1)
        draws = self.order.draws(np.arange(first // self._row, -(-stop // self._row)))
        return Request(draws, Cut(leg.seq_len, first % self._row, leg.rows))

    def steps(self, step: int, rank: int) -> Iterator[list[Any]]:
        is_weighted = self.is_weighted
        for now in range(step, self.steps_of_stage(step).stop):
            leg, whole = leg_at(self.legs, now), self.whole(now)
            items = self._items(whole, leg.ranks * leg.accumulation) if is_weighted else None
            shares = (leg.share(number, rank) for number in range(leg.accumulation))
            yield [self.part(whole, share)._replace(items=items) for share in shares]

    def rows_by_source(self, step: int) -> dict[str, tuple[int, float]]:
        """The rows and the passes that each source has given before `step`."""
        past = before(self.legs, step)
        position = past[-1].position_at(step) if past else self._progress().position
        return self.order.taken(-(-position // self._row))

    def refuse_if_uneven(self) -> None:
        """For a loss that is the plain mean of each batch, and cannot be told its weight."""
        if self.course.is_weighted is None and not self.is_weighted:
            for leg in (leg for leg in self.legs if leg.is_uneven and leg.stop > self.step):
                raise UserError(
                    f"Stage {leg.stage}'s {leg.rows} rows a step do not divide evenly among "
                    f"{leg.ranks * leg.accumulation} batches, so a batch's mean loss would count "
                    'too much or too little. Pass batch_format="hf", which has num_items_in_batch, '
                    "or token_weighted=False if you weigh the batches yourself."
                )

    def _targets_vary(self) -> bool:
        is_uneven = any(leg.is_uneven or leg.position % leg.seq_len for leg in self.legs)
        return is_uneven or super()._targets_vary()

    def _progress(self) -> Staged:
        assert self._start.staged is not None
        if self.step <= self._start.cursor.step:
            return self._start.staged
        past = before(self.legs, self.step)
        return Staged(past[-1].position_at(past[-1].stop), self._start.staged.credit, past)

    def _shares(self, stage: Any) -> dict[str, str] | None:
        return self.order.shares(stage.weights)

    def _resume(self, position: int, weights: dict[str, str] | None) -> int:
        staged = self._progress()
        self.order.expect(weights)
        if not self._resume_order(self._start):
            position = 0
            self._start = replace(self._start, staged=staged._replace(position=0))
        elif staged.credit and not staged.legs:
            tell(f"The {staged.credit:,} tokens so far count towards the stages.")
        self._is_resumed = True
        return position

    def part(self, whole: Request, share: range) -> Request:
        """These of a step's rows."""
        assert whole.cut is not None
        length, first, _ = whole.cut
        if not share:
            return Request(np.array([FILLER]), Cut(length, 0, 1))
        start = max(first, (first // length + share.start) * length)
        stop = (first // length + share.stop) * length
        draws = whole.draws[start // self._row : -(-stop // self._row)]
        return Request(draws, Cut(length, start % self._row, len(share)))

    def _check(self, future: list[Leg]) -> None:
        dataset = self.course.dataset
        for name, source in dataset.by_source.items():
            whose = f'Source "{name}"' if name else "The training text"
            for leg in (leg for leg in future if name in (leg.weights or [""])):
                if not len(source):
                    raise UserError(
                        f"{whose} is too short for one row of seq_len={self._row}. Lower seq_len."
                    )
                if leg.seq_len < self._row and (
                    dataset.is_ragged or source.rows.first_token is not None
                ):
                    raise UserError(
                        f"Stage {leg.stage} has seq_len={leg.seq_len}, but rows of "
                        f"{'PerDocument()' if dataset.is_ragged else source.chunking} cannot "
                        "be cut into shorter ones. Use Packed() or BestFit(), or one seq_len."
                    )
                if leg.seq_len < self._row and source.holds_records and source.layout.edition > 1:
                    raise UserError(
                        f"{whose} has conversations or prompts, which stage {leg.stage} would cut "
                        f"into pieces of {leg.seq_len} tokens, parting answers from questions. "
                        f"Give them a weight only in stages of seq_len={self._row}."
                    )
        for name, (_, passes) in self.rows_by_source(self.total_steps).items():
            if (most := self.course.max_passes.get(name)) is not None and passes > most:
                whose = f'source "{name}"' if name else "the training text"
                raise UserError(
                    f"The stages go through {whose} {passes:.3f} times, and max_passes={most:g}. "
                    "Add text, shorten a stage, or lower its weight."
                )


def _joined(past: list[Leg], future: list[Leg]) -> list[Leg]:
    """A restart that changes nothing leaves no trace."""
    if past and future:
        last, first = past[-1], future[0]
        if first._replace(step=last.step, steps=last.steps, position=last.position) == (
            last._replace(skipped_steps=0)
        ) and first.position == last.position_at(last.stop):
            return [*past[:-1], last._replace(steps=last.steps + first.steps), *future[1:]]
    return past + future
