"""What a checkpoint holds about the data (see docs/formats.md). Saved names never change."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from ..errors import UserError
from .order import sources_in
from .segments import Cursor, EpochSegment, Pace, Segment, StageSegment

FORMAT_VERSION = 4
# For each older format, what turns a state of it into one of the next.
_MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {
    1: lambda saved: saved | {"format": 2, "staged": None},
    2: lambda saved: saved | {"format": 3, "order": _of_edition_1(saved["order"])},
    3: lambda saved: (
        saved | {"format": 4, "stretches": [s | {"pass_end": 0} for s in saved["stretches"]]}
    ),
}
# The saved names of the fields of a `Cursor`, a `Pace` and each kind of segment, in their order.
_CURSOR = ("step", "epoch", "epoch_rows", "position")
_PACE = ("ranks", "batch_size", "accumulation", "epoch_limit")
_EPOCHS = (*_CURSOR, *_PACE, "pass_rows", "skipped_steps", "pass_end")
_STAGE = (
    *("stage", "step", "steps", "position", "seq_len", "tokens_per_step", "weights"),
    *("ranks", "capacity", "skipped_steps"),
)


class Staged(NamedTuple):
    """Where a run in stages stands."""

    # In tokens.
    position: int = 0
    # The tokens that were trained on before there were stages.
    credit: int = 0
    # The tokens of all the stages, as they were last given.
    length: int = 0


@dataclass(frozen=True)
class DataState:
    """A run's past: its order, where it stands, and the segments that led there."""

    order: dict[str, Any] = field(default_factory=dict)
    cursor: Cursor = Cursor()
    segments: list[Segment] = field(default_factory=list)
    # The tokens seen, less those that the rows of the segments have room for.
    tokens_offset: int = 0
    staged: Staged | None = None

    @staticmethod
    def is_one(value: object) -> bool:
        return isinstance(value, dict) and {"format", "order", "stretches"} <= value.keys()

    @property
    def epochs(self) -> list[EpochSegment]:
        return [one for one in self.segments if isinstance(one, EpochSegment)]

    @property
    def stages(self) -> list[StageSegment]:
        return [one for one in self.segments if isinstance(one, StageSegment)]

    @property
    def tokens_of_edition_1(self) -> frozenset[str]:
        """The fingerprints of the sources that go on under the first edition of the defaults."""
        sources = sources_in(self.order).values()
        return frozenset(one["tokens"] for one in sources if one.get("edition") == 1)

    @property
    def files(self) -> dict[str, list[Any]]:
        """The record of each source's groups of files."""
        return {name: one.get("files", []) for name, one in sources_in(self.order).items()}

    @property
    def tokens_seen(self) -> int:
        if self.staged is not None:
            return self.tokens_offset + sum(one.end - one.position for one in self.stages)
        step, rows = self.cursor.step, 0
        bounds = pairwise([*(min(step, one.step) for one in self.epochs), step])
        for segment, (first, stop) in zip(self.epochs, bounds, strict=True):
            rows += segment.locate(stop)[1][0] * segment.pace.global_batch if first < stop else 0
        return self.tokens_offset + rows * _seq_len(self.order)

    def to_dict(self) -> dict[str, Any]:
        rows = ((*s.start, *s.pace, s.pass_rows, s.skipped_steps, s.pass_end) for s in self.epochs)
        epochs = [dict(zip(_EPOCHS, row, strict=True)) for row in rows]
        cursor = dict(zip(_CURSOR, self.cursor, strict=True))
        saved = {"format": FORMAT_VERSION, "order": self.order, **cursor, "stretches": epochs}
        saved |= {"tokens_offset": self.tokens_offset, "staged": None}
        if (staged := self.staged) is not None:
            stages = [{key: getattr(one, key) for key in _STAGE} for one in self.stages]
            saved["staged"] = staged._asdict() | {"legs": stages}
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
        segments: list[Segment] = []
        for row in ([one[key] for key in _EPOCHS] for one in saved["stretches"]):
            segments.append(EpochSegment(Cursor(*row[:4]), Pace(*row[4:8]), *row[8:]))
        if (staged := saved["staged"]) is not None:
            long = _seq_len(saved["order"])
            segments += [StageSegment(**one, long=long) for one in staged["legs"]]
            staged = Staged(staged["position"], staged["credit"], staged.get("length", 0))
        cursor = Cursor(*map(saved.__getitem__, _CURSOR))
        return cls(saved["order"], cursor, segments, saved.get("tokens_offset", 0), staged)


def _seq_len(order: dict[str, Any]) -> int:
    # A mixture's retired sources come first.
    *_, described = sources_in(order).values()
    return int(described.get("seq_len", 0))


def _of_edition_1(order: dict[str, Any]) -> dict[str, Any]:
    if "sources" not in order:
        return order and order | {"edition": 1}
    return order | {"sources": {n: _of_edition_1(one) for n, one in order["sources"].items()}}
