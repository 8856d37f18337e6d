"""JSON Lines: an object per line."""

import codecs
import json
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import msgspec

from ...errors import UserError
from ..base import MAX_RECORD_BYTES, Block, CutPoints, Records
from .json_values import as_record, text_of
from .text_file import TextFile, count_lines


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
    column = wanted = file.options.text_column
    # A record that has both spellings means the exact one.
    exact = json.dumps(wanted, ensure_ascii=False).encode()
    for lines, skipped in _whole_lines(file, start, stop):
        if column != wanted and exact in lines:
            column = wanted
        try:
            texts = [row.text or "" for row in _decoder(column).decode_lines(lines)]
        except (msgspec.DecodeError, ValueError, RecursionError):
            # msgspec is strict and names no line. Python's own parser settles the block.
            try:
                texts, column = _read_slowly(file, lines, skipped)
            except UserError:
                # Counting the lines before this part costs a read of them, so only an error does.
                texts, column = _read_slowly(file, lines, skipped + file.lines_before(start))
        yield texts


def records(file: TextFile, start: int, stop: int | None) -> Records:
    def place_of(line: int) -> str:
        return file.place(file.lines_before(start) + line)

    for lines, skipped in _whole_lines(file, start, stop):
        try:
            parsed = list(_parse(file, lines, skipped))
        except UserError:
            parsed = list(_parse(file, lines, skipped + file.lines_before(start)))
        for value, line in parsed:
            if value is not None:
                place = partial(place_of, line)
                yield as_record(value, place), place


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
            lines += count_lines(block)
            pending, size = [], 0
        pending.append(block[end:])
        size += len(block) - end
    yield b"".join(pending), lines


def _read_slowly(file: TextFile, lines: bytes, skipped: int) -> tuple[list[str], str]:
    """The texts, and the text field as the last record spells it."""
    texts, column = [], file.options.text_column
    for record, line in _parse(file, lines, skipped):
        texts.append(text_of(file, record, line))
        if record is not None:
            column = file.find_column(record, line)
    return texts, column


def _parse(file: TextFile, lines: bytes, skipped: int) -> Iterator[tuple[Any, int]]:
    for number, line in enumerate(lines.splitlines(), skipped + 1):
        if not line or line.isspace():
            continue
        try:
            yield _loads(line), number
        except UnicodeError as error:
            raise file.undecodable(error, number) from None
        except (ValueError, RecursionError) as error:
            problem = f"not valid JSON ({getattr(error, 'msg', error)}). Fix or remove the line."
            if line.strip() in (b"[", b"{"):
                problem = "this starts a value of several lines. Give the file the extension .json."
            raise file.error(number, problem) from None


def _loads(line: bytes) -> Any:
    try:
        return msgspec.json.decode(line)
    except (msgspec.DecodeError, ValueError):
        return json.loads(line.decode("utf-8-sig"))
