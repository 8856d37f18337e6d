"""Sources made of another: a share of its documents, or its rows joined or regrouped."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import islice
from typing import Any

import xxhash

from .base import (
    Block,
    CutPoints,
    DerivedSource,
    LongText,
    Part,
    PartOfParts,
    Records,
    Rows,
    Source,
    in_blocks,
    rows_in,
    rows_of,
)
from .columns import spellings_of

# In characters. A longer file is a book or a shard, and a corpus may have too few to hold one out.
LONG_FILE = 100_000
# A space beside a letter, or a script that may have no spaces.
_PROSE = re.compile(r"[a-zA-Z]\s|\s[a-zA-Z]|[^\x00-\x7f]")
# From rows to documents, each after the index of its first row.
Group = Callable[[Iterable[str]], Iterable[tuple[int, str]]]


def text_to_hash(record: Any, column: str) -> str:
    """What holds a record out before it is transformed: its `column`, or else its prose."""
    names = spellings_of(column, [*map(str, record)]) if isinstance(record, Mapping) else []
    value = next(filter(None, (record[name] for name in names)), None) or _prose_of(record)
    text = value if isinstance(value, str) else json.dumps(_in_order(value), default=_as_json)
    return text.encode(errors="replace").decode()


def _prose_of(record: Any) -> Any:
    """Without ids, URLs, dates and scores, which would part the copies of a document."""
    if not isinstance(record, Mapping):
        return record
    prose = {name: one for name, one in record.items() if _holds_prose(one)}
    return prose or record


def _holds_prose(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_holds_prose, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and bool(_PROSE.search(value))


def _in_order(value: Any) -> Any:
    is_record = isinstance(value, Mapping)
    return {str(name): value[name] for name in sorted(value, key=str)} if is_record else value


def _as_json(value: Any) -> object:
    """An object's text may hold its address, which differs between processes."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return None if " at 0x" in (text := str(value)) else text


def hash_falls_in(low: Fraction, high: Fraction, seed: int) -> Callable[[str | LongText], bool]:
    """A test of whether a text's hash, as a fraction of the largest, is in `[low, high)`."""
    first, stop = int(low * 2**64), int(high * 2**64)

    def test(text: str | LongText) -> bool:
        if isinstance(text, str):
            return first <= xxhash.xxh3_64_intdigest(text.encode(), seed) < stop
        hasher = xxhash.xxh3_64(seed=seed)
        for chunk in text.chunks():
            hasher.update(chunk.encode())
        return first <= hasher.intdigest() < stop

    return test


@dataclass
class HashedShare(DerivedSource):
    """With `cuts_long`, each long document gives that share of its characters, whatever its hash.

    With a `column`, it is read as records, which that column holds out.
    """

    source: Source
    low: Fraction
    high: Fraction
    seed: int
    cuts_long: bool = False
    column: str | None = None

    def __post_init__(self) -> None:
        self.share = float(self.high - self.low)
        self.label = f"{self.source.label}, {self.share * 100:.4g}% of the documents"

    def identity(self) -> object:
        whole = self.source.identity()
        rules = {"cuts_over": self.cuts_long and LONG_FILE, "column": self.column}
        used = {name: rule for name, rule in rules.items() if rule}
        return whole and {"of": whole, "hashes": [str(self.low), str(self.high), self.seed], **used}

    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        # No cuts: a document is hashed whole.
        rule = self.low, self.high, self.seed, self.cuts_long, self.column
        return [_SharePart([part], *rule) for part in self.source.parts()]


@dataclass
class _SharePart(PartOfParts):
    low: Fraction
    high: Fraction
    seed: int
    cuts_long: bool
    column: str | None

    def read(self) -> Iterator[Block]:
        is_kept = hash_falls_in(self.low, self.high, self.seed)
        for block in super().read():
            if isinstance(block, list):
                yield self._rows(block, is_kept)
            elif self.cuts_long and (length := sum(map(len, block.chunks()))) > LONG_FILE:
                yield replace(block, chunks=partial(_between, block, *self._bounds(length)))
            elif is_kept(block):
                yield block

    def records(self) -> Records:
        assert self.column is not None
        is_kept = hash_falls_in(self.low, self.high, self.seed)
        for record, place in self.parts[0].records():
            if is_kept(text_to_hash(record, self.column)):
                yield record, place

    def _rows(self, block: Rows, is_kept: Callable[[str], bool]) -> Rows:
        rows: list[str | None] = []
        lines = []
        for row, line in zip(block, block.lines, strict=True):
            if self.cuts_long and row and len(row) > LONG_FILE:
                rows.append(row[slice(*self._bounds(len(row)))])
                lines.append(line)
            # Empty rows belong to no split, so the first one counts them all.
            elif is_kept(row) if row else self.low == 0:
                rows.append(row)
                lines.append(line)
        return Rows(rows, block.file, lines)

    def _bounds(self, length: int) -> tuple[int, int]:
        return int(length * self.low), int(length * self.high)


def _between(text: LongText, start: int, stop: int) -> Iterator[str]:
    for chunk in text.chunks():
        if piece := chunk[max(start, 0) : stop]:
            yield piece
        start, stop = start - len(chunk), stop - len(chunk)
        if stop <= 0:
            return


@dataclass
class Joined(DerivedSource):
    """The first `limit` rows, empty ones included, with `separator` between them."""

    source: Source
    separator: str
    limit: int | None = None

    def __post_init__(self) -> None:
        self.label = f"{self.source.label}, joined"

    def identity(self) -> object:
        rows = self.source.identity()
        return rows and {"rows": rows, "joined_by": self.separator, "limit": self.limit}

    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        return [_JoinedPart(self.source.parts(), self.separator, self.limit)]


@dataclass
class _JoinedPart(PartOfParts):
    separator: str
    limit: int | None

    def __post_init__(self) -> None:
        if self.limit is None:
            super().__post_init__()

    def read(self) -> Iterator[Block]:
        yield LongText(self._chunks)

    def _chunks(self) -> Iterator[str]:
        for index, row in enumerate(islice(rows_of(self.parts), self.limit)):
            yield self.separator + row if index else row


@dataclass
class Regrouped(DerivedSource):
    source: Source
    group: Group
    # Stands for `group` in the cache key, so a change to what that does needs a new name.
    name: str
    across_parts: bool

    def __post_init__(self) -> None:
        self.label = self.source.label

    def identity(self) -> object:
        return (rows := self.source.identity()) and {"rows": rows, "group": self.name}

    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        parts = self.source.parts()
        runs = [parts] if self.across_parts else [[part] for part in parts]
        return [_RegroupedPart(run, self.group) for run in runs]


@dataclass
class _RegroupedPart(PartOfParts):
    group: Group

    def read(self) -> Iterator[Block]:
        return in_blocks(self._documents())

    def _documents(self) -> Iterator[tuple[str, str, int]]:
        held: deque[Block] = deque()

        def blocks() -> Iterator[Block]:
            for block in PartOfParts.read(self):
                held.append(block)
                yield block

        passed = 0
        for first, text in self.group(rows_in(blocks())):
            while first >= passed + len(held[0].lines):
                passed += len(held.popleft().lines)
            yield text, held[0].file, held[0].lines[first - passed]
