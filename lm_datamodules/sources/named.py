"""Long documents keep the name of their file, for the error if one cannot be encoded."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .base import BLOCK_BYTES, Block, LongText
from .remote import FilePath


@dataclass(frozen=True, kw_only=True)
class NamedText(LongText):
    path: FilePath


def naming_long_texts(blocks: Iterable[Block], path: FilePath) -> Iterator[Block]:
    for block in blocks:
        if isinstance(block, LongText):
            yield NamedText(block.chunks, block.opens, block.closes, path=path)
        elif max(map(len, filter(None, block)), default=0) <= BLOCK_BYTES:
            yield block
        else:
            for row in block:
                is_long = row and len(row) > BLOCK_BYTES and not row.isspace()
                yield NamedText([row].__iter__, path=path) if row and is_long else [row]
