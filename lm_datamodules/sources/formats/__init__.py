"""Readers of text files, a module per format."""

from collections.abc import Iterator

from ..base import Block
from ..named import naming_long_texts
from .kinds import (
    format_of,
    format_suffix,
    has_rows,
    holds_rows,
    is_packed_text,
    is_text_file,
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
]


def read_file(file: TextFile, start: int = 0, stop: int | None = None) -> Iterator[Block]:
    return naming_long_texts(format_of(file).read(file, start, stop), file.path)
