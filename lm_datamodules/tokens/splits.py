"""Which portion of which of a corpus's own splits each split is."""

from collections.abc import Collection, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import NamedTuple

from ..errors import UserError
from ..split_names import SPLITS

_DEFAULT = (0.9, 0.1)


class Portion(NamedTuple):
    """The part `[low, high)` of the corpus's own split `origin`."""

    origin: str
    low: Fraction = Fraction(0)
    high: Fraction = Fraction(1)

    @property
    def is_whole(self) -> bool:
        return self.high - self.low == 1

    def bounds(self, count: int) -> tuple[int, int]:
        return int(count * float(self.low)), int(count * float(self.high))


def parse_split(split: str | Sequence[float]) -> list[Fraction]:
    """Exact fractions, since 0.7 + 0.2 + 0.1 is not 1 in floating point."""
    try:
        parts = split.split("-") if isinstance(split, str) else split
        shares = [Fraction(str(part)) for part in parts]
    except (TypeError, ValueError, ZeroDivisionError):
        shares = []
    if len(shares) not in (2, 3) or min(shares) < 0 or abs(float(sum(shares)) - 1) > 1e-6:
        raise UserError(
            f"split={split!r} is not valid. Pass two or three shares that add up to 1, such as "
            '(0.9, 0.1) or "0.8-0.1-0.1".'
        )
    return [share / sum(shares) for share in shares]


def portions_of(own: Collection[str], split: str | Sequence[float] | None) -> dict[str, Portion]:
    """The corpus's `own` splits stay as they are. The rest are cut from its training text."""
    portions = {name: Portion(name) for name in SPLITS if name in own}
    if "train" not in own or (split is None and "val" in own):
        return portions
    bounds = [Fraction(0), *accumulate(parse_split(_DEFAULT if split is None else split))]
    del portions["train"]
    for name, low, high in zip(SPLITS, bounds, bounds[1:], strict=False):
        if low < high and name in portions:
            raise UserError(
                f'split={split!r} asks for a "{name}" split, but this data has one of its own. '
                "Leave split= out."
            )
        if low < high:
            portions[name] = Portion("train", low, high)
    return portions
