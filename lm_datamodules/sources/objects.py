"""Python objects as sources: iterables, lists, and datasets of the `datasets` library."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from ..errors import UserError
from ..storage import locate
from .base import (
    At,
    Block,
    CutPoints,
    Part,
    Place,
    Records,
    Rows,
    Source,
    at_row,
    checked,
    in_blocks,
    rows_per_block,
)
from .columns import check_is_text, fields_of, find_column, listed, texts_of, without_nulls
from .files import MAX_TASKS, TASK_BYTES


@dataclass
class Columns:
    """Documents that are one column of a table. `rows(None)` reads all of its columns."""

    rows: Callable[[str | None], Iterator[object]]
    column: str

    def __iter__(self) -> Iterator[object]:
        return self.rows(self.column)


@dataclass
class IterableSource(Source, Part):
    """Its own single part, since an iterable can only be read from the start."""

    documents: Callable[[], Iterable[object]]
    key: object
    label: str
    text_bytes: int = 0
    # See `Rows.file`.
    origin: str = "0"

    def identity(self) -> object:
        return self.key

    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        return [self]

    def read(self) -> Iterator[Block]:
        return in_blocks(
            (_text(row, at), at.file, at.line) for row, at in self._placed(self.documents())
        )

    def records(self) -> Records:
        rows = self.documents()
        for row, place in self._placed(rows.rows(None) if isinstance(rows, Columns) else rows):
            if isinstance(row, Mapping):
                fills_in = isinstance(rows, Columns)
                yield (
                    {k: without_nulls(v) for k, v in row.items()} if fills_in else dict(row),
                    place,
                )
            elif (text := _text(row, place)).strip():
                yield {"text": text}, place

    def _placed(self, rows: Iterable[object]) -> Iterator[tuple[object, At]]:
        if isinstance(rows, str):
            raise UserError(f"{self.label}: documents() returned a string. Return a list of them.")
        return ((row, at_row(self.label, n, self.origin)) for n, row in enumerate(rows))


def _text(row: object, place: Place) -> str:
    if isinstance(row, Mapping):
        if "text" not in row:
            found = listed(map(str, row))
            raise UserError(f'{place()}: no "text" field (found: {found}). Pass transform=.')
        row = row["text"]
    if not isinstance(row, str | None):
        kind = type(row).__name__
        raise UserError(f"{place()}: the text is of type {kind}. Each document must be a string.")
    return checked(row or "", place)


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
            place = at_row(self.label, number)
            yield dict(row) if isinstance(row, Mapping) else row, place


# Up to this much text on disk is hashed at each start, as text in memory always is.
_HASHED_BYTES = 256 * 2**20
_STREAMED_ROWS = 256


def source_of(dataset: Any, column: str, label: str, key: object = None) -> Source:
    """A `Dataset` or an `IterableDataset`. `key` identifies text that nothing else can."""
    from datasets import Dataset

    if isinstance(dataset, Dataset) and dataset.format["type"] != "custom":
        return _TableSource(dataset, column, label, key)
    return IterableSource(partial(Columns, partial(streamed, dataset, label), column), key, label)


def streamed(dataset: Any, label: str, column: str | None) -> Iterator[object]:
    """One column or whole rows, as the user's functions make them, perhaps anew in each run."""
    from datasets import IterableDataset

    if isinstance(dataset, IterableDataset):
        if dataset.column_names and column is not None:
            fields = fields_of(dataset.features.arrow_schema)
            # Other columns may be images or sound, which are slow to decode.
            dataset = dataset.select_columns([find_column(column, fields, label)])
        dataset = dataset.with_format("python")
    if column is None:
        yield from dataset
        return
    for batch in dataset.iter(_STREAMED_ROWS):
        fields = dict(batch) if isinstance(batch, Mapping) else {}
        first = {name: v[0] if isinstance(v, list) and v else None for name, v in fields.items()}
        yield from batch[find_column(column, first, label)]


