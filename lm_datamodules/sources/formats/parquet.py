"""Parquet: a document per row. Only the columns that are asked for are read."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from ..base import (
    BLOCK_BYTES,
    MAX_RECORD_BYTES,
    Block,
    CutPoints,
    Records,
    even_divisions,
    rows_per_block,
)
from .columns import fields_of, row_too_long
from .text_file import TextFile


def divide(file: TextFile, parts: int, cut_points: CutPoints) -> list[int]:
    with file.explained(), file.for_arrow(pa.OSFile) as raw:
        groups = pq.read_metadata(raw).num_row_groups
    return even_divisions(groups, parts)


def read(file: TextFile, start: int, stop: int | None) -> Iterator[Block]:
    return map(file.texts_in, _batches(file, start, stop, is_whole=False))


def records(file: TextFile, start: int, stop: int | None) -> Records:
    def before() -> int:
        with file.for_arrow(pa.OSFile) as raw:
            groups = map(pq.read_metadata(raw).row_group, range(start))
            return sum(group.num_rows for group in groups)

    return file.records_in(_batches(file, start, stop, is_whole=True), before)


def _batches(
    file: TextFile, start: int, stop: int | None, is_whole: bool
) -> Iterator[pa.RecordBatch]:
    with (
        file.explained(),
        file.for_arrow(pa.OSFile) as raw,
        pq.ParquetFile(raw, buffer_size=BLOCK_BYTES, pre_buffer=False) as table,
    ):
        known = fields_of(table.schema_arrow)
        names = list(known) if is_whole else [file.find_column(known, None)]
        for index in range(start, table.num_row_groups if stop is None else stop):
            group = table.metadata.row_group(index)
            for chunk in map(group.column, range(group.num_columns)):
                # Where the mean row is far past the limit, there is no need to unpack one to see.
                is_huge = chunk.total_uncompressed_size > 2 * MAX_RECORD_BYTES * group.num_rows > 0
                if is_huge and chunk.path_in_schema in names:
                    raise file.error(None, row_too_long(chunk.path_in_schema))
            rows = rows_per_block(group.num_rows, group.total_byte_size)
            yield from table.iter_batches(rows, [index], names, use_threads=False)
