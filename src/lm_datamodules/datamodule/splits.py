"""Which part of which source each split is."""

from collections.abc import Callable, Collection, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import NamedTuple

from ..errors import UserError

SPLITS = ("train", "val", "test")
_OTHER_NAMES = {"train": ["train"], "val": ["validation", "valid", "val", "dev"], "test": ["test"]}
_DEFAULT = (0.9, 0.1)


class Share(NamedTuple):
    """The part `[low, high)` of the source's own split `origin`."""

    origin: str
    low: Fraction = Fraction(0)
    high: Fraction = Fraction(1)

    @property
    def is_whole(self) -> bool:
        return self.high - self.low == 1

    def bounds(self, count: int) -> tuple[int, int]:
        return int(count * float(self.low)), int(count * float(self.high))


def match_splits(
    theirs: Collection[str], is_split_again: bool, say: Callable[[str], None]
) -> dict[str, str]:
    """The dataset's name for each of our splits that it has."""
    kept = {
        ours: found[0]
        for ours, names in _OTHER_NAMES.items()
        if (found := [name for name in names if name in theirs])
    }
    unused = ", ".join(f'"{name}"' for name in theirs if name not in kept.values())
    if not kept:
        raise UserError(
            f"The dataset has no train, validation or test split (found: {unused or 'none'}). "
            'Load it, and pass DatasetDict({"train": ..., "validation": ...}).'
        )
    if unused:
        say(f"does not use the splits {unused}.")
    if "val" not in kept and "test" in kept and not is_split_again:
        say("has no validation split, so it validates on the test split.")
        kept["val"] = kept["test"]
    return kept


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


def plan_splits(own: Collection[str], split: str | Sequence[float] | None) -> dict[str, Share]:
    """The source's `own` splits stay as they are. The rest are cut from its training text."""
    shares = {name: Share(name) for name in SPLITS if name in own}
    if "train" not in own or (split is None and "val" in own):
        return shares
    bounds = [Fraction(0), *accumulate(parse_split(_DEFAULT if split is None else split))]
    del shares["train"]
    for name, low, high in zip(SPLITS, bounds, bounds[1:], strict=False):
        if low < high and name in shares:
            raise UserError(
                f'split={split!r} asks for a "{name}" split, but this data has one of its own. '
                "Leave split= out."
            )
        if low < high:
            shares[name] = Share("train", low, high)
    return shares
