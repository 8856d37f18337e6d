"""Readers of the formats that are text: plain text, JSON Lines, JSON, CSV and TSV.

Each format has the three functions of a `formats.Format`.
"""

import codecs
import importlib.util
import io
import json
import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache, partial
from itertools import chain, islice, repeat
from typing import Any

import ijson
import msgspec
import numpy as np

from ..errors import UserError, first_line
from ..reporting import log
from .base import (
    BLOCK_BYTES,
    MAX_RECORD_BYTES,
    At,
    Block,
    CutPoints,
    LongText,
    Place,
    Records,
    Rows,
    checked,
    in_blocks,
    text_records,
)
from .columns import fields_from, find_column, spellings_of, wrong_type
from .text_file import TextFile, count_lines, suffixes_of

# Two objects in a row, or a lone one with a "text" field.
_JSON_LINES = re.compile(r'\s*\{(?= *").*(\}[ \t]*\n\s*\{|"text" *:)')
_SEARCH_BYTES = 2**16
_LINE_END = rb"(?:\r\n|\r(?!\n)|(?<!\r)\n)"


def divide_plain(file: TextFile, parts: int, cut_points: CutPoints) -> list[int]:
    if not file.is_seekable:
        return []
    size = file.path.size()
    places = set()
    for near in (size * index // parts for index in range(1, parts)):
        window = next(file.byte_blocks(near, near + BLOCK_BYTES), b"")
        if file.options.separator is None:
            cut = _cut_in_document(window[:_SEARCH_BYTES], cut_points)
        else:
            cut = _cut_after_separator(window, file.options.separator)
        if cut:
            places.add(near + cut)
    return sorted(places)


def _cut_in_document(window: bytes, cut_points: CutPoints) -> int | None:
    text = window.decode(errors="surrogateescape")
    # The first and last bytes may be pieces of characters.
    cut = cut_points and cut_points.search(text, 4, len(text) - 4)
    return len(text[: cut.start()].encode(errors="surrogateescape")) if cut else None


def _cut_after_separator(window: bytes, separator: str) -> int | None:
    """Reading from the start splits at every separator that no earlier one overlaps."""
    mark = _with_newlines(separator.encode())
    # Enough bytes to hold an earlier separator, even one whose line ends are CRLF.
    context = 2 * len(mark)
    pattern = re.compile(_LINE_END.join(map(re.escape, mark.split(b"\n"))))
    for found in pattern.finditer(window, context):
        text = _with_newlines(window[found.start() - context : found.end()])
        is_first = text.find(mark, len(text) - 2 * len(mark) + 1) == len(text) - len(mark)
        if is_first and found.end() < len(window):
            return found.end()
    return None


def _with_newlines(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def read_plain(file: TextFile, start: int, stop: int | None) -> Iterator[Block]:
    if file.options.text_column != "text" and start == 0:
        raise file.error(
            None,
            f'plain text has no "{file.options.text_column}" column. Leave text_column= out or, if '
            "the file has rows, end its name in .jsonl or .csv, as in a.jsonl.zst.",
        )
    if file.options.separator is not None:
        yield from _separated(file, file.options.separator, start, stop)
    elif file.is_seekable and (start, stop) == (0, None) and file.path.size() <= BLOCK_BYTES:
        yield Rows(["".join(_document(file, start, stop))], file.origin, [1])
    else:
        yield LongText(partial(_document, file, start, stop), start == 0, stop is None, file.origin)


def records_plain(file: TextFile, start: int, stop: int | None) -> Records:
    def before() -> int:
        return (
            sum(len(b) for b in read_plain(file, 0, start) if isinstance(b, list)) if start else 0
        )

    return text_records(read_plain(file, start, stop), partial(file.row_place, before))


def _document(file: TextFile, start: int, stop: int | None) -> Iterator[str]:
    for index, text in enumerate(file.text_blocks(start, stop)):
        if index == start == 0 and _JSON_LINES.match(text):
            raise file.error(
                None,
                "this is named as plain text, but starts as JSON Lines does. To read its records, "
                'end its name in .jsonl. To train on its lines, pass separator="\\n".',
            )
        yield text


def _separated(file: TextFile, separator: str, start: int, stop: int | None) -> Iterator[Block]:
    separator = _with_newlines(separator.encode()).decode()
    pending: list[str] = []
    overlap = ""
    size = lines = 0
    for text in file.text_blocks(start, stop):
        pending.append(text)
        size += len(text)
        if separator in overlap + text:
            whole = "".join(pending)
            *documents, rest = whole.split(separator)
            firsts, lines = _first_lines(documents, separator, lines)
            file.progress.lines = lines
            yield Rows([document.strip("\n") for document in documents], file.origin, firsts)
            pending, size, overlap, text = [rest], len(rest), "", rest
        if size > MAX_RECORD_BYTES:
            raise file.too_long(file.lines_before(start) + lines + 1)
        overlap = (overlap + text)[-len(separator) :]
    rest = "".join(pending)
    if not rest.endswith("\n"):
        # A closing separator may lack the file's final newline.
        rest = (rest + "\n").removesuffix(separator)
    if last := rest.strip("\n"):
        yield Rows([last], file.origin, _first_lines([rest], separator, lines)[0])


def _first_lines(documents: list[str], separator: str, before: int) -> tuple[Sequence[int], int]:
    """The line on which each one's text starts, and the lines that are passed after them all."""
    if separator == "\n":
        return range(before + 1, before + len(documents) + 1), before + len(documents)
    counts = np.fromiter(map(str.count, documents, repeat("\n")), int) + separator.count("\n")
    blank = [len(text) - len(text.lstrip("\n")) for text in documents]
    return (before + 1 + counts.cumsum() - counts + blank).tolist(), before + int(counts.sum())


def divide_jsonl(file: TextFile, parts: int, cut_points: CutPoints) -> list[int]:
    if not file.is_seekable:
        return []
    size = file.path.size()
    places = set()
    with file.path.stream() as raw, io.BufferedReader(raw) as stream:  # type: ignore[type-var]
        for index in range(1, parts):
            stream.seek(size * index // parts)
            if stream.readline(MAX_RECORD_BYTES).endswith(b"\n"):
                places.add(stream.tell())
    return sorted(places - {size})


def read_jsonl(file: TextFile, start: int, stop: int | None) -> Iterator[Block]:
    column = wanted = file.options.text_column
    # A record that has both spellings means the exact one.
    exact = json.dumps(wanted, ensure_ascii=False).encode()
    for lines, skipped in _whole_lines(file, start, stop):
        if column != wanted and exact in lines:
            column = wanted
        try:
            texts = [row.text or "" for row in _decoder(column).decode_lines(lines)]
            numbers: Sequence[int] = range(skipped + 1, file.progress.lines + 1)
            if len(numbers) != len(texts):
                numbers = [*_lines_of_values(lines, skipped + 1)]
        except (msgspec.DecodeError, ValueError, RecursionError):
            # msgspec is strict and names no line. Python's own parser settles the block.
            try:
                texts, numbers, column = _read_slowly(file, lines, skipped)
            except UserError:
                # Counting the lines before this part costs a read of them, so only an error does.
                _read_slowly(file, lines, skipped + file.lines_before(start))
                raise
        yield Rows(texts, file.origin, numbers)


def _lines_of_values(lines: bytes, number: int) -> Iterator[int]:
    """Where each starts, in a block that has blank lines or the like, and starts on that line."""
    newline, start, stop = b"\n" if b"\n" in lines else b"\r", 0, 0
    for value in msgspec.json.Decoder(msgspec.Raw).decode_lines(lines):
        earlier, start = start, lines.index(b"{", stop)
        number, stop = number + lines.count(newline, earlier, start), start + len(value)
        yield number


def records_jsonl(file: TextFile, start: int, stop: int | None) -> Records:
    def place_of(line: int) -> str:
        return file.place(file.lines_before(start) + line)

    for lines, skipped in _whole_lines(file, start, stop):
        try:
            parsed = list(_parse(file, lines, skipped))
        except UserError:
            parsed = list(_parse(file, lines, skipped + file.lines_before(start)))
        for value, line in parsed:
            if value is not None:
                place = At(file.origin, line, partial(place_of, line))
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
            file.progress.lines = lines + (count := count_lines(block))
            yield b"".join([*pending, memoryview(block)[:end]]), lines
            lines += count
            pending, size = [], 0
        pending.append(block[end:])
        size += len(block) - end
    file.progress.lines = lines
    yield b"".join(pending), lines


def _read_slowly(file: TextFile, lines: bytes, skipped: int) -> tuple[list[str], list[int], str]:
    """The texts, their lines, and the text field as the last record spells it."""
    texts, numbers, column = [], [], file.options.text_column
    for record, line in _parse(file, lines, skipped):
        texts.append(_text_of(file, record, partial(file.place, line)))
        numbers.append(line)
        if record is not None:
            column = file.find_column(record, line)
    return texts, numbers, column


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


def divide_json(file: TextFile, parts: int, cut_points: CutPoints) -> list[int]:
    return divide_jsonl(file, parts, cut_points) if _is_lines(file) else []


def read_json(file: TextFile, start: int, stop: int | None) -> Iterator[Block]:
    """JSON Lines under another name, an array of records or strings, or indented objects."""
    if start or _is_lines(file):
        return read_jsonl(file, start, stop)
    return in_blocks(
        (
            checked(value, at) if isinstance(value, str) else _text_of(file, value, at),
            at.file,
            at.line,
        )
        for value, at in _json_values(file)
    )


def records_json(file: TextFile, start: int, stop: int | None) -> Records:
    if start or _is_lines(file):
        return records_jsonl(file, start, stop)
    return (
        ({"text": value} if isinstance(value, str) else as_record(value, place), place)
        for value, place in _json_values(file)
        if value is not None
    )


def _start_of(file: TextFile) -> str:
    return next(filter(None, map(str.lstrip, file.text_blocks())), "")


def _is_lines(file: TextFile) -> bool:
    first, newline, _ = _start_of(file).partition("\n")
    return not first or (first.startswith("{") and (not newline or first.rstrip().endswith("}")))


def _json_values(file: TextFile) -> Iterator[tuple[object, At]]:
    """Each member of the array, or each value at the top level, with its row."""
    is_array, values = _start_of(file).startswith("["), ijson.sendable_list()
    # The C back end turns half a surrogate pair into "?", and refuses integers past 64 bits.
    parser = ijson.get_backend("python").items_coro(
        values, "item" if is_array else "", multiple_values=not is_array, use_float=True
    )
    row = held = 0
    for text in chain(file.text_blocks(), [""]):
        try:
            parser.send(text.encode()) if text else parser.close()
        except (ijson.JSONError, ValueError) as error:
            raise UserError(
                f"{file.row_place(int, row + len(values))}: not valid JSON "
                f"({first_line(error):.200}). Fix it or, if it is cut off, copy it again."
            ) from None
        if (held := 0 if values else held + len(text)) > MAX_RECORD_BYTES:
            raise file.too_long(None)
        for value in values:
            yield value, file.at_row(int, row)
            row += 1
        values.clear()


def _text_of(file: TextFile, record: object, place: Place) -> str:
    if record is None:
        return ""
    fields = as_record(record, place)
    name = find_column(file.options.text_column, fields, place())
    if not isinstance(value := fields[name], str | None):
        raise UserError(f"{place()}: {wrong_type(name, type(value).__name__)}")
    return checked(value or "", place)


def as_record(value: object, place: Place) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError(
            f'{place()}: not a JSON object. Write each record as {{"text": "..."}}, or a '
            'conversation as {"messages": [...]}.'
        )
    return value


_HEADER_FIRST = "The first row must name the columns: remove a title above it, or add a header"
_DELIMITERS = ",;\t"
# For a file of one column, whose commas are then text. Decoded text never holds a lone surrogate.
_NO_DELIMITER = "\udc00"


def read_csv(file: TextFile, start: int, stop: int | None) -> Iterator[Block]:
    """CSV or TSV: a header, then a document per row. Every field is text."""
    rows = _table(file)
    line, header = next(rows, (0, []))
    if header:
        if not spellings_of(file.options.text_column, header):
            _check_for_a_title(file, line)
        try:
            at = header.index(file.find_column(fields_from(header, [None] * len(header)), line))
        except UserError as error:
            raise UserError(f"{error} {_HEADER_FIRST}.") from None
        yield from in_blocks((row[at], file.origin, line) for line, row in rows)


def _check_for_a_title(file: TextFile, line: int) -> None:
    for later, text in islice(enumerate(file.lines(), 1), line, 20):
        if spellings_of(file.options.text_column, re.split(f'[{_DELIMITERS}"]', text)):
            raise file.error(line, f"this is above the header on line {later}. Remove it.")


def records_csv(file: TextFile, start: int, stop: int | None) -> Records:
    rows = _table(file)
    header = next(rows, (0, []))[1]
    # Spreadsheets save empty rows as delimiters alone.
    return (
        (fields_from(header, row), At(file.origin, n, partial(file.place, n)))
        for n, row in rows
        if any(row)
    )


def _table(file: TextFile) -> Iterator[tuple[int, list[str]]]:
    """The header, and then each row in the order of its columns, with their lines."""
    rows = _rows(file)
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
                has_repeated = True
                log.info("%s: skips rows that repeat its header, as line %d does.", file.name, line)
        elif any(map(str.strip, row)):
            fix = "Put double quotes around text that holds the delimiter or a line break"
            if file.quoting is False:
                fix += ", and leave quoting=False out"
            else:
                fix += f" or, if quotes in this file are ordinary text, {_without_quoting(file)}"
            if named == 1:
                fix += f". {_HEADER_FIRST}"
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


def _rows(file: TextFile) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with its first line."""
    lines = file.lines()
    numbered = enumerate(lines, 1)
    first, header = next(((n, text) for n, text in numbered if text.strip(" \t\n,;")), (1, ""))
    line = first
    try:
        dialect = _dialect(header, file.options.text_column, file.quoting is not False)
        delimiter = dialect["delimiter"]
        is_tsv = delimiter == "\t" or (
            delimiter == _NO_DELIMITER and suffixes_of(file.path.name).format == ".tsv"
        )
        watch = _QuoteWatch(header, delimiter, is_tsv) if file.quoting is None else None
        lines = chain([header], lines)
        reader = _csv().reader(watch.over(lines) if watch else lines, strict=True, **dialect)
        for row in reader:
            if watch and watch.has_joined_rows(row, line):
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
            raise file.error(
                watch.doubtful_line,
                "the quotes here may enclose a field, or be "
                "part of its text. Pass quoting=True to drop them, or quoting=False to keep them.",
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


class _QuoteWatch:
    """Compares each parsed row with its lines. Many programs write TSV with no quoting at all."""

    def __init__(self, header: str, delimiter: str, is_tsv: bool) -> None:
        self._delimiter = delimiter
        self._is_tsv = is_tsv
        self._lines: list[str] = []
        # Whether the file has shown that its writer quotes fields.
        self._is_proven = header.startswith('"') or f'{delimiter}"' in header
        # The first row to lose quotes that may be text, unless the file has shown otherwise.
        self.doubtful_line = 0

    def over(self, lines: Iterator[str]) -> Iterator[str]:
        for line in lines:
            self._lines.append(line)
            yield line

    def has_joined_rows(self, row: list[str], line: int) -> bool:
        """Whether the lines that gave `row` are as likely to be a row each."""
        lines, self._lines = self._lines, []
        if self._is_proven or not any('"' in text for text in lines):
            return False
        unquoted = [text.rstrip("\n").split(self._delimiter) for text in lines if text.strip()]
        if unquoted == [row]:
            return False
        fits = all(len(fields) == len(row) for fields in unquoted)
        # Code that is indented with tabs is no run of rows, where the row has a first field.
        is_indented = bool(row[0]) and any(text.startswith("\t") for text in lines[1:])
        if fits and len(unquoted) > 1 and len(row) > 1 and not is_indented:
            # Prose has commas but few tabs, so CSV takes more: a column of numbers.
            columns = zip(*unquoted, strict=True)
            return self._is_tsv or any(all(map(str.isdigit, column)) for column in columns)
        if self._is_tsv and len(unquoted) > 1 and all(_is_numbered(fields) for fields in unquoted):
            # A stray tab in one of the rows proves nothing about the quotes.
            return True
        if not fits or any('"' in value for value in row if _doubled(value) in lines[0]):
            self._is_proven, self.doubtful_line = True, 0
        elif self._is_tsv and not is_indented:
            self.doubtful_line = self.doubtful_line or line
        return False


def _is_numbered(fields: list[str]) -> bool:
    return len(fields) > 1 and fields[0].isdigit()


def _doubled(value: str) -> str:
    return '"' + value.replace('"', '""') + '"'
