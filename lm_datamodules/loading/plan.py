"""The plan of a run: from an optimizer step to each rank's rows, and back from a saved state."""

from bisect import bisect_right
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Any

from ..errors import UserError
from ..reporting import counted
from .batches import Ints, Request, in_blocks
from .dataset import RowDataset
from .options import Options
from .order import Order
from .ranks import tell
from .segments import Cursor, EpochSegment, Pace, Segment, StageSegment
from .stages import edits_between, filled_in, lay_out, steps_left
from .state import DataState, Staged


class Plan:
    """A run as a list of segments: those of its saved past, then those that `schedule` adds.

    Attributes:
        step: The next optimizer step. Whoever follows the plan moves it.
    """

    step: int

    def __init__(self, dataset: RowDataset, options: Options) -> None:
        self.dataset, self.options, self.skips = dataset, options, sorted(options.skip_steps)
        self._length = sum(int(stage.tokens) for stage in options.stages or ())
        self.order, self._told = self._fresh_order(), set[str]()
        self._start_at(DataState(staged=Staged(length=self._length) if options.stages else None))

    def restore(self, state: DataState, may_restart: bool = False) -> None:
        """Go on from `state`, if it is for this data."""
        if state.staged and not self.options.stages:
            raise UserError(
                "The checkpoint is of a run in stages. Keep its stages=, and add one to go on."
            )
        if self.options.stages and not state.staged:
            credit = state.tokens_seen + max(0, -state.tokens_offset)
            staged = Staged(state.cursor.position * self.options.seq_len, credit)
            state = replace(state, staged=staged, tokens_offset=state.tokens_seen)
            self._tell(f"The {credit:,} tokens so far count towards the stages.")
        may_restart |= self.options.on_data_change == "restart"
        self.order, (step, _, _, position) = self._fresh_order(), state.cursor
        if changes := self.order.resume(state.order, step, position, self.dataset, may_restart):
            problem = f"The checkpoint's data differs from this run's in {' and '.join(changes)}."
            if not may_restart:
                raise UserError(
                    f"{problem} Use the checkpoint's settings to go on where it stopped, or pass "
                    'on_data_change="restart" to start this data from its beginning.'
                )
            self._tell(f"{problem} Starting this data from its beginning, in a new shuffle.")
            cursor = state.cursor._replace(epoch_rows=0, position=0)
            if state.staged:
                state = replace(state, cursor=cursor, staged=state.staged._replace(position=0))
            else:
                state = DataState({}, cursor, [], state.tokens_seen)
        was = state.staged.length if state.staged else 0
        if state.staged:
            state = replace(state, staged=state.staged._replace(length=self._length))
        self._start_at(state)
        position = state.cursor.position
        # The devices have no say in which stage comes next.
        ahead = self._stages_left(state, Pace(1, 1)) if state.staged else []
        if ahead or not state.staged:
            self.order.reweigh([(position, ahead[0].weights if ahead else self.order.shares(None))])
        edits = self.order.edits_at(step, position) + edits_between(state.stages, ahead)
        if was and was != self._length:
            edits.append(f"the stages go from {was:,} to {self._length:,} tokens")
        if edits and step:
            self._tell(f"From step {step:,}, at token {state.tokens_seen:,}: {'; '.join(edits)}.")
        for name, turn in self.order.turns(position).items():
            # Now, since they decide a batch's keys, and a loader's workers cannot make them.
            source = self.order.sources[name]
            for pass_ in {int(source.passes(max(0, turn - 1))), int(source.passes(turn))}:
                for at, is_added in source.parts_of(pass_):
                    self.dataset.part(name, source.versions[-1], source.versions[at], is_added)

    def state(self) -> DataState:
        """Where the run stands before `step`."""
        step, order = self.step, self._described_order()
        if not self.is_scheduled:
            return replace(self._start, order=order)
        past, staged = self._before(step), self._start.staged
        if staged is None:
            # A skip that starts at this step has not been made yet.
            here = (s for s in self.segments if s.step == step and not s.skipped_steps)
            cursor = [*past, *here][-1].cursor(step)
        else:
            if step > self._start.cursor.step and isinstance(last := past[-1], StageSegment):
                staged = staged._replace(position=last.end)
            stage = getattr(self.segment_at(step), "stage", 0) if self.segments else 0
            cursor = Cursor(step, stage, 0, -(-staged.position // self.options.seq_len))
        return DataState(order, cursor, past, self._tokens_offset, staged)

    def schedule(self, pace: Pace, **changes: int) -> None:
        """Plan the rest of the run, from where it stands but for `changes` to the cursor.

        In stages, the pace's accumulation counts only for a stage with no `tokens_per_step`.
        """
        state = self.state()
        step = changes.get("step", self.step)
        if step != self.step:
            # The steps are counted afresh, so skips that were made must not be made again.
            self.skips = [skip for skip in self.skips if skip[0] >= self.step]
            kept = DataState(state.order, Cursor(step), self._before(step))
            self._tokens_offset, self._counted = state.tokens_seen - kept.tokens_seen, step
        past, self.step = self._before(step), step
        own = state.stages if state.staged else past
        made = {(one.step, one.step + one.skipped_steps) for one in own}
        for first, stop in self.skips:
            if own and own[0].step <= first < step and (first, stop) not in made:
                raise UserError(
                    f"skip_steps has {(first, stop)}, but this run is at step {step} and has "
                    f"trained on those rows. Resume from a checkpoint at or before step {first}."
                )
        if state.staged:
            self._schedule_stages(state, pace)
        else:
            self._schedule_epochs(past, state.cursor._replace(**changes), pace)
        self.is_scheduled = True

    def pace(self, ranks: int, batch_size: int, accumulation: int = 1) -> Pace:
        """That of these devices, with whole epochs."""
        if self.options.stages:
            return Pace(ranks, batch_size, accumulation)
        return Pace.of(self.order, ranks, batch_size, accumulation)

    @property
    def stages(self) -> list[StageSegment]:
        return [one for one in self.segments if isinstance(one, StageSegment)]

    @property
    def total_steps(self) -> int | None:
        """None if there are no stages, and so no end."""
        if not self.options.stages:
            return None
        return self.stages[-1].stop if self.stages else self._start.cursor.step

    def known_steps(self) -> range:
        """Those whose rows can be told: not those from before other data took over."""
        first, end = self.segments[0].step if self.segments else self.step, 1
        for segment in self.stages:
            first, end = segment.step if segment.position < end else first, segment.end
        if self._start.staged and not self._start.staged.position:
            first = self._start.cursor.step
        stop = 2**48 if self.total_steps is None else self.total_steps
        return range(first, stop if self.is_scheduled else self.step)

    def is_over(self, step: int) -> bool:
        return (total := self.total_steps) is not None and step >= total

    def segment_at(self, step: int) -> Segment:
        return self.segments[max(0, self._begun_by(step) - 1)]

    def cursor(self, step: int) -> Cursor:
        """Where `step` starts."""
        return self.segment_at(step).cursor(step)

    def indices(self, positions: Ints, step: int) -> Ints:
        """The dataset's indices for these positions of the order, under the data of `step`."""
        return self.order.indices(positions, step, self.dataset)

    def batches_left(self, step: int) -> int:
        """On each rank, from `step` to the end of its epoch."""
        return sum(len(segment.batches(steps)) for segment, steps in self._rest_of_epoch(step))

    def steps(self, step: int, rank: int) -> Iterator[list[Request]]:
        """One rank's batches for each step, from `step` to the end of its epoch."""
        is_weighted = self.is_weighted
        for segment, steps in list(self._rest_of_epoch(step)):
            shards = segment.shard(self.indices, steps, rank)
            if not is_weighted:
                yield from shards
                continue
            for wholes in in_blocks(segment.wholes(self.indices, steps), self.options.seq_len):
                for targets, batches in zip(self.dataset.targets_in(wholes), shards, strict=False):
                    # The loop averages gradients over all of these, even in a short last step.
                    items = max(1, targets) / (segment.ranks * segment.accumulation)
                    yield [Request(one.indices, one.cut, items, one.is_padding) for one in batches]

    @property
    def is_weighted(self) -> bool:
        """Whether batches have `num_items_in_batch`: by default, if their targets can differ."""
        if self.options.token_weighted is not None:
            return self.options.token_weighted
        is_uneven = any(one.is_uneven or one.position % one.seq_len for one in self.stages)
        return self.options.batch_format == "hf" and (is_uneven or not self.dataset.is_plain)

    def refuse_if_uneven(self) -> None:
        """For a loss that is the plain mean of each batch, and cannot be told its weight."""
        if self.options.token_weighted is None and not self.is_weighted:
            for one in (one for one in self.stages if one.is_uneven and one.stop > self.step):
                raise UserError(
                    f"Stage {one.stage}'s {one.rows} rows a step do not divide evenly among "
                    f"{one.ranks * one.accumulation} batches, so a batch's mean loss would count "
                    'too much or too little. Pass batch_format="hf", which has num_items_in_batch, '
                    "or token_weighted=False if you weigh the batches yourself."
                )

    def refuse_accumulation(self, accumulation: int) -> None:
        """For a Trainer that was given one, where the stages set their own."""
        for one in (one for one in self.stages if one.stop > self.step):
            if accumulation not in (1, one.accumulation):
                raise UserError(
                    f"Stage {one.stage} accumulates {one.accumulation} batches a step on "
                    f"{counted(one.ranks, 'device')}, but the Trainer has "
                    f"accumulate_grad_batches={accumulation}. Leave that out."
                )

    def turns_at_end(self) -> dict[str, int]:
        """The rows that each source gives in all the stages."""
        last = self.stages[-1].cursor(self.stages[-1].stop) if self.stages else self._start.cursor
        return self.order.turns(last.position)

    def _tell(self, message: str) -> None:
        """Once, though a fit may be restored twice."""
        if message not in self._told:
            self._told.add(message)
            tell(message)

    def _fresh_order(self) -> Order:
        assert self.dataset.order is not None
        return deepcopy(self.dataset.order)

    def _start_at(self, state: DataState) -> None:
        self._start, self.is_scheduled, self.segments = state, False, list(state.segments)
        # The offset allows for the padding of the steps before `_counted`.
        self.step = self._counted = state.cursor.step
        self._tokens_offset = state.tokens_offset

    def _begun_by(self, step: int) -> int:
        return bisect_right(self.segments, step, key=lambda segment: segment.step)

    def _before(self, step: int) -> list[Segment]:
        return [segment.until(step) for segment in self.segments if segment.step < step]

    def _rest_of_epoch(self, step: int) -> Iterator[tuple[Segment, range]]:
        epoch = self.cursor(step).epoch if self.segments else None
        while not self.is_over(step) and self.cursor(step).epoch == epoch:
            segment, later = self.segment_at(step), self.segments[self._begun_by(step) :]
            stop = min([segment.end_of_epoch(step), *(one.step for one in later[:1])])
            yield segment, range(step, stop)
            step = stop

    def _described_order(self) -> dict[str, Any]:
        """With the padding so far taken off its counts of tokens."""
        sources = list(self.order.sources.values())
        for step in range(self._counted, self.step) if self.dataset.pads else ():
            (whole,) = self.segment_at(step).wholes(self.indices, range(step, step + 1))
            for number, padding in enumerate(self.dataset.padding_in(whole)):
                sources[number].tokens_offset -= padding
                self._tokens_offset -= padding
        self._counted = max(self.step, self._counted)
        return self.order.describe()

    def _schedule_epochs(self, past: list[Segment], cursor: Cursor, pace: Pace) -> None:
        segment = EpochSegment(cursor, pace, self.order.pass_rows, 0, self.order.pass_end)
        last = past[-1] if past and not self.order.edits_at(self.step, cursor.position) else None
        if isinstance(last, EpochSegment) and (last.pace, last.cursor(self.step)) == (pace, cursor):
            # A restart that changes nothing leaves no trace.
            segment = last
            past.pop()
        self.segments = [*past, segment]
        for first, stop in self.skips:
            if first >= self.step:
                self.segments.append(segment := segment.skipping(first, stop))

    def _schedule_stages(self, state: DataState, pace: Pace) -> None:
        assert state.staged is not None
        position, past = state.staged.position, list(state.segments)
        future = lay_out(self._stages_left(state, pace), self.step, position, self.skips)
        starts = [-(-at // self.options.seq_len) for at in (position, *(s.end for s in future))]
        self.order.reweigh([*zip(starts, (one.weights for one in future), strict=False)])
        for segment in future:
            self._check_rows(segment)
        if future and state.stages and not self.order.edits_at(self.step, state.cursor.position):
            last, first = state.stages[-1], future[0]
            if first == replace(
                last, step=first.step, steps=first.steps, position=last.end, skipped_steps=0
            ):
                future[0] = replace(last, steps=last.steps + first.steps)
                past.pop()
        self.segments = [*past, *future]
        for name, turn in self.turns_at_end().items():
            most, passes = (
                self.dataset.by_source[name].max_passes,
                self.order.sources[name].passes(turn),
            )
            if most is not None and passes > most:
                whose = f'source "{name}"' if name else "the training text"
                raise UserError(
                    f"The stages go through {whose} {passes:.3f} times, and max_passes={most:g}. "
                    "Add text, shorten a stage, or lower its weight."
                )

    def _stages_left(self, state: DataState, pace: Pace) -> list[StageSegment]:
        assert state.staged is not None
        long, past = self.options.seq_len, state.stages
        capacity = pace.batch_size * long
        # The devices may change, and the step may not.
        usual = past[0].tokens_per_step if past else pace.ranks * capacity * pace.accumulation
        given, segments = self.options.stages or (), []
        for number, stage in enumerate(filled_in(given, long, usual)):
            sizes = stage.seq_len or long, int(stage.tokens_per_step or usual)
            shares = self.order.shares(stage.weights, is_past=True)
            segments.append(
                StageSegment(number, 0, 0, 0, *sizes, shares, pace.ranks, capacity, 0, long)
            )
        left = steps_left(given, segments, past, state.staged.credit)
        for segment in left:
            weights = (stage.weights for stage in given[segment.stage :: -1])
            self.order.shares(next(filter(None, weights), None))
        return left

    def _check_rows(self, segment: StageSegment) -> None:
        """Whether the sources have rows that can be cut to the stage's length."""
        is_ragged, is_shorter = self.dataset.is_ragged, segment.seq_len < segment.long
        for name in segment.weights or [""]:
            source = self.dataset.by_source[name]
            whose = f'Source "{name}"' if name else "The training text"
            if not len(source):
                raise UserError(
                    f"{whose} is too short for one row of seq_len={segment.long}. Lower seq_len."
                )
            if is_shorter and (is_ragged or source.rows.first_token is not None):
                raise UserError(
                    f"Stage {segment.stage} has seq_len={segment.seq_len}, but rows of "
                    f"{'PerDocument()' if is_ragged else source.chunking} cannot be cut into "
                    "shorter ones. Use Packed() or BestFit(), or one seq_len."
                )
            if is_shorter and source.holds_records and source.layout.edition > 1:
                raise UserError(
                    f"{whose} has conversations or prompts, which stage {segment.stage} would cut "
                    f"into pieces of {segment.seq_len} tokens, parting answers from questions. "
                    f"Give them a weight only in stages of seq_len={segment.long}."
                )
