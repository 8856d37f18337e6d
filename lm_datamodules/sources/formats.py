"""The format that a file's name gives it, and the readers of Parquet, Arrow and archives."""

import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import first_line
from ..reporting import counted, log
from ..storage import Location, is_hidden, locate
from . import text_formats as text
from .base import (
    BLOCK_BYTES,
    MAX_RECORD_BYTES,
    Block,
    CutPoints,
    Records,
    even_divisions,
    naming_long_texts,
    rows_per_block,
)
from .columns import fields_of, row_too_long
from .paths import natural_key
from .text_file import TextFile, decompressed, suffixes_of

PLAIN = (".txt", ".text", ".raw", ".md", ".markdown")
# The usual extension for each one that names a format with rows.
ROW_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson"), ".jsonl"),
    ".json": ".json",
    **dict.fromkeys((".csv", ".tsv"), ".csv"),
    **dict.fromkeys((".parquet", ".pq"), ".parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather"), ".arrow"),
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


class Format(NamedTuple):
    """The readers of one format. A place in a file is a byte, a row group or a batch."""

    # The documents between two places.
    read: Callable[[TextFile, int, int | None], Iterator[Block]]
    # The same rows, with all of their columns.
    records: Callable[[TextFile, int, int | None], Records]
    # For so many parts, the places where reading can start. None if only at the first byte.
    divide: Callable[[TextFile, int, CutPoints], list[int]] | None = None


def format_of(file: TextFile) -> Format:
    return _FORMATS[kind_of(file)]


def read_file(file: TextFile, start: int = 0, stop: int | None = None) -> Iterator[Block]:
    return naming_long_texts(format_of(file).read(file, start, stop), file.path)


def kind_of(file: TextFile) -> str:
    """The usual extension of the file's format. An unknown one is plain text."""
    if (suffix := _named_kind(file.path.name)) in _NOT_TEXT:
        raise file.error(None, f"a {suffix} file cannot be read as text. {_NOT_TEXT[suffix]}.")
    return suffix if suffix in ARCHIVES else ROW_FORMATS.get(suffix, ".txt")


def format_suffix(name: str) -> str:
    """The last extension, gzip's and zstd's aside. Cache keys rest on what it picks in a folder."""
    return PurePosixPath(re.sub(r"\.(gz|gzip|zst|zstd)$", "", name.lower())).suffix


def has_rows(path: Location) -> bool:
    return format_suffix(path.name) in ROW_FORMATS


def is_text_file(path: Location) -> bool:
    """Whether a file found in a folder is data: of a known kind, and not a note about the rest."""
    # `datasets` keeps the results of `map` and `shuffle` beside a saved dataset.
    is_derived = fnmatchcase(path.name, "cache-*.arrow") and path.with_name("state.json").exists()
    is_known = format_suffix(path.name) in (*ROW_FORMATS, *PLAIN)
    return is_known and not is_derived and not _ABOUT_THE_DATA.fullmatch(path.name)


def is_packed_text(path: Location) -> bool:
    """Data in a folder with no text files. Beside them, it may be their download or a backup."""
    suffix, compression = suffixes_of(path.name)
    is_known = suffix in (*ROW_FORMATS, *PLAIN, *_ALIASES, *ARCHIVES)
    return (bool(compression) or (is_known and not has_rows(path))) and _may_be_data(path.name)


def holds_rows(file: TextFile) -> bool:
    if (kind := kind_of(file)) == ".zip":
        names = (PurePosixPath(name).name for name in zip_names(file))
        return all(_named_kind(name) in ROW_FORMATS for name in filter(_may_be_data, names))
    return kind in ROW_FORMATS


def _named_kind(name: str) -> str:
    suffix, compression = suffixes_of(name)
    return ".tar" if compression in (".tgz", ".tbz2", ".txz") else _ALIASES.get(suffix, suffix)


def _may_be_data(name: str) -> bool:
    return _named_kind(name) not in _NOT_TEXT and not _ABOUT_THE_DATA.fullmatch(name)


