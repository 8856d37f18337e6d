"""A file with the user's reading options: its bytes, its text, and errors that point into it."""

import codecs
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from ...errors import UserError
from ...reporting import printable
from ..base import BLOCK_BYTES, MAX_RECORD_BYTES

_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}


@dataclass(frozen=True)
class TextOptions:
    text_column: str = "text"
    separator: str | None = None
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        if self.separator == "":
            raise UserError('separator="" is empty. Pass the text between documents, or None.')
        try:
            "".encode(self.encoding)
        except LookupError:
            raise UserError(
                f'encoding={self.encoding!r} is not known. Pass a codec such as "cp1252".'
            ) from None


def format_suffix(path: Path) -> str:
    """The extension that names the format: ".jsonl" for `A.JSONL.gz`."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in _COMPRESSIONS else suffix


@dataclass(frozen=True)
class TextFile:
    path: Path
    options: TextOptions

    @property
    def is_utf8(self) -> bool:
        return codecs.lookup(self.options.encoding).name in ("utf-8", "utf-8-sig")

    @property
    def is_seekable(self) -> bool:
        """Whether reading can start at any byte that begins a character."""
        return self.is_utf8 and self.path.suffix.lower() not in _COMPRESSIONS

    def byte_blocks(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        compression = _COMPRESSIONS.get(self.path.suffix.lower())
        with pa.input_stream(self.path, compression=compression) as stream:
            if start:
                stream.seek(start)
            while block := stream.read(min(BLOCK_BYTES, stop - start if stop else BLOCK_BYTES)):
                start += len(block)
                yield block

    def text_blocks(self, start: int = 0, stop: int | None = None) -> Iterator[str]:
        """The text with no BOM, and with every line ending in a newline alone."""
        codec = codecs.getincrementaldecoder("utf-8" if self.is_utf8 else self.options.encoding)()
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        lines = 0
        at_start = start == 0
        for block in _then_empty(self.byte_blocks(start, stop)):
            try:
                text = newlines.decode(codec.decode(block, final=not block), final=not block)
            except UnicodeError as error:
                raise self.undecodable(error, self.lines_before(start) + lines + 1) from None
            lines += text.count("\n")
            yield text.removeprefix("\ufeff") if at_start else text
            at_start = False

    def lines_before(self, offset: int) -> int:
        return sum(block.count(b"\n") for block in self.byte_blocks(0, offset)) if offset else 0

    def error(self, line: int | None, problem: str) -> UserError:
        place = self.path if line is None else f"{self.path}, line {line}"
        return UserError(printable(f"{place}: {problem}"))

    def undecodable(self, error: UnicodeError, first_line: int) -> UserError:
        if isinstance(error, UnicodeDecodeError):
            first_line += error.object.count(b"\n", 0, error.start)
        return self.error(
            first_line,
            f"this is not {self.options.encoding} text. Pass the file's encoding, such as "
            'encoding="cp1252" or encoding="utf-16".',
        )

    def too_long(self, line: int) -> UserError:
        return self.error(
            line,
            f"a record is longer than the limit of {MAX_RECORD_BYTES // 2**20} MiB. Split it, or "
            "save it as a plain text file of its own, which may be of any size.",
        )

    def find_column(self, names: Iterable[str], line: int | None) -> str:
        """The text column as the file spells it, which may be in another case."""
        wanted, names = self.options.text_column, list(names)
        if wanted in names:
            return wanted
        alike = [name for name in names if name.strip().casefold() == wanted.casefold()]
        if len(alike) == 1:
            return alike[0]
        found = ", ".join(f'"{name[:40]}"' for name in names[:10]) or "none"
        guess = next(iter(alike or names), "...")[:40]
        raise self.error(line, f'no "{wanted}" field (found: {found}). Pass text_column="{guess}".')


def _then_empty(blocks: Iterator[bytes]) -> Iterator[bytes]:
    yield from blocks
    yield b""
