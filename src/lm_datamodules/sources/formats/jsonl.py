"""JSON Lines: an object per line, of which only the text field matters."""

import codecs
import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgspec

from ..base import MAX_RECORD_BYTES, Block, CutPoints
from .text_file import TextFile


def divide(file: TextFile, parts: int, cut_points: CutPoints) -> list[int]:
    if not file.is_seekable:
        return []
    size = file.path.stat().st_size
    places = set()
    with file.path.open("rb") as stream:
        for index in range(1, parts):
            stream.seek(size * index // parts)
            if stream.readline(MAX_RECORD_BYTES).endswith(b"\n"):
                places.add(stream.tell())
    return sorted(places - {size})


def read(file: TextFile, start: int, stop: int | None) -> Iterator[Block]:
    column = file.options.text_column
    for lines, skipped in _whole_lines(file, start, stop):
        try:
            yield [row.text or "" for row in _decoder(column).decode_lines(lines)]
        except (ValueError, RecursionError):
            # msgspec is strict and names no line. Python's own parser settles the block.
            yield list(_read_slowly(file, lines, start, skipped))


@lru_cache
def _decoder(column: str) -> "msgspec.json.Decoder[Any]":
    row = msgspec.defstruct("Row", [("text", str | None)], rename={"text": column}, gc=False)  # type: ignore[list-item]
    return msgspec.json.Decoder(row)


def _whole_lines(file: TextFile, start: int, stop: int | None) -> Iterator[tuple[bytes, int]]:
    """Blocks of UTF-8 that end with a line, each with the number of lines before it."""
    if file.is_utf8:
        blocks = file.byte_blocks(start, stop)
    else:
        blocks = (text.encode() for text in file.text_blocks())
    pending: list[bytes | memoryview] = []
    size = lines = 0
    for index, block in enumerate(blocks):
        if index == start == 0:
            block = block.removeprefix(codecs.BOM_UTF8)
        end = block.rfind(b"\n") + 1
        if size + (block.find(b"\n") if end else len(block)) > MAX_RECORD_BYTES:
            raise file.too_long(file.lines_before(start) + lines + 1)
        if end:
            yield b"".join([*pending, memoryview(block)[:end]]), lines
            lines += block.count(b"\n")
            pending, size = [], 0
        pending.append(block[end:])
        size += len(block) - end
    yield b"".join(pending), lines


def _read_slowly(file: TextFile, lines: bytes, start: int, skipped: int) -> Iterator[str]:
    for number, line in enumerate(lines.splitlines(), skipped + 1):
        if not line.strip():
            continue
        try:
            yield _parse(file, line, number)
        except ValueError:
            # Counting the lines before this part costs a read of them, so only an error does it.
            yield _parse(file, line, number + file.lines_before(start))


def _parse(file: TextFile, line: bytes, number: int) -> str:
    try:
        record = json.loads(line.decode("utf-8-sig"))
    except UnicodeError as error:
        raise file.undecodable(error, number) from None
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise file.error(number, f"not valid JSON ({reason}). Fix or remove the line.") from None
    if record is None:
        return ""
    if not isinstance(record, dict):
        raise file.error(number, 'not a JSON object. Write each line as {"text": "..."}.')
    column = file.find_column(record, number)
    text = record[column]
    if not isinstance(text, str | None):
        raise file.error(
            number, f'"{column}" is of type {type(text).__name__}. Pass a text_column= of strings.'
        )
    try:
        (text or "").encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])[1:-1]
        raise file.error(number, f"{half} is half of a surrogate pair. Remove it.") from None
    return text or ""
