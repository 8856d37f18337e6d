"""A file with the user's reading options: its bytes, its text, and errors that point into it."""

import bz2
import codecs
import io
import lzma
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from ..errors import UserError, first_line
from ..reporting import printable
from ..storage import Location
from ..storage.clients import RemoteError
from .base import BLOCK_BYTES, MAX_RECORD_BYTES, At, Records, Rows
from .columns import fields_from, fields_of, find_column, texts_of, values_of

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

READ_ERRORS = (OSError, EOFError, pa.ArrowException, lzma.LZMAError, zstd.ZstdError)


def _zstd(raw: Any) -> Any:
    # The window of `zstd --long=31`, which decoders refuse unless they are told.
    return zstd.ZstdFile(raw, options={zstd.DecompressionParameter.window_log_max: 31})


_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys((".gz", ".gzip", ".tgz"), lambda raw: pa.input_stream(raw, compression="gzip")),
    **dict.fromkeys((".zst", ".zstd"), _zstd),
    **dict.fromkeys((".bz2", ".tbz2"), bz2.BZ2File),
    **dict.fromkeys((".xz", ".lzma", ".txz"), lzma.LZMAFile),
}


class Suffixes(NamedTuple):
    format: str
    compression: str


def suffixes_of(name: str) -> Suffixes:
    """(".jsonl", ".gz") for `A.JSONL.gz`, and for numbered files such as `a.jsonl.1.gz`."""
    suffixes = [one for one in PurePosixPath(name.lower()).suffixes if not one[1:].isdigit()]
    compression = suffixes.pop() if suffixes and suffixes[-1] in _DECOMPRESSORS else ""
    return Suffixes(suffixes[-1] if suffixes else "", compression)


@contextmanager
def decompressed(path: Location) -> Iterator[Any]:
    # Python opens the file, since Arrow takes only names that are UTF-8.
    with path.stream() as raw:
        if not (compression := suffixes_of(path.name).compression):
            yield raw
        elif not path.size():
            raise OSError("it is empty")
        else:
            with _DECOMPRESSORS[compression](raw) as stream:
                yield stream


def read_ahead(blocks: Iterator[bytes]) -> Generator[bytes, None, None]:
    """Decompresses the next block while the caller parses this one."""
    # Not from the start: many callers want only the first block.
    if not (block := next(blocks, b"")):
        return
    yield block
    with ThreadPoolExecutor(1, "decompress") as thread:
        block = next(blocks, b"")
        while block:
            coming = thread.submit(next, blocks, b"")
            yield block
            block = coming.result()


LFS_POINTER = b"version https://git-lfs"
_SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class TextOptions:
    text_column: str = "text"
    separator: str | None = None
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        for name in ("text_column", "encoding", *["separator"] * (self.separator is not None)):
            if not isinstance(value := getattr(self, name), str):
                raise UserError(f"{name}={value!r} is not valid. Pass a string.")
        if self.separator == "":
            raise UserError('separator="" is empty. Pass the text between documents, or None.')
        try:
            "".encode(self.encoding)
        except LookupError:
            raise UserError(
                f'encoding={self.encoding!r} is not known. Pass a codec such as "cp1252".'
            ) from None

    @property
    def key(self) -> dict[str, str | None]:
        """Part of cache keys, so these names stay whatever the fields are called."""
        return dict(text_column=self.text_column, separator=self.separator, encoding=self.encoding)  # noqa: C408


@dataclass
class Progress:
    """The lines or rows that a reader has passed, from where it started."""

    lines: int = 0


