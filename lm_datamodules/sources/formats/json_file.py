"""A .json file: JSON Lines under another name, an array of records, or indented objects."""

import json
import re
from collections.abc import Iterator
from functools import partial

from ..base import MAX_RECORD_BYTES, Block, CutPoints, Records, checked, in_blocks
from . import jsonl
from .json_values import as_record, text_of
from .text_file import TextFile

_NOT_SPACE = re.compile(r"[^ \t\n]")
_DECODER = json.JSONDecoder()
# A value that is merely incomplete fails within this many characters of the end.
_LONGEST_TOKEN = 16


def divide(file: TextFile, parts: int, cut_points: CutPoints) -> list[int]:
    return jsonl.divide(file, parts, cut_points) if _is_lines(file) else []


def read(file: TextFile, start: int, stop: int | None) -> Iterator[Block]:
    if start or _is_lines(file):
        return jsonl.read(file, start, stop)
    return in_blocks(
        checked(value, partial(file.place, n))
        if isinstance(value, str)
        else text_of(file, value, n)
        for value, n in _values(file)
    )


def records(file: TextFile, start: int, stop: int | None) -> Records:
    if start or _is_lines(file):
        yield from jsonl.records(file, start, stop)
        return
    for value, line in _values(file):
        if value is not None:
            place = partial(file.place, line)
            yield {"text": value} if isinstance(value, str) else as_record(value, place), place


def _is_lines(file: TextFile) -> bool:
    first, newline, _ = next(file.text_blocks()).lstrip().partition("\n")
    return first.startswith("{") and (not newline or first.rstrip().endswith("}"))


def _values(file: TextFile) -> Iterator[tuple[object, int]]:
    """Each member of the array, or each value at the top level, with its line."""
    cursor = _Cursor(file)
    if not cursor.take("["):
        while cursor.peek():
            if cursor.peek() != "{":
                raise cursor.invalid("Expecting an object or an array")
            yield cursor.value()
        return
    if not cursor.take("]"):
        yield cursor.value()
        while cursor.take(","):
            yield cursor.value()
        if not cursor.take("]"):
            raise cursor.invalid("Expecting ',' or ']'")
    if cursor.peek():
        raise cursor.invalid("Extra data after the array")


class _Cursor:
    """A place in the file, holding little more than one value's text."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._blocks = file.text_blocks()
        self._text = ""
        self._at = 0
        self._line = 1

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def take(self, mark: str) -> bool:
        is_next = self.peek() == mark
        self._at += is_next
        return is_next

    def value(self) -> tuple[object, int]:
        self.peek()
        line = self._line
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_near_end = error.pos > len(self._text) - _LONGEST_TOKEN
                if (is_near_end or error.msg.startswith("Unterminated")) and self._read_more():
                    continue
                self._move(error.pos)
                raise self.invalid(error.msg) from None
            except (ValueError, RecursionError) as error:
                raise self.invalid(str(error)) from None
            self._move(end)
            return value, line

    def invalid(self, reason: str) -> Exception:
        return self._file.error(
            self._line, f"not valid JSON ({reason}). Fix it or, if it is cut off, copy it again."
        )

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Doubles the text in hand, so that a long value is parsed only a few times."""
        held = len(self._text) - self._at
        if held > MAX_RECORD_BYTES:
            raise self._file.too_long(self._line)
        more, size = [], 0
        for text in self._blocks:
            more.append(text)
            size += len(text)
            if size > min(held, MAX_RECORD_BYTES - held):
                break
        if size:
            self._text, self._at = "".join([self._text[self._at :], *more]), 0
        return size > 0
