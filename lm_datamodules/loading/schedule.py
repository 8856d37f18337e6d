"""Which tokens of the order each step of a staged run takes: arithmetic, with nothing replayed."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import UserError


class Target(NamedTuple):
    """A stage with nothing left out."""

    tokens: int
    tokens_per_step: int
    seq_len: int
    weights: dict[str, str] | None


class Leg(NamedTuple):
    """Steps of one stage that run on, through the order, on one set of devices."""

    stage: int
    step: int
    steps: int
    # In tokens. If it is in the middle of a row, the first row is only the rest of that one.
    position: int
    seq_len: int
    tokens_per_step: int
    weights: dict[str, str] | None
    ranks: int
    # The most tokens that a device holds at once.
    capacity: int
    # The number of steps whose rows were passed over on purpose, to get to `position`.
    skipped_steps: int = 0

    @property
    def stop(self) -> int:
        return self.step + self.steps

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

    def share(self, micro_batch: int, rank: int) -> range:
        """Which of a step's rows fall there. The shares differ by one row at most."""
        slot, slots = micro_batch * self.ranks + rank, self.accumulation * self.ranks
        return range(-(-slot * self.rows // slots), -(-(slot + 1) * self.rows // slots))


def before(legs: Sequence[Leg], step: int) -> list[Leg]:
    return [leg._replace(steps=min(leg.stop, step) - leg.step) for leg in legs if leg.step < step]


def leg_at(legs: Sequence[Leg], step: int) -> Leg:
    return legs[max(0, bisect_right(legs, step, key=lambda leg: leg.step) - 1)]


def steps_left(targets: Sequence[Target], past: Sequence[Leg], credit: int) -> list[int]:
    """For each stage. `credit` is the tokens that were trained on before there were stages."""
    current = past[-1].stage if past else 0
    if current >= len(targets):
        raise _edited(len(targets), "is missing")
    left = []
    for number, target in enumerate(targets):
        own = [leg for leg in past if leg.stage == number]
        for name in ("seq_len", "tokens_per_step", "weights") if own else ():
            then, now = getattr(own[0], name), getattr(target, name)
            # A run on one corpus may go on as a mixture that starts with that one alone.
            if then != now and not (then is None and len(now) == 1):
                raise _edited(number, f"had {name}={then}, and now has {now}")
        credited, credit = min(credit, target.tokens), max(0, credit - target.tokens)
        done = sum(leg.steps for leg in own)
        steps = -((credited - target.tokens) // target.tokens_per_step) - done
        if steps < 0 or (steps and number < current):
            trained = credited + done * target.tokens_per_step
            raise _edited(number, f"has run for {trained:,} tokens, and now has {target.tokens:,}")
        left.append(steps)
    if credit:
        raise UserError(
            f"Stages count from the start of the run, and the checkpoint is {credit:,} tokens past "
            "their end. Make the first stage cover what has been trained on."
        )
    return left


def lay_out(
    shapes: Sequence[Leg], step: int, position: int, skips: Sequence[tuple[int, int]]
) -> list[Leg]:
    """`shapes` end to end from `step` and `position`, with the skips that lie among them."""
    legs = _end_to_end(shapes, step, position)
    for first, stop in sorted(skips):
        if legs and step <= first < legs[-1].stop:
            here, there = leg_at(legs, first), leg_at(legs, stop).position_at(stop)
            rest = here._replace(steps=here.stop - first, skipped_steps=stop - first)
            later = [leg for leg in legs if leg.step > first]
            legs = before(legs, first) + _end_to_end([rest, *later], first, there)
    return legs


def _end_to_end(shapes: Sequence[Leg], step: int, position: int) -> list[Leg]:
    legs = []
    for shape in shapes:
        legs.append(leg := shape._replace(step=step, position=position))
        step, position = leg.stop, leg.position_at(leg.stop)
    return legs


def _edited(stage: int, problem: str) -> UserError:
    return UserError(
        f"Stage {stage} {problem}. A restart may edit only the future: keep the stages as they "
        "were up to the checkpoint, end the one that it is in, and add another."
    )
