"""What a checkpoint holds about the data (see docs/cache.md)."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from ..errors import UserError
from .order import sources_in
from .schedule import Leg
from .timeline import Cursor, Pace, Stretch

FORMAT_VERSION = 3
# For each older format, what turns a state of it into one of the next.
_MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {
    1: lambda saved: saved | {"format": 2, "staged": None},
    2: lambda saved: saved | {"format": 3, "order": _of_edition_1(saved["order"])},
}
# The saved names of the fields of a `Cursor`, a `Pace` and a `Leg`, in their order.
_CURSOR = ("step", "epoch", "epoch_rows", "position")
_PACE = ("ranks", "batch_size", "accumulation", "epoch_limit")
_STRETCH = (*_CURSOR, *_PACE, "pass_rows", "skipped_steps")
_LEG = (
    *("stage", "step", "steps", "position", "seq_len", "tokens_per_step", "weights"),
    *("ranks", "capacity", "skipped_steps"),
)


class Staged(NamedTuple):
    """The past of a run in stages."""

    # In tokens.
    position: int
    # The tokens that were trained on before there were stages.
    credit: int
    legs: list[Leg]


@dataclass(frozen=True)
class DataState:
    order: dict[str, Any]
    cursor: Cursor
    stretches: list[Stretch]
    # The tokens seen, less those that the rows of the stretches or legs have room for.
    tokens_offset: int = 0
    staged: Staged | None = None

    @staticmethod
    def is_one(value: object) -> bool:
        return isinstance(value, dict) and {"format", "order", "stretches"} <= value.keys()

    @property
    def tokens_of_edition_1(self) -> frozenset[str]:
        """The fingerprints of the sources that go on under the first edition of the defaults."""
        sources = sources_in(self.order).values()
        return frozenset(one["tokens"] for one in sources if one.get("edition") == 1)

    @property
    def tokens_seen(self) -> int:
        if self.staged is not None:
            room = (leg.position_at(leg.stop) - leg.position for leg in self.staged.legs)
            return self.tokens_offset + sum(room)
        step, rows = self.cursor.step, 0
        bounds = pairwise([*(min(step, one.start.step) for one in self.stretches), step])
        for stretch, (first, stop) in zip(self.stretches, bounds, strict=True):
            rows += stretch.locate(stop)[1][0] * stretch.pace.global_batch if first < stop else 0
        # A mixture's retired sources come first.
        *_, described = sources_in(self.order).values()
        return self.tokens_offset + rows * int(described.get("seq_len", 0))

    def to_dict(self) -> dict[str, Any]:
        stretches = [
            dict(zip(_STRETCH, (*s.start, *s.pace, s.pass_rows, s.skipped_steps), strict=True))
            for s in self.stretches
        ]
        cursor = dict(zip(_CURSOR, self.cursor, strict=True))
        saved = {"format": FORMAT_VERSION, "order": self.order, **cursor, "stretches": stretches}
        saved |= {"tokens_offset": self.tokens_offset, "staged": None}
        if (staged := self.staged) is not None:
            legs = [dict(zip(_LEG, leg, strict=True)) for leg in staged.legs]
            saved["staged"] = {"position": staged.position, "credit": staged.credit, "legs": legs}
        return saved

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "DataState":
        while (version := saved.get("format")) in _MIGRATIONS:
            saved = _MIGRATIONS[version](saved)
        if version != FORMAT_VERSION or "staged" not in saved:
            raise UserError(
                f"The checkpoint's data state has format {version}, in a form that this version "
                "of lm-datamodules does not read. Upgrade it."
            )
        rows = ([stretch[key] for key in _STRETCH] for stretch in saved["stretches"])
        stretches = [Stretch(Cursor(*row[:4]), Pace(*row[4:8]), *row[8:]) for row in rows]
        if (staged := saved["staged"]) is not None:
            legs = [Leg(*map(leg.__getitem__, _LEG)) for leg in staged["legs"]]
            staged = Staged(staged["position"], staged["credit"], legs)
        cursor = Cursor(*map(saved.__getitem__, _CURSOR))
        return cls(saved["order"], cursor, stretches, saved.get("tokens_offset", 0), staged)


def _of_edition_1(order: dict[str, Any]) -> dict[str, Any]:
    if "sources" not in order:
        return order and order | {"edition": 1}
    return order | {"sources": {n: _of_edition_1(one) for n, one in order["sources"].items()}}
