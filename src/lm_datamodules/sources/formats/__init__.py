"""Readers of text files, a module per format."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from ...errors import UserError
from ...reporting import printable
from ..base import Block, CutPoints
from . import arrow, delimited, json_file, jsonl, parquet, plain
from .text_file import TextFile, TextOptions, format_suffix

__all__ = [
    "TextFile",
    "TextOptions",
    "format_of",
    "format_suffix",
    "has_rows",
    "is_text_file",
    "read_file",
    "read_records",
]


class Format(Protocol):
    def divide(self, file: TextFile, parts: int, cut_points: CutPoints) -> list[int]:
        """Up to `parts - 1` rising places, in the format's own unit, where reading can start."""

    def read(self, file: TextFile, start: int, stop: int | None) -> Iterator[Block]:
        """The documents between two such places."""


class RowFormat(Format, Protocol):
    def records(self, file: TextFile, columns: Sequence[str]) -> Iterator[tuple[str, ...]]:
        """The text of `columns` in each row."""


_PLAIN = (".txt", ".text", ".raw", ".md", ".markdown")
_ROW_FORMATS: dict[str, RowFormat] = {
    **dict.fromkeys((".jsonl", ".ndjson"), jsonl),
    ".json": json_file,
    **dict.fromkeys((".csv", ".tsv"), delimited),
    **dict.fromkeys((".parquet", ".pq"), parquet),
    **dict.fromkeys((".arrow", ".arrows", ".feather"), arrow),
}
_NOT_TEXT = {
    suffix: fix
    for suffixes, fix in {
        ".bin .npy .npz .idx .ds": "If it holds token ids, use TokenFilesDM",
        ".zip .tar .tgz .bz2 .xz .lz4 .lzma .br .7z .rar": "Unpack it, or use gzip or zstd",
        ".pdf .doc .docx .odt .rtf .epub .xls .xlsx .ods .pptx": "Export it as text or CSV",
        ".pt .pth .pkl .pickle .safetensors .h5 .db .sqlite .orc .avro": "Export it as JSONL",
    }.items()
    for suffix in suffixes.split()
}
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|(state|dataset_infos?|dataset_dict)\.json", re.IGNORECASE
)


def format_of(path: Path) -> Format:
    """A file that the user names is plain text unless its extension says otherwise."""
    suffix = format_suffix(path)
    if suffix in _NOT_TEXT:
        raise _refusal(path, f"a {suffix} file cannot be read as text. {_NOT_TEXT[suffix]}.")
    return _ROW_FORMATS.get(suffix, plain)


def is_text_file(path: Path) -> bool:
    """Whether a file found in a folder is data: of a known kind, and not a note about the rest."""
    # `datasets` keeps the results of `map` and `shuffle` beside a saved dataset.
    is_derived = path.match("cache-*.arrow") and path.with_name("state.json").exists()
    is_known = has_rows(path) or format_suffix(path) in _PLAIN
    return is_known and not is_derived and not _ABOUT_THE_DATA.fullmatch(path.name)


def has_rows(path: Path) -> bool:
    return format_suffix(path) in _ROW_FORMATS


def read_file(file: TextFile, start: int = 0, stop: int | None = None) -> Iterator[Block]:
    return format_of(file.path).read(file, start, stop)


def read_records(
    path: Path, columns: Sequence[str], encoding: str = "utf-8"
) -> Iterator[tuple[str, ...]]:
    """The text of `columns` in each row of a file. Null gives "", and a number its text."""
    if not has_rows(path):
        raise _refusal(path, "this has no columns. Pass JSONL, JSON, CSV, TSV, Parquet or Arrow.")
    file = TextFile(path, TextOptions(encoding=encoding))
    return _ROW_FORMATS[format_suffix(path)].records(file, columns)


def _refusal(path: Path, problem: str) -> UserError:
    return UserError(printable(f"{path}: {problem}"))
