"""Readers of text files, a module per format."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ..base import Block
from ..named import naming_long_texts
from .kinds import (
    ROW_FORMATS,
    format_of,
    format_suffix,
    has_rows,
    holds_rows,
    is_packed_text,
    is_text_file,
    leaves_of,
)
from .text_file import TextFile, TextOptions

__all__ = [
    "TextFile",
    "TextOptions",
    "format_of",
    "format_suffix",
    "has_rows",
    "holds_rows",
    "is_packed_text",
    "is_text_file",
    "read_file",
    "read_records",
]


def read_file(file: TextFile, start: int = 0, stop: int | None = None) -> Iterator[Block]:
    return naming_long_texts(format_of(file).read(file, start, stop), file.path)


def read_records(
    path: Path, columns: Sequence[str], encoding: str = "utf-8", quoting: bool | None = None
) -> Iterator[tuple[str, ...]]:
    """The text of `columns` in each row of a file. Null gives "", and a number its text."""
    options = TextOptions(columns[0], None, encoding)
    for file, kind in leaves_of(TextFile(path, options, quoting, is_own=True)):
        if kind not in ROW_FORMATS:
            raise file.error(
                None, "this has no columns. Pass JSONL, JSON, CSV, TSV, Parquet or Arrow."
            )
        yield from ROW_FORMATS[kind].records(file, columns)
