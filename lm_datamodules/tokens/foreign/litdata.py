"""litdata: `chunk-R-N.bin` holds a count of items, their offsets and the items.

`index.json` says what an item is.
"""

import re
import struct
from functools import lru_cache, partial
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...errors import UserError, first_line
from ...storage import Location, Region
from .token_file import Head, TokenFile, checked_ends, damaged

_NAME = re.compile(r"chunk-\d+-\d+(\.\w+)?\.bin")
_TORCH = {11: "u1", 12: "i1", 13: "i2", 14: "i2", 15: "i4", 16: "i4", 17: "i8", 18: "i8", 20: "u2"}
_NUMPY = dict(enumerate(("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")))
_DTYPES = {
    f"no_header_{library}:{code}": np.dtype(f"<{dtype}")
    for library, dtypes in (("tensor", _TORCH), ("numpy", _NUMPY))
    for code, dtype in dtypes.items()
}


class _Chunk(msgspec.Struct):
    filename: str
    # The number of ids. Only `TokensLoader` records it.
    dim: int | None = None


class _Config(msgspec.Struct):
    data_format: list[str]
    compression: Any = None
    encryption: Any = None


class _Index(msgspec.Struct):
    chunks: list[_Chunk]
    config: _Config


def is_litdata(head: Head) -> bool:
    """By its offsets or, since compression hides those, by its name."""
    named = _NAME.fullmatch(head.path.name)
    is_named = named and (named[1] or head.path.with_name("index.json").exists())
    return bool(is_named) or _offsets(head) is not None


def open_litdata(head: Head) -> TokenFile:
    index = head.path.with_name("index.json")
    if not index.exists():
        raise UserError(
            f"{head.path} is a litdata chunk, and the index.json that says what it holds is not "
            "beside it. Copy that file too."
        )
    config, counts = _read_index(index, *index.identity())
    if head.path.name not in counts:
        raise UserError(f"{head.path} is not listed in {index}. Leave it out, or restore its name.")
    count, dtype = counts[head.path.name], _DTYPES.get(",".join(config.data_format))
    if config.compression or config.encryption or count is None or dtype is None:
        raise UserError(
            f"{head.path} is a litdata chunk that cannot be read in place. Write it again from 1-D "
            "integer arrays with item_loader=TokensLoader(), and no compression or encryption."
        )
    offsets = _offsets(head)
    if offsets is None or offsets.stop + count * dtype.itemsize != head.size:
        raise damaged(head, f"its {head.size:,} bytes are not the {count:,} ids of {index.name}")
    tokens = Region(head.path, dtype.str, count, offsets.stop)
    shard = head.shard(tokens, partial(_item_ends, head, offsets, tokens), offsets.length - 1)
    return TokenFile(head, dtype.str, shard, f"litdata {dtype.name}")


def _offsets(head: Head) -> Region | None:
    """The first offset is where the offsets end, and the last is where the file does."""
    items, first = struct.unpack_from("<2I", head.content.ljust(8, b"\0"))
    offsets = Region(head.path, "<u4", items + 1, 4)
    fits = items and first == offsets.stop <= head.size and head.number(first - 4, 4) == head.size
    return offsets if fits else None


@lru_cache(maxsize=4)
def _read_index(path: Location, *identity: object) -> tuple[_Config, dict[str, int | None]]:
    """Read once for all its chunks, and again when it changes."""
    try:
        index = msgspec.json.decode(path.read(), type=_Index)
    except msgspec.DecodeError as error:
        raise damaged(Head.of(path), f"it is no litdata index ({first_line(error)})") from error
    return index.config, {chunk.filename: chunk.dim for chunk in index.chunks}


def _item_ends(head: Head, offsets: Region, tokens: Region) -> NDArray[Any]:
    ends = (offsets.whole()[1:].astype(np.int64) - tokens.offset) // np.dtype(tokens.dtype).itemsize
    return checked_ends(ends, tokens.length, head)
