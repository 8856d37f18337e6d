"""What a checkpoint holds about the data (see docs/distributed.md)."""

from dataclasses import dataclass
from typing import Any

from ..errors import UserError
from .order import Order
from .timeline import Cursor, Pace, Stretch, Timeline

FORMAT_VERSION = 1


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
            {
                **stretch.start._asdict(),
                **stretch.pace._asdict(),
                "pass_rows": stretch.pass_rows,
                "skipped_steps": stretch.skipped_steps,
            }
            for stretch in self.stretches
        ]
        cursor = self.cursor._asdict()
        return {"format": FORMAT_VERSION, "order": self.order, **cursor, "stretches": stretches}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "DataState":
        if saved.get("format") != FORMAT_VERSION:
            raise UserError(
                f"The checkpoint's data state has format {saved.get('format')}, and this version "
                f"of lm-datamodules reads format {FORMAT_VERSION}. Upgrade it."
            )
        stretches = [
            Stretch(
                Cursor(*map(stretch.__getitem__, Cursor._fields)),
                Pace(*map(stretch.__getitem__, Pace._fields)),
                stretch["pass_rows"],
                stretch["skipped_steps"],
            )
            for stretch in saved["stretches"]
        ]
        return cls(saved["order"], Cursor(*map(saved.__getitem__, Cursor._fields)), stretches)
