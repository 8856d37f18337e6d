"""Objects of the `datasets` library as sources."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from .base import Block, CutPoints, Part, Source, rows_per_block
from .files import MAX_TASKS, TASK_BYTES
from .formats.columns import check_is_text, fields_of, find_column, texts_of
from .iterables import IterableSource
from .paths import file_identity

# Up to this much text on disk is hashed at each start, as text in memory always is.
_HASHED_BYTES = 256 * 2**20
_STREAMED_ROWS = 256


def source_of(dataset: Any, column: str, label: str, key: object = None) -> Source:
    """A `Dataset` or an `IterableDataset`. `key` identifies text that nothing else can."""
    from datasets import Dataset

    if isinstance(dataset, Dataset) and dataset.format["type"] != "custom":
        column = find_column(column, fields_of(dataset.data.schema), label)
        check_is_text(dataset.data.column(column).type, column, label)
        return _TableSource(dataset.with_format("arrow", [column]), column, label, key)
    return IterableSource(partial(streamed_texts, dataset, column, label), key, label)


def streamed_texts(dataset: Any, column: str, label: str) -> Iterator[object]:
    """The rows that the user's own functions make, which may differ from one run to the next."""
    from datasets import IterableDataset

    if isinstance(dataset, IterableDataset):
        if dataset.column_names:
            fields = fields_of(dataset.features.arrow_schema)
            # Other columns may be images or sound, which are slow to decode.
            dataset = dataset.select_columns([find_column(column, fields, label)])
        dataset = dataset.with_format("python")
    for batch in dataset.iter(_STREAMED_ROWS):
        fields = dict(batch) if isinstance(batch, Mapping) else {}
        first = {name: v[0] if isinstance(v, list) and v else None for name, v in fields.items()}
        yield from batch[find_column(column, first, label)]


@dataclass
class _TableSource(Source):
    dataset: Any
    column: str
    label: str
    key: object

    def identity(self) -> object:
        return self._identity

    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        rows = len(self.dataset)
        row_bytes = self._texts.nbytes / max(1, len(self._texts))
        count = min(max(1, round(rows * row_bytes / TASK_BYTES)), MAX_TASKS, max(1, rows))
        spans = [range(rows * n // count, rows * (n + 1) // count) for n in range(count)]
        dataset = self.dataset.select_columns([self.column])
        return [_Rows(dataset, span, self.label, int(len(span) * row_bytes)) for span in spans]

    @property
    def _texts(self) -> pa.ChunkedArray:
        """Every stored row, before any shuffle, selection or filter."""
        return self.dataset.data.column(self.column)

    @cached_property
    def _identity(self) -> object:
        """A fingerprint of `datasets` hashes the steps taken, not their result.

        It stays the same when a mapped function reads a file that has changed, and is random
        when the function cannot be pickled. So it counts only along with the files that hold
        the result, and only where hashing the text itself would slow the start.
        """
        dataset = self.dataset
        indices = dataset._indices
        order = None if indices is None else _digest_of_numbers(indices.column(0))
        if self._texts.nbytes <= _HASHED_BYTES or not _is_on_disk(dataset.data):
            return {"text": self._digest_of_texts(), "order": order}
        if self.key is not None:
            return {"key": self.key, "rows": len(dataset), "order": order}
        files = [file_identity(Path(block.path)) for block in _blocks(dataset.data)]
        return {"files": files, "steps": dataset._fingerprint, "order": order, "of": self.column}

    def _digest_of_texts(self) -> list[str]:
        lengths, characters = xxhash.xxh3_128(), xxhash.xxh3_128()
        for chunk in filter(len, self._texts.chunks):
            texts = chunk.cast(pa.large_string()).fill_null("")
            _, offsets, data = texts.buffers()
            ends = np.frombuffer(offsets, np.int64, len(texts) + 1, texts.offset * 8)
            lengths.update(np.diff(ends).data)
            characters.update(data[int(ends[0]) : int(ends[-1])])
        return [lengths.hexdigest(), characters.hexdigest()]


@dataclass
class _Rows(Part):
    dataset: Any
    span: range
    label: str
    text_bytes: int

    def read(self) -> Iterator[Block]:
        size = rows_per_block(len(self.span), self.text_bytes)
        for start in self.span[::size]:
            table = self.dataset[start : min(start + size, self.span.stop)]
            yield texts_of(table.column(0), table.column_names[0], self.label)


def _digest_of_numbers(numbers: pa.ChunkedArray) -> str:
    hasher = xxhash.xxh3_128()
    for chunk in numbers.chunks:
        hasher.update(chunk.to_numpy().data)
    return hasher.hexdigest()


def _blocks(table: Any) -> list[Any]:
    return [block for row in getattr(table, "blocks", [[table]]) for block in row]


def _is_on_disk(table: Any) -> bool:
    return all(os.path.exists(getattr(block, "path", "")) for block in _blocks(table))
