"""Arrow's IPC file and stream formats: a document per row."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa

from ..base import Block, CutPoints, Records, even_divisions, rows_per_block
from .text_file import TextFile

_FILE_MAGIC = b"ARROW1"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def divide(file: TextFile, parts: int, cut_points: CutPoints) -> list[int]:
    with file.explained(), file.for_arrow(pa.memory_map) as mapped:
        if _is_stream(mapped):
            # Counting the batches of a remote stream would download all of it.
            is_local = isinstance(file.path, Path)
            batches = sum(1 for _ in pa.ipc.open_stream(mapped)) if is_local else 1
        else:
            batches = pa.ipc.open_file(mapped).num_record_batches
    return even_divisions(batches, parts)


def read(file: TextFile, start: int, stop: int | None) -> Iterator[Block]:
    return map(file.texts_in, _batches(file, start, stop))


def records(file: TextFile, start: int, stop: int | None) -> Records:
    batches = _batches(file, start, stop)
    return file.records_in(batches, lambda: sum(map(len, _batches(file, 0, start))))


def _batches(file: TextFile, start: int, stop: int | None) -> Iterator[pa.RecordBatch]:
    with file.explained(), file.for_arrow(pa.memory_map) as mapped:
        if _is_stream(mapped):
            batches: Iterator[pa.RecordBatch] = islice(pa.ipc.open_stream(mapped), start, stop)
        else:
            reader = pa.ipc.open_file(mapped)
            batches = map(reader.get_batch, range(reader.num_record_batches)[start:stop])
        for batch in batches:
            # Arrow trusts a file's offsets, and a damaged one would crash the process.
            batch.validate(full=True)
            rows = rows_per_block(batch.num_rows, batch.nbytes)
            for first in range(0, batch.num_rows, rows):
                yield batch.slice(first, rows)


def _is_stream(mapped: pa.NativeFile) -> bool:
    if mapped.read_at(len(_FILE_MAGIC), 0) == _FILE_MAGIC:
        return False
    # Arrow reads a stream that was cut between two batches as if it were whole.
    if mapped.read_at(8, max(0, mapped.size() - 8)) != _END_OF_STREAM:
        raise OSError("it does not end as an Arrow file does")
    # Reading a Python file at a place moves its position.
    mapped.seek(0)
    return True
