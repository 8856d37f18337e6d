"""OLMo and Dolma: ids with no header, and `X.csv.gz` with a row for each document."""

import csv
import gzip
import zlib
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import first_line
from ..shard import Region, Shard
from .raw import raw_kind
from .token_file import Head, TokenFile, checked_ends, damaged, item_size_of, unsigned

_ROWS_READ_AT_OPENING = 64
# The checksum and length of the content. The start of a gzip file holds a name and a date.
_GZIP_TRAILER_BYTES = 8


def open_dolma(head: Head, sidecar: Head, given: np.dtype[Any] | None) -> TokenFile | None:
    """None for the file of a worker that got no text, which is all zeros and no tokens."""
    ends = _read_ends(sidecar, _ROWS_READ_AT_OPENING)
    if not len(ends):
        return None
    is_whole = len(ends) < _ROWS_READ_AT_OPENING
    item_size = None if is_whole else _item_size_by_end_token(head, ends)
    if item_size is None:
        item_size = item_size_of(
            head, int((ends if is_whole else _read_ends(sidecar))[-1]), sidecar
        )
    dtype = unsigned(item_size, given)
    count = head.size // item_size
    shard = Shard(
        str(head.path),
        count,
        Region(head.path, dtype.str, count),
        partial(_document_ends, sidecar, count),
        len(ends) if is_whole else None,
    )
    trailer = sidecar.read(sidecar.size - _GZIP_TRAILER_BYTES, _GZIP_TRAILER_BYTES)
    return TokenFile(head, dtype.str, shard, raw_kind(dtype), checksum=trailer)


def _item_size_by_end_token(head: Head, ends: NDArray[np.int64]) -> int | None:
    """The one size at which these documents all end in one id, if there is such a size.

    The last row would settle it too, but only decompressing the whole sidecar reaches that.
    """
    content = Region(head.path, "u1", head.size)()
    sizes = []
    for size in (2, 4):
        if head.size % size == 0 and ends.min() > 0 and ends.max() <= head.size // size:
            last_ids = content.view(f"<u{size}")[ends - 1]
            # Zeros at even ends alone prove nothing: they may be the upper halves of wider ids.
            if (last_ids[0] or (ends % 2).any()) and (last_ids == last_ids[0]).all():
                sizes.append(size)
    return sizes[0] if len(sizes) == 1 else None


def _document_ends(sidecar: Head, count: int) -> NDArray[np.int64]:
    return checked_ends(_read_ends(sidecar), count, sidecar)


def _read_ends(sidecar: Head, limit: int | None = None) -> NDArray[np.int64]:
    try:
        # Only digits are wanted, and Latin-1 decodes whatever the other columns hold.
        with gzip.open(sidecar.path, "rt", encoding="latin-1", newline="") as file:
            rows = islice(filter(None, csv.reader(file)), limit)
            return np.fromiter((int(row[1]) for row in rows), np.int64)
    except (OSError, EOFError, ValueError, IndexError, csv.Error, zlib.error) as error:
        cause = f'it is not gzipped rows of "start,end" ({first_line(error)})'
        raise damaged(sidecar, cause) from error