@dataclass(frozen=True)
class TextFile:
    path: Location
    options: TextOptions
    # Whether a CSV or TSV field may be quoted. None: yes, but a file that leaves doubt is refused.
    quoting: bool | None = True
    # The user's own file. A repository's gives the rows that `datasets` does, whatever they are.
    is_own: bool = False
    # For a copy of an archive's member: the archive's name, and its own.
    member: str | None = None
    # See `Rows.file`.
    origin: str = "0"
    progress: Progress = field(default_factory=Progress, init=False, compare=False)

    @property
    def name(self) -> str:
        return self.member or str(self.path)

    @property
    def is_utf8(self) -> bool:
        return codecs.lookup(self.options.encoding).name in ("utf-8", "utf-8-sig")

    @property
    def is_seekable(self) -> bool:
        """Whether reading can start at any byte that begins a character."""
        return self.is_utf8 and not suffixes_of(self.path.name).compression

    def byte_blocks(self, start: int = 0, stop: int | None = None) -> Generator[bytes, None, None]:
        # Only a compressed file can fail part of the way through, so only its lines are counted.
        line = 1 if suffixes_of(self.path.name).compression else None
        try:
            with decompressed(self.path) as stream:
                if start:
                    stream.seek(start)
                plain = _blocks(stream, stop - start if stop else sys.maxsize)
                with closing(read_ahead(plain) if line else plain) as blocks:
                    for block in blocks:
                        if start == 0:
                            self._check_is_text(block[:_SAMPLE_BYTES])
                        start += len(block)
                        line = line and line + count_lines(block)
                        yield block
        except READ_ERRORS as error:
            raise self._unreadable(error, line) from error

    @contextmanager
    def _decoded(self, start: int = 0, stop: int | None = None) -> Iterator[io.TextIOWrapper]:
        """The text with no BOM, and with every line ending in a newline alone."""
        utf8 = "utf-8" if start else "utf-8-sig"
        with closing(self.byte_blocks(start, stop)) as blocks:
            raw: Any = _BlockStream(blocks)
            try:
                yield io.TextIOWrapper(raw, utf8 if self.is_utf8 else self.options.encoding)
            except UnicodeError as error:
                raise self.undecodable(error, self.lines_before(start) + raw.lines + 1) from None

    def text_blocks(self, start: int = 0, stop: int | None = None) -> Iterator[str]:
        with self._decoded(start, stop) as text:
            yield from iter(partial(text.read, BLOCK_BYTES), "")

    def lines(self) -> Iterator[str]:
        with self._decoded() as text:
            for number, line in enumerate(iter(partial(text.readline, MAX_RECORD_BYTES), ""), 1):
                if len(line) == MAX_RECORD_BYTES:
                    raise self.too_long(number)
                yield line

    def lines_before(self, offset: int) -> int:
        return sum(block.count(b"\n") for block in self.byte_blocks(0, offset)) if offset else 0

    def error(self, line: int | None, problem: str) -> UserError:
        return UserError(printable(f"{self.place(line)}: {problem}"))

    def undecodable(self, error: UnicodeError, line: int) -> UserError:
        if isinstance(error, UnicodeDecodeError):
            line += error.object.count(b"\n", 0, error.start)
        return self.error(
            line,
            f"this is not {self.options.encoding} text. Pass the file's encoding, such as "
            'encoding="cp1252" or encoding="utf-16", or end its name as its format does.',
        )

    def too_long(self, line: int | None) -> UserError:
        return self.error(
            line,
            f"a record is longer than the limit of {MAX_RECORD_BYTES // 2**20} MiB. Split it, "
            "write one record a line as JSON Lines, or save it as a plain text file of its own, "
            "which may be of any size.",
        )

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turns Arrow's and the system's errors into ones that name this file."""
        try:
            yield
        except READ_ERRORS as error:
            raise self._unreadable(error, None) from error

    def find_column(self, fields: Mapping[str, object], line: int | None) -> str:
        """The text column, as the file spells it."""
        return find_column(self.options.text_column, fields, self.place(line))

    def texts_in(self, batches: Iterable[pa.RecordBatch]) -> Iterator[Rows]:
        rows = 0
        for batch in batches:
            name = self.find_column(fields_of(batch.schema), None)
            lines = range(rows + 1, rows + len(batch) + 1)
            self.progress.lines = rows = rows + len(batch)
            yield Rows(texts_of(batch.column(name), name, self.name), self.origin, lines)

    def records_in(self, batches: Iterable[pa.RecordBatch], before: Callable[[], int]) -> Records:
        """`before` counts the file's rows ahead of `batches`."""
        number = 0
        for batch in batches:
            names = batch.schema.names
            columns = [values_of(batch.column(n), name, self.name) for n, name in enumerate(names)]
            for values in zip(*columns, strict=True):
                yield fields_from(names, values), self.at_row(before, number)
                number += 1
            self.progress.lines = number

    def at_row(self, before: Callable[[], int], number: int) -> At:
        return At(self.origin, number + 1, partial(self.row_place, before, number))

    def row_place(self, before: Callable[[], int], number: int) -> str:
        return f"{self.name}, row {before() + number}"

    def place(self, line: int | None) -> str:
        return self.name if line is None else f"{self.name}, line {line}"

    def _check_is_text(self, head: bytes) -> None:
        """Refuses what would decode without an error, but to nonsense."""
        if head.startswith(LFS_POINTER):
            raise self._lfs_pointer()
        if head.startswith(codecs.BOM_UTF8) and not self.is_utf8:
            raise self.error(1, "this starts as UTF-8 text does. Leave encoding= out.")
        if b"\0" in head and "\0" not in (self.options.separator or ""):
            text = head.decode(self.options.encoding, "replace")
            # Text may hold a stray NUL. UTF-16 and arrays of numbers hold many.
            if text.count("\0") > max(1, len(text) // 20):
                raise self.undecodable(UnicodeError(), 1)

    def _unreadable(self, error: Exception, line: int | None) -> UserError:
        if isinstance(error, RemoteError):
            return UserError(str(error))
        with suppress(OSError):
            if self.path.read(0, len(LFS_POINTER)) == LFS_POINTER:
                return self._lfs_pointer()
        where = f" as text from line {line} on" if line else ""
        return UserError(
            printable(
                f"{self.name} cannot be read{where}: {first_line(error)}. If it is cut off or "
                "damaged, copy or download it again."
            )
        )

    def _lfs_pointer(self) -> UserError:
        return self.error(1, "this is a Git LFS pointer, not the data. Run `git lfs pull`.")


class _BlockStream(io.BufferedIOBase):
    """Blocks of bytes as a file, for `TextIOWrapper`. `lines` are those before the last read."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._block, self._last, self.lines = blocks, io.BytesIO(), b"", 0

    def readable(self) -> bool:
        return True

    def read1(self, size: int = -1) -> bytes:
        self.lines += count_lines(self._last)
        if not (piece := self._block.read(size)):
            self._block = io.BytesIO(next(self._blocks, b""))
            piece = self._block.read(size)
        self._last = piece
        return piece


def count_lines(block: bytes) -> int:
    """Faster than `bytes.count`, and lets other threads run."""
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))


def _blocks(stream: BinaryIO, size: int) -> Generator[bytes, None, None]:
    while block := stream.read(min(BLOCK_BYTES, size)):
        size -= len(block)
        yield block