def divide_parquet(file: TextFile, parts: int, cut_points: CutPoints) -> list[int]:
    with file.explained(), file.path.arrow_file() as raw:
        groups = pq.read_metadata(raw).num_row_groups
    return even_divisions(groups, parts)


def read_parquet(file: TextFile, start: int, stop: int | None) -> Iterator[Block]:
    return file.texts_in(_parquet_batches(file, start, stop, is_whole=False))


def records_parquet(file: TextFile, start: int, stop: int | None) -> Records:
    def before() -> int:
        with file.path.arrow_file() as raw:
            groups = map(pq.read_metadata(raw).row_group, range(start))
            return sum(group.num_rows for group in groups)

    return file.records_in(_parquet_batches(file, start, stop, is_whole=True), before)


def _parquet_batches(
    file: TextFile, start: int, stop: int | None, is_whole: bool
) -> Iterator[pa.RecordBatch]:
    with (
        file.explained(),
        file.path.arrow_file() as raw,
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


_FILE_MAGIC = b"ARROW1"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def divide_arrow(file: TextFile, parts: int, cut_points: CutPoints) -> list[int]:
    with file.explained(), file.path.arrow_file(mapped=True) as mapped:
        if _is_stream(mapped):
            # Counting the batches of a remote stream would download all of it.
            batches = 1 if file.path.is_remote else sum(1 for _ in pa.ipc.open_stream(mapped))
        else:
            batches = pa.ipc.open_file(mapped).num_record_batches
    return even_divisions(batches, parts)


def read_arrow(file: TextFile, start: int, stop: int | None) -> Iterator[Block]:
    return file.texts_in(_arrow_batches(file, start, stop))


def records_arrow(file: TextFile, start: int, stop: int | None) -> Records:
    batches = _arrow_batches(file, start, stop)
    return file.records_in(batches, lambda: sum(map(len, _arrow_batches(file, 0, start))))


def _arrow_batches(file: TextFile, start: int, stop: int | None) -> Iterator[pa.RecordBatch]:
    with file.explained(), file.path.arrow_file(mapped=True) as mapped:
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


_TRAIN = re.compile(r"(^|[-_/.])train($|[./]|[-_]\d)", re.IGNORECASE)
_HELD_OUT = re.compile(r"(^|[-_/.])(val|valid|validation|dev|test)($|[./]|[-_]\d)", re.IGNORECASE)
# zipfile raises RuntimeError for a password or a method that it lacks.
_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, RuntimeError, UnicodeError)


def files_in(file: TextFile) -> Iterator[TextFile]:
    """The file or, if it is an archive, each member as a temporary file, since readers seek."""
    if kind_of(file) not in ARCHIVES:
        yield file
        return
    left_out = []
    with tempfile.TemporaryDirectory(prefix="lm-datamodules-") as folder:
        for name, copy in _unpacked(file, Path(folder)):
            if copy is None:
                left_out.append(name)
            else:
                origin = f"{file.origin}/{name.removeprefix('./')}"
                member = replace(
                    file, path=locate(copy), member=f"{file.name}/{name}", origin=origin
                )
                if kind_of(member) in ARCHIVES:
                    raise member.error(None, "this is a nested archive. Unpack the outer one.")
                yield member
                copy.unlink()
    if left_out:
        log.info(
            "%s: leaves out %s that may not be data: %s",
            file.name,
            counted(len(left_out), "file"),
            ", ".join(left_out[:3]),
        )


def zip_names(file: TextFile) -> list[str]:
    """Empty if the file is no zip, or a damaged one, which reading it will report."""
    with file.explained(), suppress(*_ERRORS), file.path.stream() as raw:
        return [entry.filename for entry in _zip_entries(zipfile.ZipFile(raw))]
    return []


