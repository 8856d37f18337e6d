"""`Stage`: a stretch of a run, described in tokens."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

from ..errors import UserError, whole_number

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_COUNT = re.compile(r"((?:\d+|\d{1,3}(?:[,_]\d{3})+)(?:\.\d+)?(?:e\d{1,2})?) ?([kmbgt]?)", re.I)


@dataclass(frozen=True)
class Stage:
    """A stretch of a run. What it leaves out stays as in the stage before, or on the DataModule.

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


def _count(name: str, value: object) -> int:
    if not isinstance(value, str):
        return whole_number(name, value)
    found = _COUNT.fullmatch(value.strip())
    count = Decimal(found[1].replace(",", "")) * _UNITS[found[2].lower()] if found else 0
    if count < 1 or count != int(count):
        raise UserError(f'{name}={value!r} is not valid. Pass a whole count, such as "2.5B".')
    return int(count)
