"""CSV and TSV: a header, then a document per row. Every field is text."""

import importlib.util
import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, islice
from typing import Any

from ..base import MAX_RECORD_BYTES, Block, CutPoints, in_blocks
from .columns import spellings_of
from .text_file import TextFile

_DELIMITERS = ",;\t"
# For a file of one column, whose commas are then text. Decoded text never holds a lone surrogate.
_NO_DELIMITER = "\udc00"


def divide(file: TextFile, parts: int, cut_points: CutPoints) -> list[int]:
    # Only reading from the start tells whether a line is inside a quoted field.
    return []


def read(file: TextFile, start: int, stop: int | None) -> Iterator[Block]:
    return in_blocks(text for (text,) in records(file, [None]))


def records(file: TextFile, columns: Sequence[str | None]) -> Iterator[tuple[str, ...]]:
    """None stands for the text column."""
    wanted = columns[0] or file.options.text_column
    rows = _rows(file, wanted)
    line, header = next(rows, (0, []))
    if not header:
        return
    if not spellings_of(wanted, header) and (later := _line_of_header(file, wanted)) > line:
        raise file.error(
            line, f"this is above the header on line {later}. Remove what is above it."
        )
    places = [header.index(file.find_column(header, line, column)) for column in columns]
    # Spreadsheets save empty columns on the right. Text under one has spilled from its neighbour.
    named = max(index for index, name in enumerate(header) if name.strip()) + 1
    for line, row in rows:
        if len(row) == len(header) and not any(row[named:]):
            yield tuple([row[place] for place in places])
        elif any(map(str.strip, row)):
            raise file.error(
                line,
                f"the header names {named} fields, but this row has {len(row)}. Put double quotes "
                "around text that holds the delimiter or a line break.",
            )


def _line_of_header(file: TextFile, wanted: str) -> int:
    """For the error about a title. 0 if no early line names the column."""
    for number, text in enumerate(islice(_lines(file), 20), 1):
        if spellings_of(wanted, re.split(f'[{_DELIMITERS}"]', text)):
            return number
    return 0


def _rows(file: TextFile, wanted: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with its first line."""
    lines = _lines(file)
    numbered = enumerate(lines, 1)
    first, header = next(((n, text) for n, text in numbered if text.strip(" \t\n,;")), (1, ""))
    line = first
    try:
        reader = _csv().reader(chain([header], lines), strict=True, **_dialect(header, wanted))
        for row in reader:
            if len(row) > 1 or (row and row[0].strip()):
                yield line, row
            line = first + reader.line_num
    except _csv().Error as error:
        if "field limit" in str(error):
            raise file.too_long(line) from None
        raise file.error(
            line,
            "a quoted field does not end at a closing quote. Put double quotes around the whole "
            'text and write each quote inside it twice (""), or copy a cut-off file again.',
        ) from None


def _dialect(header: str, wanted: str) -> dict[str, Any]:
    """The delimiter that finds the wanted column, and then the most columns."""
    splits: dict[str, list[str]] = {
        mark: next(_csv().reader([header], delimiter=mark), []) for mark in _DELIMITERS
    }
    mark = max(splits, key=lambda m: (bool(spellings_of(wanted, splits[m])), len(splits[m])))
    others = splits[mark][1:]
    return {
        "delimiter": mark if others else _NO_DELIMITER,
        "skipinitialspace": bool(others) and all(name.startswith(" ") for name in others),
    }


def _lines(file: TextFile) -> Iterator[str]:
    pending: list[str] = []
    size = count = 0
    for text in file.text_blocks():
        *whole, rest = text.split("\n")
        if whole:
            whole[0] = "".join([*pending, whole[0]])
            yield from (line + "\n" for line in whole)
            pending, size, count = [], 0, count + len(whole)
        pending.append(rest)
        size += len(rest)
        if size > MAX_RECORD_BYTES:
            raise file.too_long(count + 1)
    yield "".join(pending)


@cache
def _csv() -> Any:
    """Our own instance of Python's parser: its limit on a field's size is set per instance."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_RECORD_BYTES)
    return module
