"""CSV and TSV: a header, then a document per row. Every field is text."""

import importlib.util
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain, islice
from typing import Any

from ...errors import UserError
from ..base import MAX_RECORD_BYTES, Block, CutPoints, Records, in_blocks
from ..turns import TURNS
from .columns import NUMBER, USUAL_NAMES, fields_from, listed, spellings_of
from .compression import suffixes_of
from .quoting import QuoteWatch
from .text_file import TextFile

_DELIMITERS = ",;\t"
# A header of records names one of these, whichever of them is wanted.
_COLUMNS = (*TURNS, "instruction", "prompt")
_NAME = re.compile(r"[\w .-]{0,40}")
_SENTENCE = re.compile(r"\S \S+ \S+ \S| \S+[.!?]$")
# For a file of one column, whose commas are then text. Decoded text never holds a lone surrogate.
_NO_DELIMITER = "\udc00"


@dataclass
class Survey:
    """What a pass over a file finds, besides its text."""

    # Whether a row that version 0.1.0 took is now left out or refused.
    is_read_anew: bool = False
    # For the user, each to follow the name of a DataModule.
    doubts: list[str] = field(default_factory=list)
    # Why it cannot be told how the file is meant.
    ambiguity: str | None = None


def divide(file: TextFile, parts: int, cut_points: CutPoints) -> list[int]:
    # Only reading from the start tells whether a line is inside a quoted field.
    return []


def read(file: TextFile, start: int, stop: int | None) -> Iterator[Block]:
    check_header(file)
    rows = _table(file, Survey())
    line, header = next(rows, (0, []))
    if header:
        example: list[str] = []
        if not spellings_of(file.options.text_column, header):
            with suppress(UserError):
                example = next(rows, (0, []))[1]
        fields = fields_from(header, [*example, *[None] * len(header)])
        at = header.index(file.find_column(fields, line))
        yield from in_blocks(row[at] for _, row in rows)


def records(file: TextFile, start: int, stop: int | None) -> Records:
    if file.is_own:
        _check_for_a_title(file)
    rows = _table(file, Survey())
    header = next(rows, (0, []))[1]
    # Spreadsheets save empty rows as delimiters alone.
    return ((fields_from(header, row), partial(file.place, n)) for n, row in rows if any(row))


def survey(file: TextFile) -> Survey:
    found = Survey()
    has_numbers = has_words = False
    # A fault is for the reading to report, if it gets that far.
    with suppress(UserError):
        rows = _table(file, found)
        header = next(rows, (0, []))[1]
        places = [header.index(name) for name in spellings_of(file.options.text_column, header)]
        for text in (row[at] for _, row in rows for at in places):
            if text and not has_words:
                has_numbers, has_words = True, not NUMBER.fullmatch(text[:100])
    if has_numbers and not has_words:
        found.doubts.append(
            f'finds only numbers in the "{file.options.text_column}" column of {file.name}.'
        )
    return found


def _table(file: TextFile, found: Survey) -> Iterator[tuple[int, list[str]]]:
    """The header, and then each row in the order of its columns, with their lines."""
    rows = _rows(file, file.options.text_column, found)
    line, header = next(rows, (0, []))
    if not header:
        return
    yield line, header
    # Spreadsheets save empty columns on the right. Text under one has spilled from its neighbour.
    named = max((index for index, name in enumerate(header) if name.strip()), default=0) + 1
    names, longest = _as_names(header), max(map(len, header)) + 4
    order: list[int] = []
    has_repeated = False
    for line, row in rows:
        if len(row) == len(header) and not any(row[named:]):
            is_like_a_name = file.is_own and max(map(len, row)) <= longest
            if not is_like_a_name or sorted(again := _as_names(row)) != sorted(names):
                yield line, [row[at] for at in order] if order else row
                continue
            # Files were joined, and the next may have its columns in another order.
            order = [] if again == names else [again.index(name) for name in names]
            if not has_repeated:
                has_repeated = found.is_read_anew = True
                found.doubts.append(
                    f"skips rows of {file.name} that repeat its header, as line {line} does."
                )
        elif any(map(str.strip, row)):
            fix = "Put double quotes around text that holds the delimiter or a line break"
            if file.quoting is False:
                fix += ", and leave quoting=False out"
            else:
                fix += f" or, if quotes in this file are ordinary text, {_without_quoting(file)}"
            raise file.error(
                line, f"the header names {named} fields, but this row has {len(row)}. {fix}."
            )


def _without_quoting(file: TextFile) -> str:
    return "pass quoting=False" if file.is_own else "read it with TextFilesDM and quoting=False"


def _as_names(row: list[str]) -> list[str]:
    """A joined file brings its BOM, which hides the quotes after it from the parser."""
    names = [row[0][1:].strip('"') if row[0].startswith("\ufeff") else row[0], *row[1:]]
    # Alone in a row, "Text" is more likely a document.
    return [name.strip().casefold() for name in names] if len(names) > 1 else names


