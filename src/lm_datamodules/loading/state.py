"""What a checkpoint holds about the data (see docs/distributed.md)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..errors import UserError
from .order import Order
from .timeline import Cursor, Pace, Stretch, Timeline

FORMAT_VERSION = 1
# For each older format, what turns a state of it into one of the next.
_MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {}
# The saved names of the fields of a `Cursor` and of a `Pace`, in their order.
_CURSOR = ("step", "epoch", "epoch_rows", "position")
_PACE = ("ranks", "batch_size", "accumulation", "epoch_limit")
_STRETCH = (*_CURSOR, *_PACE, "pass_rows", "skipped_steps")


@dataclass(frozen=True)
class DataState:
    order: dict[str, Any]
    cursor: Cursor
    stretches: list[Stretch]

    @classmethod
    def at(cls, step: int, timeline: Timeline, order: Order) -> "DataState":
        return cls(order.describe(), timeline.consumed(step), timeline.before(step))

    @staticmethod
    def is_one(value: object) -> bool:
        return isinstance(value, dict) and {"format", "order", "stretches"} <= value.keys()

    def to_dict(self) -> dict[str, Any]:
        stretches = [
            dict(zip(_STRETCH, (*s.start, *s.pace, s.pass_rows, s.skipped_steps), strict=True))
            for s in self.stretches
        ]
        cursor = dict(zip(_CURSOR, self.cursor, strict=True))
        return {"format": FORMAT_VERSION, "order": self.order, **cursor, "stretches": stretches}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "DataState":
        while (version := saved.get("format")) in _MIGRATIONS:
            saved = _MIGRATIONS[version](saved)
        if version != FORMAT_VERSION:
            raise UserError(
                f"The checkpoint's data state has format {version}, and this version "
                f"of lm-datamodules reads format {FORMAT_VERSION}. Upgrade it."
            )
        rows = ([stretch[key] for key in _STRETCH] for stretch in saved["stretches"])
        stretches = [Stretch(Cursor(*row[:4]), Pace(*row[4:8]), *row[8:]) for row in rows]
        return cls(saved["order"], Cursor(*map(saved.__getitem__, _CURSOR)), stretches)
