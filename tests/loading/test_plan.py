"""The plan's arithmetic against a run that is walked one batch at a time."""

from itertools import takewhile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lm_datamodules import TokenFilesDM
from lm_datamodules.loading.segments import Cursor, Pace

STEPS = 20


class Walk:
    """A batch never spans two passes or epochs, and a step never spans two epochs."""

    def __init__(self, pass_rows):
        self.pass_rows = pass_rows
        self.epoch = self.epoch_rows = self.position = 0

    def make_room(self, pace, has_ended_pass=False):
        """Move to where the next batch fits. Returns whether that began an epoch."""
        size = pace.ranks * pace.batch_size
        if self.position % self.pass_rows + size > self.pass_rows:
            self.position += -self.position % self.pass_rows
            has_ended_pass = True
        is_over = self.epoch_rows + size > pace.epoch_limit if pace.epoch_limit else has_ended_pass
        if is_over and self.epoch_rows:
            self.epoch, self.epoch_rows = self.epoch + 1, 0
        return is_over

    def step(self, pace):
        """The position of each of its batches."""
        positions = []
        for _ in range(pace.accumulation):
            positions.append(self.position)
            self.position += pace.ranks * pace.batch_size
            self.epoch_rows += pace.ranks * pace.batch_size
            if self.make_room(pace, self.position % self.pass_rows == 0):
                break
        return positions

    def skip(self, steps, pace):
        """Skipped rows count for no epoch, but they can end a pass."""
        epoch, epoch_rows = self.epoch, self.epoch_rows
        for _ in range(steps):
            self.step(pace)
        has_ended_pass = self.epoch > epoch
        self.epoch, self.epoch_rows = epoch, epoch_rows
        self.make_room(pace, has_ended_pass)

    def cursor(self, step):
        return Cursor(step, self.epoch, self.epoch_rows, self.position)


def walked(pass_rows, paces, skips, steps):
    """For each step: its cursor before and after any skip, and its batches."""
    walk, pace, found = Walk(pass_rows), None, []
    for step in range(steps):
        pace = paces.get(step, pace)
        walk.make_room(pace)
        consumed = walk.cursor(step)
        walk.skip(dict(skips).get(step, step) - step, pace)
        found.append((consumed, walk.cursor(step), walk.step(pace)))
    return found


@st.composite
def runs(draw):
    """The rows in a pass, the pace from each step at which the run starts, and the skips."""
    limits = st.none() | st.integers(6, 50)
    pace = st.builds(Pace, st.integers(1, 2), st.integers(1, 3), st.integers(1, 4), limits)
    paces = {0: draw(pace)} | draw(st.dictionaries(st.integers(1, STEPS), pace, max_size=3))
    ends = sorted(draw(st.sets(st.integers(0, STEPS), max_size=6)))
    return draw(st.integers(6, 40)), paces, list(zip(ends[::2], ends[1::2], strict=False))


@pytest.fixture(scope="module")
def plan_of(tmp_path_factory):
    """Each restart gets only what a checkpoint holds. A row's index is its position."""
    np.save(path := tmp_path_factory.mktemp("plan") / "ids.npy", np.arange(80, dtype=np.uint16))

    def make(pass_rows, paces, skips, state=None):
        options = {"seq_len": 2, "split": (1, 0), "shuffle": False, "skip_steps": skips}
        data = TokenFilesDM(path, max_train_tokens=2 * pass_rows, **options)
        plan = None
        for step, pace in sorted(paces.items()):
            if plan:
                plan.step = step
                state = plan.state()
            plan = data._plan()
            if state:
                plan.restore(state)
            plan.schedule(pace)
        return plan

    return make


@settings(max_examples=200)
@given(runs(), st.integers(0, 10))
def test_every_step_stands_and_takes_what_the_walk_does(plan_of, run, steps_on):
    plan, walk, step = plan_of(*run), walked(*run, STEPS + 130), max(run[1]) + steps_on
    in_epoch = takewhile(lambda one: one[1].epoch == walk[step][1].epoch, walk[step:])
    found = [[request.indices[0] for request in batches] for batches in plan.steps(step, 0)]
    assert found == [positions for _, _, positions in in_epoch]
    for plan.step, (consumed, cursor, _) in enumerate(walk[: STEPS + 30]):
        assert (plan.state().cursor, plan.cursor(plan.step)) == (consumed, cursor)


@given(runs(), st.sets(st.integers(1, STEPS), min_size=1))
def test_restarts_at_the_same_pace_leave_no_trace(plan_of, run, restarts):
    pass_rows, paces, skips = run
    restarted = plan_of(pass_rows, dict.fromkeys({0, *restarts}, paces[0]), skips)
    assert restarted.segments == plan_of(pass_rows, {0: paces[0]}, skips).segments


def test_a_far_step_is_found_without_walking(plan_of):
    # A pass of 10 rows holds 3 batches of 3, which make 2 steps.
    plan = plan_of(10, {0: Pace(1, 3, 2)}, [])
    assert plan.cursor(2 * 10**15 + 1) == (2 * 10**15 + 1, 10**15, 6, 10**16 + 6)


def test_a_skip_of_rows_already_trained_on_is_refused(plan_of):
    plan = plan_of(10, {0: Pace(1, 2)}, [])
    plan.step = 3
    with pytest.raises(ValueError, match=r"\(2, 4\).*at step 3.*at or before step 2"):
        plan_of(10, {3: Pace(1, 2)}, [(2, 4)], plan.state())
