"""Readers of text files, a module per format."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import pyarrow as pa

from ...errors import UserError, first_line
from ..base import Block, CutPoints
from . import jsonl, parquet, plain
from .text_file import TextFile, TextOptions, format_suffix

__all__ = ["TextFile", "TextOptions", "format_of", "has_rows", "is_text_file", "read_file"]


class Format(Protocol):
    def divide(self, file: TextFile, parts: int, cut_points: CutPoints) -> list[int]:
        """Up to `parts - 1` rising places, in the format's own unit, where reading can start."""

    def read(self, file: TextFile, start: int, stop: int | None) -> Iterator[Block]:
        """The documents between two such places."""


_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".txt", ".text", ".raw", ".md", ".markdown"), plain),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), jsonl),
    ".parquet": parquet,
}


def format_of(path: Path) -> Format:
    """A file that the user names is plain text unless its extension says otherwise."""
    return _FORMATS.get(format_suffix(path), plain)


def is_text_file(path: Path) -> bool:
    return format_suffix(path) in _FORMATS


def has_rows(path: Path) -> bool:
    return format_of(path) is not plain


def read_file(file: TextFile, start: int = 0, stop: int | None = None) -> Iterator[Block]:
    try:
        yield from format_of(file.path).read(file, start, stop)
    except (OSError, pa.ArrowException) as error:
        raise UserError(
            f"{file.path} cannot be read: {first_line(error)}. If it is cut off or damaged, copy "
            "or download it again."
        ) from error
