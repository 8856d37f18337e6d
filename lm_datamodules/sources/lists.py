"""Records in a list, which is known by its content."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import xxhash

from .base import Block, CutPoints, Part, Records, Source
from .files import TASK_BYTES


class ListSource(Source):
    def __init__(self, rows: Sequence[Any], label: str) -> None:
        self.label = label
        hasher, start, size = xxhash.xxh3_128(), 0, 0
        self._parts: list[Part] = []
        is_known = True
        for stop, row in enumerate(rows, 1):
            try:
                # Not sorted: the order of a record's keys may show in its text.
                spelled = json.dumps(row)
            except (TypeError, ValueError):
                spelled, is_known = "", False
            hasher.update(f"{spelled}\n".encode())
            if (size := size + len(spelled)) >= TASK_BYTES or stop == len(rows):
                self._parts.append(_Slice(rows[start:stop], start, label, size))
                start, size = stop, 0
        self._identity = {"list": hasher.hexdigest()} if is_known else None

    def identity(self) -> object:
        return self._identity

    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        return self._parts or [_Slice([], 0, self.label, 0)]


@dataclass
class _Slice(Part):
    rows: Sequence[Any]
    first: int
    label: str
    text_bytes: int

    def read(self) -> Iterator[Block]:
        raise NotImplementedError("A list holds records, not documents.")

    def records(self) -> Records:
        for number, row in enumerate(self.rows, self.first):
            place = partial("{}, row {}".format, self.label, number)
            yield dict(row) if isinstance(row, Mapping) else row, place
