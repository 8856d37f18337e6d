"""NumPy's own format."""

import io
import math
import struct
from functools import lru_cache, partial
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from ...errors import UserError, first_line
from ..shard import Region, Shard
from .token_file import Head, TokenFile, damaged

MAGIC = b"\x93NUMPY"


def open_npy(head: Head) -> TokenFile:
    try:
        length_format = "<8xH" if head.content[6:7] == b"\x01" else "<8xI"
        offset = struct.calcsize(length_format) + struct.unpack_from(length_format, head.content)[0]
        header = head.content[:offset] if offset <= len(head.content) else head.read(0, offset)
        shape, is_fortran, dtype = _parse(header)
    except (ValueError, SyntaxError, TokenError, struct.error) as error:
        raise damaged(head, f"its header cannot be read ({first_line(error)})") from error
    if dtype.kind not in "iu" or len(shape) not in (1, 2):
        raise UserError(
            f"{head.path} holds {dtype} values of shape {shape}, which are not token ids. Save "
            "integers in one or two dimensions, or leave the file out."
        )
    region = Region(head.path, dtype.str, math.prod(shape), offset)
    if region.stop != head.size:
        raise damaged(head, f"it has {head.size:,} bytes, and its header says {region.stop:,}")
    tokens = partial(_row_by_row, region, shape) if is_fortran else region
    note = "2-D arrays are read row after row as one stream, with any padding that they hold."
    shard = Shard(str(head.path), region.count, tokens)
    return TokenFile(head, dtype.str, shard, "NumPy", note=note if len(shape) == 2 else None)


@lru_cache(maxsize=8)
def _parse(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Cached, since shards of one size have one header, and parsing is most of opening them."""
    file = io.BytesIO(header)
    major, _ = npy_format.read_magic(file)
    if major not in (1, 2, 3):
        raise ValueError(f"unknown version {major}")
    # Version 3 differs from 2 only in how field names are encoded.
    read = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
    return read(file)


def _row_by_row(region: Region, shape: tuple[int, ...]) -> Any:
    """Slicing this copies only the slice, where flattening would copy the file."""
    return region().reshape(shape, order="F").flat
