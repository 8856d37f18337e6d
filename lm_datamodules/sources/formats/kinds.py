"""Which reader a file gets: by its name or, where that says nothing, by how it starts."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Protocol

from ...errors import UserError
from ..base import Block, CutPoints, Records
from ..remote import FilePath
from . import archive, arrow, delimited, json_file, jsonl, parquet, plain
from .columns import spellings_of
from .compression import suffixes_of
from .text_file import TextFile, unless_unreadable


class Format(Protocol):
    def divide(self, file: TextFile, parts: int, cut_points: CutPoints) -> list[int]:
        """Up to `parts - 1` rising places, in the format's own unit, where reading can start."""

    def read(self, file: TextFile, start: int, stop: int | None) -> Iterator[Block]:
        """The documents between two such places."""

    def records(self, file: TextFile, start: int, stop: int | None) -> Records:
        """The same rows, with all of their columns."""


PLAIN = (".txt", ".text", ".raw", ".md", ".markdown")
ROW_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".jsonl", ".ndjson"), jsonl),
    ".json": json_file,
    **dict.fromkeys((".csv", ".tsv"), delimited),
    **dict.fromkeys((".parquet", ".pq"), parquet),
    **dict.fromkeys((".arrow", ".arrows", ".feather"), arrow),
}
_ALIASES = dict.fromkeys((".jl", ".jsonlines", ".ldjson"), ".jsonl")
ARCHIVES = (".zip", ".tar")
_NOT_TEXT = {
    suffix: fix
    for suffixes, fix in {
        ".bin .npy .npz .idx .ds": "If it holds token ids, use TokenFilesDM",
        ".lz4 .br .7z .rar": "Unpack it, or use gzip, zstd, bzip2, xz or zip",
        ".pdf .doc .docx .odt .rtf .epub .xls .xlsx .ods .pptx": "Export it as text or CSV",
        ".pt .pth .pkl .pickle .safetensors .h5 .db .sqlite .orc .avro": "Export it as JSONL",
        ".png .jpg .jpeg .gif .wav .mp3": "Leave it out",
    }.items()
    for suffix in suffixes.split()
}
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|(state|dataset_infos?|dataset_dict)\.json", re.IGNORECASE
)


def format_suffix(path: FilePath) -> str:
    """The last extension, gzip's and zstd's aside. Cache keys rest on what it picks in a folder."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in (".gz", ".gzip", ".zst", ".zstd") else suffix


def has_rows(path: FilePath) -> bool:
    return format_suffix(path) in ROW_FORMATS


def is_text_file(path: FilePath) -> bool:
    """Whether a file found in a folder is data: of a known kind, and not a note about the rest."""
    # `datasets` keeps the results of `map` and `shuffle` beside a saved dataset.
    is_derived = path.match("cache-*.arrow") and path.with_name("state.json").exists()
    is_known = has_rows(path) or format_suffix(path) in PLAIN
    return is_known and not is_derived and not _ABOUT_THE_DATA.fullmatch(path.name)


def is_packed_text(path: FilePath) -> bool:
    """Data in a folder with no text files. Beside them, it may be their download or a backup."""
    suffix, compression = suffixes_of(path)
    is_known = suffix in (*ROW_FORMATS, *PLAIN, *_ALIASES, *ARCHIVES)
    return (bool(compression) or (is_known and not has_rows(path))) and _may_be_data(path)


def kind_of(file: TextFile) -> str:
    """The usual extension of the file's format. An unknown one is plain text, unless it is not."""
    suffix = _named_kind(file.path)
    if suffix in _NOT_TEXT:
        raise file.error(None, f"a {suffix} file cannot be read as text. {_NOT_TEXT[suffix]}.")
    if suffix in ROW_FORMATS or suffix in ARCHIVES:
        return suffix
    if suffix in PLAIN:
        return ".txt"
    with file.explained():
        stat = file.path.stat()
    return _kind_by_content(file, (stat.st_size, stat.st_ctime_ns))


def format_of(file: TextFile) -> Format:
    kind = kind_of(file)
    return _Archive() if kind in ARCHIVES else ROW_FORMATS.get(kind, plain)


def holds_rows(file: TextFile) -> bool:
    if (kind := kind_of(file)) == ".zip":
        members = filter(_may_be_data, map(Path, archive.zip_names(file)))
        return all(_named_kind(member) in ROW_FORMATS for member in members)
    return kind in ROW_FORMATS


def leaves_of(file: TextFile) -> Iterator[tuple[TextFile, str]]:
    """The file or, if it is an archive, each file in it, with its kind."""
    if (kind := kind_of(file)) in ARCHIVES:
        for member in archive.members(file, _may_be_data):
            yield from leaves_of(member)
    else:
        yield file, kind


def starts_as_json_lines(file: TextFile) -> bool:
    """Two objects in a row, or a lone one that has the text column."""
    head = file.head().decode(file.options.encoding, "ignore")
    if not head.lstrip("\ufeff \t\r\n").startswith("{"):
        return False
    with unless_unreadable(UserError, ValueError, RecursionError):
        records = map(json.loads, islice(filter(str.strip, file.lines()), 2))
        if spellings_of(file.options.text_column, next(records)):
            return True
        return isinstance(next(records, None), dict)
    return False


def _named_kind(path: FilePath) -> str:
    suffix, compression = suffixes_of(path)
    return ".tar" if compression in (".tgz", ".tbz2", ".txz") else _ALIASES.get(suffix, suffix)


def _may_be_data(path: FilePath) -> bool:
    return _named_kind(path) not in _NOT_TEXT and not _ABOUT_THE_DATA.fullmatch(path.name)


@lru_cache(maxsize=2**16)
def _kind_by_content(file: TextFile, version: object) -> str:
    """OpenWebText's tar files and Reddit's JSON Lines are named for their compression alone."""
    head = file.head()
    if head[257:262] == b"ustar" and b"\0" in head[:257]:
        return ".tar"
    return ".jsonl" if b"{" in head and starts_as_json_lines(file) else ".txt"


class _Archive:
    def divide(self, file: TextFile, parts: int, cut_points: CutPoints) -> list[int]:
        return []

    def read(self, file: TextFile, start: int, stop: int | None) -> Iterator[Block]:
        for member, kind in leaves_of(file):
            yield from ROW_FORMATS.get(kind, plain).read(member, 0, None)

    def records(self, file: TextFile, start: int, stop: int | None) -> Records:
        for member, kind in leaves_of(file):
            yield from ROW_FORMATS.get(kind, plain).records(member, 0, None)