def _unpacked(file: TextFile, folder: Path) -> Iterator[tuple[str, Path | None]]:
    is_zip = kind_of(file) == ".zip"
    splits = _Splits(file)
    # A limit on tokens may stop the reading before it meets a second split.
    for name in zip_names(file) if is_zip else ():
        splits.add(name)
    try:
        with file.explained():
            for name, stream in _zip(file) if is_zip else _tar(file):
                if not _may_be_data(Path(name).name):
                    yield name, None
                    continue
                splits.add(name)
                # Only the extensions are kept, so no name can lead out of the folder.
                copy = folder / f"member{''.join(Path(name).suffixes)[-40:]}"
                with copy.open("wb") as out:
                    shutil.copyfileobj(stream, out, BLOCK_BYTES)
                yield name, copy
    except _ERRORS as error:
        raise file.error(
            None,
            f"this cannot be unpacked ({first_line(error)}). Unpack it with another tool or, if "
            "it is cut off or damaged, download it again.",
        ) from error


def _zip(file: TextFile) -> Iterator[tuple[str, IO[bytes]]]:
    with decompressed(file.path) as raw, zipfile.ZipFile(raw) as archive:
        for entry in _zip_entries(archive):
            with archive.open(entry) as stream:
                yield entry.filename, stream


def _zip_entries(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    entries = [e for e in archive.infolist() if not e.is_dir() and _is_visible(e.filename)]
    return sorted(entries, key=lambda entry: natural_key(Path(entry.filename).parts))


def _tar(file: TextFile) -> Iterator[tuple[str, IO[bytes]]]:
    # With `ignore_zeros`, tars that were joined end to end are read whole, and so is the checksum.
    with (
        decompressed(file.path) as raw,
        tarfile.open(fileobj=raw, mode="r|", ignore_zeros=True, tarinfo=_CheckedEntry) as archive,
    ):
        while entry := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            if not _is_visible(entry.name) or entry.isdir():
                continue
            if not entry.isfile():
                raise tarfile.TarError(f"{entry.name} is a link or a device")
            stream = archive.extractfile(entry)
            assert stream is not None
            yield entry.name, stream
        if not getattr(archive, "is_at_end_mark", False):
            raise tarfile.TarError("it does not end as a tar file does")


class _CheckedEntry(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_CheckedEntry":
        try:
            entry = super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            vars(archive)["is_at_end_mark"] = True
            raise
        except tarfile.InvalidHeaderError as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(str(error)) from error
        vars(archive)["is_at_end_mark"] = False
        return entry


def _is_visible(name: str) -> bool:
    return not any(is_hidden(part) for part in Path(name).parts if part != "..")


class _Splits:
    """Refuses an archive that holds a data set's test text along with its training text."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._names: dict[bool, str] = {}

    def add(self, name: str) -> None:
        if (is_held_out := bool(_HELD_OUT.search(name))) or _TRAIN.search(name):
            self._names.setdefault(is_held_out, name)
        if len(self._names) > 1:
            raise self._file.error(
                None,
                f"this holds both {self._names[False]} and {self._names[True]}, which would be "
                "read as one split. Unpack it, and pass each split's files on their own.",
            )


def _read_archive(file: TextFile, start: int, stop: int | None) -> Iterator[Block]:
    for member in files_in(file):
        yield from format_of(member).read(member, 0, None)


def _records_archive(file: TextFile, start: int, stop: int | None) -> Records:
    for member in files_in(file):
        yield from format_of(member).records(member, 0, None)


_FORMATS = {
    ".txt": Format(text.read_plain, text.records_plain, text.divide_plain),
    ".jsonl": Format(text.read_jsonl, text.records_jsonl, text.divide_jsonl),
    ".json": Format(text.read_json, text.records_json, text.divide_json),
    # Only reading from the start tells whether a line is inside a quoted field.
    ".csv": Format(text.read_csv, text.records_csv),
    ".parquet": Format(read_parquet, records_parquet, divide_parquet),
    ".arrow": Format(read_arrow, records_arrow, divide_arrow),
    **dict.fromkeys(ARCHIVES, Format(_read_archive, _records_archive)),
}
