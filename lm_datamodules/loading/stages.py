"""`Stage`: a part of a run, described in tokens, and the segments that stages come to."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

from ..errors import UserError, whole_number
from .segments import StageSegment

_EDITABLE = ("seq_len", "tokens_per_step", "weights")
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_COUNT = re.compile(r"((?:\d+|\d{1,3}(?:[,_]\d{3})+)(?:\.\d+)?(?:e\d{1,2})?) ?([kmbgt]?)", re.I)


@dataclass(frozen=True)
class Stage:
    """A part of a run. What it leaves out stays as in the stage before, or on the DataModule.

    Args:
        tokens: Its length, rounded up to whole steps: a number, or text such as "2.5B".
        tokens_per_step: Of an optimizer step, over all devices. A multiple of its `seq_len`.
        seq_len: Tokens in a row. It divides the DataModule's.
        weights: For a mixture, every source's share of the tokens, which may be 0.
    """

    tokens: int | float | str
    tokens_per_step: int | float | str | None = None
    seq_len: int | None = None
    weights: Mapping[str, float] | Sequence[float] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokens", _count("tokens", self.tokens))
        if self.tokens_per_step is not None:
            size = _count("tokens_per_step", self.tokens_per_step)
            object.__setattr__(self, "tokens_per_step", size)
        if self.seq_len is not None:
            object.__setattr__(self, "seq_len", whole_number("seq_len", self.seq_len, minimum=2))


def filled_in(stages: Sequence[Stage], seq_len: int, tokens_per_step: int | None) -> list[Stage]:
    """Each stage with what it takes over from the one before."""
    filled, before = [], Stage(1, tokens_per_step, seq_len)
    for number, stage in enumerate(stages):
        before = replace(before, **{k: v for k, v in vars(stage).items() if v is not None})
        length, size = before.seq_len or seq_len, int(before.tokens_per_step or 0)
        if seq_len % length:
            raise UserError(
                f"Stage {number} has seq_len={length}, which does not divide the DataModule's "
                f"{seq_len}. Give the DataModule a seq_len that every stage's divides."
            )
        if size % length:
            raise UserError(
                f"Stage {number} has tokens_per_step={size:,}, which is no whole number of its "
                f"rows of {length:,}. Pass a multiple, such as {-(-size // length) * length}."
            )
        filled.append(before)
    return filled


def steps_left(
    given: Sequence[Stage],
    stages: Sequence[StageSegment],
    past: Sequence[StageSegment],
    credit: int,
) -> list[StageSegment]:
    """Those of `stages`, which are what `given` comes to, that have steps left, with those steps.

    `credit` is the tokens that were trained on before there were stages.
    """
    current = past[-1].stage if past else 0
    if current >= len(stages):
        raise _edited(len(stages), "is missing")
    left = []
    for number, (stage, length) in enumerate(
        zip(stages, (int(s.tokens) for s in given), strict=True)
    ):
        own = [segment for segment in past if segment.stage == number]
        credited, credit = min(credit, length), max(0, credit - length)
        trained = credited + sum(segment.steps * segment.tokens_per_step for segment in own)
        is_too_short = own and length <= trained - own[-1].tokens_per_step
        if is_too_short or (length > trained and number < current):
            raise _edited(number, f"has run for {trained:,} tokens, and now has {length:,}")
        if length > trained:
            left.append(replace(stage, steps=-((trained - length) // stage.tokens_per_step)))
    stop = left[0].stage + 1 if left else len(given)
    for last in {segment.stage: segment for segment in past}.values():
        for name in _EDITABLE:
            then, now = getattr(last, name), getattr(stages[last.stage], name)
            # A value that the next step inherits is an edit to the future.
            stated = [getattr(stage, name) is not None for stage in given[last.stage : stop]]
            is_only_past = stated[0] and (any(stated[1:]) or not left)
            # A run on one corpus may go on as a mixture that starts with that one alone.
            if is_only_past and then != now and not (then is None and len(now) == 1):
                raise _edited(last.stage, f"had {name}={then}, and now has {now}")
    if credit:
        raise UserError(
            f"Stages count from the start of the run, and the checkpoint is {credit:,} tokens past "
            "their end. Make the first stage cover what has been trained on."
        )
    return left


def edits_between(past: Sequence[StageSegment], future: Sequence[StageSegment]) -> list[str]:
    """The sizes that change in the middle of a stage."""
    if not (past and future and past[-1].stage == future[0].stage):
        return []
    pairs = ((name, getattr(past[-1], name), getattr(future[0], name)) for name in _EDITABLE[:2])
    return [f"{name} goes from {then:,} to {now:,}" for name, then, now in pairs if then != now]


def lay_out(
    stages: Sequence[StageSegment], step: int, position: int, skips: Sequence[tuple[int, int]]
) -> list[StageSegment]:
    """`stages` end to end from `step` and `position`, with the skips that lie among them."""
    laid = []
    for stage in stages:
        laid.append(segment := replace(stage, step=step, position=position))
        step, position = segment.stop, segment.end
    for at, (first, stop) in enumerate(skips):
        if laid and laid[0].step <= first < step:
            here, there = ([one for one in laid if one.step <= s][-1] for s in (first, stop))
            rest = replace(here, steps=here.stop - first, skipped_steps=stop - first)
            later = [rest, *(one for one in laid if one.step > first)]
            after = lay_out(later, first, there.position_at(stop), skips[at + 1 :])
            return [one.until(first) for one in laid if one.step < first] + after
    return laid


def _edited(stage: int, problem: str) -> UserError:
    return UserError(
        f"Stage {stage} {problem}. That could only apply to steps that have run. Put it back, and "
        "edit the current stage or a later one."
    )


def _count(name: str, value: object) -> int:
    if not isinstance(value, str):
        return whole_number(name, value)
    found = _COUNT.fullmatch(value.strip())
    count = Decimal(found[1].replace(",", "")) * _UNITS[found[2].lower()] if found else 0
    if count < 1 or count != int(count):
        raise UserError(f'{name}={value!r} is not valid. Pass a whole count, such as "2.5B".')
    return int(count)
