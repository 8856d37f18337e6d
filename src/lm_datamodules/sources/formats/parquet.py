"""Parquet: a document per row. Only the text column is read."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from ..base import BLOCK_BYTES, Block, CutPoints
from .text_file import TextFile


def divide(file: TextFile, parts: int, cut_points: CutPoints) -> list[int]:
    try:
        groups = pq.read_metadata(file.path).num_row_groups
    except (OSError, pa.ArrowException):
        return []  # reading it will say what is wrong
    return sorted({groups * index // parts for index in range(parts)} - {0})


def read(file: TextFile, start: int, stop: int | None) -> Iterator[Block]:
    with pq.ParquetFile(file.path, buffer_size=BLOCK_BYTES, pre_buffer=False) as table:
        column = file.find_column(table.schema_arrow.names, None)
        for index in range(start, table.num_row_groups if stop is None else stop):
            group = table.metadata.row_group(index)
            rows = max(1, min(8192, group.num_rows * BLOCK_BYTES // (group.total_byte_size + 1)))
            for batch in table.iter_batches(rows, [index], [column], use_threads=False):
                texts = batch.column(0).to_pylist()
                if not all(isinstance(text, str | None) for text in texts):
                    raise file.error(
                        None,
                        f'"{column}" is of type {batch.column(0).type}. Pass a text_column= of '
                        "strings.",
                    )
                yield [text or "" for text in texts]
