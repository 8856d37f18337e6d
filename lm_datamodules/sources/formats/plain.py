"""Plain text: a file is one document, or several with a separator between them."""

import re
from collections.abc import Iterator
from functools import partial

from ..base import BLOCK_BYTES, MAX_RECORD_BYTES, Block, CutPoints, LongText, Records, text_records
from .text_file import TextFile

_SEARCH_BYTES = 2**16
_LINE_END = rb"(?:\r\n|\r(?!\n)|(?<!\r)\n)"


def divide(file: TextFile, parts: int, cut_points: CutPoints) -> list[int]:
    if not file.is_seekable:
        return []
    size = file.path.stat().st_size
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


def read(file: TextFile, start: int, stop: int | None) -> Iterator[Block]:
    if file.options.text_column != "text" and start == 0:
        raise file.error(
            None,
            f'plain text has no "{file.options.text_column}" column. Leave text_column= out or, if '
            "the file has rows, end its name in .jsonl or .csv.",
        )
    if file.options.separator is not None:
        yield from _separated(file, file.options.separator, start, stop)
    elif (
        file.is_seekable and (start, stop) == (0, None) and file.path.stat().st_size <= BLOCK_BYTES
    ):
        yield ["".join(file.text_blocks())]
    else:
        yield LongText(partial(file.text_blocks, start, stop), start == 0, stop is None)


def records(file: TextFile, start: int, stop: int | None) -> Records:
    def before() -> int:
        return sum(len(b) for b in read(file, 0, start) if isinstance(b, list)) if start else 0

    return text_records(read(file, start, stop), partial(file.row_place, before))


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
            lines += whole.count("\n", 0, len(whole) - len(rest))
            yield [document.strip("\n") for document in documents]
            pending, size, overlap, text = [rest], len(rest), "", rest
        if size > MAX_RECORD_BYTES:
            raise file.too_long(file.lines_before(start) + lines + 1)
        overlap = (overlap + text)[-len(separator) :]
    rest = "".join(pending)
    if not rest.endswith("\n"):
        # A closing separator may lack the file's final newline.
        rest = (rest + "\n").removesuffix(separator)
    if last := rest.strip("\n"):
        yield [last]
