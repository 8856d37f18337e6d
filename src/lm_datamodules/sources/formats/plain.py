"""Plain text: a file is one document, or several with a separator between them."""

from collections.abc import Iterator
from functools import partial

from ..base import BLOCK_BYTES, MAX_RECORD_BYTES, Block, CutPoints, LongText
from .text_file import TextFile

_SEARCH_BYTES = 2**16


def divide(file: TextFile, parts: int, cut_points: CutPoints) -> list[int]:
    if not file.is_seekable or file.options.separator is not None or cut_points is None:
        return []
    size = file.path.stat().st_size
    places = []
    for near in range(size // parts, size - size // parts + 1, size // parts):
        window = next(file.byte_blocks(near, near + _SEARCH_BYTES))
        text = window.decode(errors="surrogateescape")
        # The first and last bytes may be pieces of characters.
        if cut := cut_points.search(text, 4, len(text) - 4):
            places.append(near + len(text[: cut.start()].encode(errors="surrogateescape")))
    return sorted(set(places))


def read(file: TextFile, start: int, stop: int | None) -> Iterator[Block]:
    if file.options.separator is not None:
        yield from _separated(file, file.options.separator)
    elif (
        file.is_seekable and (start, stop) == (0, None) and file.path.stat().st_size <= BLOCK_BYTES
    ):
        yield ["".join(file.text_blocks())]
    else:
        yield LongText(partial(file.text_blocks, start, stop), start == 0, stop is None)


def _separated(file: TextFile, separator: str) -> Iterator[Block]:
    separator = separator.replace("\r\n", "\n")
    pending: list[str] = []
    overlap = ""
    size = lines = 0
    for text in file.text_blocks():
        pending.append(text)
        size += len(text)
        if separator in overlap + text:
            whole = "".join(pending)
            *documents, rest = whole.split(separator)
            lines += whole.count("\n", 0, len(whole) - len(rest))
            yield [document.strip("\n") for document in documents]
            pending, size, overlap, text = [rest], len(rest), "", rest
        if size > MAX_RECORD_BYTES:
            raise file.too_long(lines + 1)
        overlap = (overlap + text)[-len(separator) :]
    if last := "".join(pending).strip("\n"):
        yield [last]