@dataclass
class _TableSource(Source):
    dataset: Any
    # None for all of them.
    column: str | None
    label: str
    key: object

    def identity(self) -> object:
        return self._identity

    def whole(self) -> Source:
        return replace(self, column=None)

    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        rows = len(self.dataset)
        row_bytes = self._table.nbytes / max(1, len(self._table))
        count = min(max(1, round(rows * row_bytes / TASK_BYTES)), MAX_TASKS, max(1, rows))
        spans = [range(rows * n // count, rows * (n + 1) // count) for n in range(count)]
        dataset = self.dataset.with_format(None).select_columns(self._table.column_names)
        return [_Rows(dataset, span, self.label, int(len(span) * row_bytes)) for span in spans]

    @cached_property
    def _table(self) -> pa.Table:
        """Every stored row, before any shuffle, selection or filter."""
        table = self.dataset.data.table
        if self.column is None:
            return table
        column = find_column(self.column, fields_of(table.schema), self.label)
        check_is_text(table.column(column).type, column, self.label)
        return table.select([column])

    @cached_property
    def _identity(self) -> object:
        """A fingerprint of `datasets` hashes the steps taken, not their result.

        It stays the same when a mapped function reads a file that has changed, and is random
        when the function cannot be pickled. So it counts only along with the files that hold
        the result, and only where hashing the text itself would slow the start.
        """
        dataset, table = self.dataset, self._table
        indices = dataset._indices
        order = None if indices is None else _digest_of_numbers(indices.column(0))
        if table.nbytes <= _HASHED_BYTES or not _is_on_disk(dataset.data):
            digest = _digest_of_table if self.column is None else _digest_of_texts
            return {"text": digest(table), "order": order}
        if self.key is not None:
            return {"key": self.key, "rows": len(dataset), "order": order}
        files = [locate(Path(block.path)).identity() for block in _blocks(dataset.data)]
        columns = table.column_names if self.column is None else table.column_names[0]
        return {"files": files, "steps": dataset._fingerprint, "order": order, "of": columns}


@dataclass
class _Rows(Part):
    dataset: Any
    span: range
    label: str
    text_bytes: int

    def read(self) -> Iterator[Block]:
        for start, table in self._batches(self.dataset.with_format("arrow")):
            texts = texts_of(table.column(0), table.column_names[0], self.label)
            yield Rows(texts, "0", range(start + 1, start + len(texts) + 1))

    def records(self) -> Records:
        for start, columns in self._batches(self.dataset):
            for number, values in enumerate(zip(*columns.values(), strict=True), start):
                place = at_row(self.label, number)
                yield dict(zip(columns, map(without_nulls, values), strict=True)), place

    def _batches(self, dataset: Any) -> Iterator[tuple[int, Any]]:
        size = rows_per_block(len(self.span), self.text_bytes)
        return ((at, dataset[at : min(at + size, self.span.stop)]) for at in self.span[::size])


def _digest_of_texts(table: pa.Table) -> list[str]:
    lengths, characters = xxhash.xxh3_128(), xxhash.xxh3_128()
    for chunk in filter(len, table.column(0).chunks):
        texts = chunk.cast(pa.large_string()).fill_null("")
        _, offsets, data = texts.buffers()
        ends = np.frombuffer(offsets, np.int64, len(texts) + 1, texts.offset * 8)
        lengths.update(np.diff(ends).data)
        characters.update(data[int(ends[0]) : int(ends[-1])])
    return [lengths.hexdigest(), characters.hexdigest()]


def _digest_of_table(table: pa.Table) -> str:
    hasher = xxhash.xxh3_128(table.schema.remove_metadata().serialize())
    for batch in table.to_batches(1024):
        hasher.update(batch.serialize())
        # The bytes of a batch leave out the values of a column of categories.
        if any(map(pa.types.is_dictionary, batch.schema.types)):
            hasher.update(ascii(batch.to_pydict()).encode())
    return hasher.hexdigest()


def _digest_of_numbers(numbers: pa.ChunkedArray) -> str:
    hasher = xxhash.xxh3_128()
    for chunk in numbers.chunks:
        hasher.update(chunk.to_numpy().data)
    return hasher.hexdigest()


def _blocks(table: Any) -> list[Any]:
    return [block for row in getattr(table, "blocks", [[table]]) for block in row]


def _is_on_disk(table: Any) -> bool:
    return all(os.path.exists(getattr(block, "path", "")) for block in _blocks(table))