def check_header(file: TextFile) -> None:
    """Names the cause if the text column is missing because the first row is no header."""
    wanted = file.options.text_column
    line, header = next(_rows(file, wanted, Survey()), (0, []))
    if not header or spellings_of(wanted, header):
        return
    if (later := _line_of_header(file, wanted)) > line:
        raise _above_header(file, line, later)
    if any(spellings_of(name, header) for name in USUAL_NAMES):
        return
    if any(NUMBER.fullmatch(name[:100]) or _SENTENCE.search(name[:200]) for name in header):
        raise file.error(
            line,
            f'no "{wanted}" field (found: {listed(header)}). This looks like a row of data, not a '
            f'header. Add a first line that names each column, with "{wanted}" among them.',
        )


def _check_for_a_title(file: TextFile) -> None:
    """Any columns may be wanted, so a title must be a lone cell above a row of known names."""
    wanted = (file.options.text_column, *_COLUMNS)
    line, header = next(_rows(file, wanted[0], Survey()), (0, []))
    if sum(bool(name.strip()) for name in header) != 1:
        return
    if any(spellings_of(name, header) for name in (*wanted, *USUAL_NAMES)):
        return
    for number, text in islice(enumerate(file.lines(MAX_RECORD_BYTES), 1), line, 20):
        cells = [cell.strip(' "\n') for cell in re.split(f"[{_DELIMITERS}]", text)]
        if all(map(_NAME.fullmatch, cells)) and any(spellings_of(name, cells) for name in wanted):
            raise _above_header(file, line, number)


def _above_header(file: TextFile, line: int, later: int) -> UserError:
    return file.error(line, f"this is above the header on line {later}. Remove what is above it.")


def _line_of_header(file: TextFile, wanted: str) -> int:
    """For the error about a title. 0 if no early line names the column."""
    for number, text in enumerate(islice(file.lines(MAX_RECORD_BYTES), 20), 1):
        if spellings_of(wanted, re.split(f'[{_DELIMITERS}"]', text)):
            return number
    return 0


def _rows(file: TextFile, wanted: str, found: Survey) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with its first line."""
    lines = file.lines(MAX_RECORD_BYTES)
    numbered = enumerate(lines, 1)
    first, header = next(((n, text) for n, text in numbered if text.strip(" \t\n,;")), (1, ""))
    line = first
    try:
        dialect = _dialect(header, wanted, file.quoting is not False)
        delimiter = dialect["delimiter"]
        is_tsv = delimiter == "\t" or (
            delimiter == _NO_DELIMITER and suffixes_of(file.path).format == ".tsv"
        )
        watch = QuoteWatch(header, delimiter, is_tsv) if file.quoting is None else None
        lines = chain([header], lines)
        reader = _csv().reader(watch.over(lines) if watch else lines, strict=True, **dialect)
        for row in reader:
            if watch and watch.has_joined_rows(row, line):
                found.is_read_anew = True
                raise file.error(
                    line,
                    f"a quote opens here and closes on line {first + reader.line_num - 1}, but "
                    "each of these lines also looks like a row. Pass quoting=False if quotes in "
                    "this file are ordinary text, or quoting=True if the lines are one field.",
                )
            if len(row) > 1 or (row and row[0].strip()):
                yield line, row
            line = first + reader.line_num
        if watch and watch.doubtful_line:
            found.ambiguity = (
                f"{file.place(watch.doubtful_line)}: the quotes here may enclose a field, or be "
                "part of its text. Pass quoting=True to drop them, or quoting=False to keep them."
            )
    except _csv().Error as error:
        if "field limit" in str(error):
            raise file.too_long(line) from None
        raise file.error(
            line,
            "a quoted field does not end at a closing quote. If quotes in this file are ordinary "
            f"text, {_without_quoting(file)}. Otherwise put double quotes around the whole "
            'text and write each quote inside it twice (""), or copy a cut-off file again.',
        ) from None


def _dialect(header: str, wanted: str, has_quotes: bool) -> dict[str, Any]:
    """The delimiter that finds the wanted column, and then the most columns."""
    quoting = _csv().QUOTE_MINIMAL if has_quotes else _csv().QUOTE_NONE
    splits: dict[str, list[str]] = {
        mark: next(_csv().reader([header], delimiter=mark, quoting=quoting), [])
        for mark in _DELIMITERS
    }
    mark = max(splits, key=lambda m: (bool(spellings_of(wanted, splits[m])), len(splits[m])))
    others = splits[mark][1:]
    return {
        "quoting": quoting,
        "delimiter": mark if others else _NO_DELIMITER,
        "skipinitialspace": bool(others) and all(name.startswith(" ") for name in others),
    }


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
