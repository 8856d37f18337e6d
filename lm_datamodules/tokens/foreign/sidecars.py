"""Ids with no header, which files beside them describe: Dolma's and datatrove's."""

import csv
import gzip
import zlib
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import first_line
from ...storage import Region
from ..shard import Shard
from .raw import open_raw
from .token_file import Head, TokenFile, checked_ends, damaged, item_size_of, unsigned

_ROWS_READ_AT_OPENING = 64
# The checksum and length of the content. The start of a gzip file holds a name and a date.
_GZIP_TRAILER_BYTES = 8


def open_dolma(head: Head, sidecar: Head, given: np.dtype[Any] | None) -> TokenFile | None:
    """`X.csv.gz` has a row per document. None for the zeros of a worker that got no text."""
    ends = _read_ends(sidecar, _ROWS_READ_AT_OPENING)
    if not len(ends):
        return None
    is_whole = len(ends) < _ROWS_READ_AT_OPENING
    item_size = None if is_whole else _item_size_by_end_token(head, ends)
    item_size = item_size or item_size_of(head, int(_read_ends(sidecar)[-1]), sidecar)
    dtype = unsigned(item_size, given)
    count = head.size // item_size
    tokens, documents = Region(head.path, dtype.str, count), len(ends) if is_whole else None
    shard = Shard(str(head.path), count, tokens.view, partial(_ends, sidecar, count), documents)
    trailer = sidecar.path.read(max(0, sidecar.size - _GZIP_TRAILER_BYTES))
    return TokenFile(head, dtype.str, shard, f"headerless {dtype.name}", checksum=trailer)


def _item_size_by_end_token(head: Head, ends: NDArray[np.int64]) -> int | None:
    """The one size at which these documents all end in one id, if there is such a size.

    The last row would settle it too, but only decompressing the whole sidecar reaches that.
    """
    sizes = []
    for size in (2, 4):
        if head.size % size == 0 and ends.min() > 0 and ends.max() <= head.size // size:
            last_ids = head.path.read_ranges((size * (end - 1), size) for end in ends.tolist())
            # Zeros at even ends alone prove nothing: they may be the upper halves of wider ids.
            if (any(last_ids[0]) or (ends % 2).any()) and len(set(last_ids)) == 1:
                sizes.append(size)
    return sizes[0] if len(sizes) == 1 else None


def _ends(sidecar: Head, count: int) -> NDArray[np.int64]:
    return checked_ends(_read_ends(sidecar), count, sidecar)


def _read_ends(sidecar: Head, limit: int | None = None) -> NDArray[np.int64]:
    try:
        # Only digits are wanted, and Latin-1 decodes whatever the other columns hold.
        with sidecar.path.stream() as packed:
            file = gzip.open(packed, "rt", encoding="latin-1", newline="")  # noqa: SIM115
            rows = islice(filter(None, csv.reader(file)), limit)
            return np.fromiter((int(row[1]) for row in rows), np.int64)
    except (OSError, EOFError, ValueError, IndexError, csv.Error, zlib.error) as error:
        cause = f'it is not gzipped rows of "start,end" ({first_line(error)})'
        raise damaged(sidecar, cause) from error


def open_datatrove(head: Head, dtype: np.dtype[Any] | None) -> TokenFile:
    index, metadata, loss = (head.sidecar(f".ds.{end}") for end in ("index", "metadata", "loss"))
    tokenizer, item_size = _read_metadata(head, metadata) if metadata else (None, None)
    if index:
        if not index.size or index.size % 8:
            raise damaged(index, f"{index.size:,} bytes are no list of document ends")
        indexed = item_size_of(head, index.number(index.size - 8, 8), index)
        if item_size not in (None, indexed):
            raise damaged(index, f"it implies {indexed}-byte ids, and the metadata {item_size}")
        item_size = indexed
    file = open_raw(head, unsigned(item_size, dtype) if item_size else dtype)
    shard = file.shard
    if index:
        ends = Region(index.path, "<u8", index.size // 8)
        shard = replace(shard, ends=ends.whole, documents=ends.length)
    if loss:
        if loss.size != shard.count:
            raise damaged(loss, f"it has {loss.size:,} bytes for {shard.count:,} tokens")
        shard = replace(shard, loss_mask=Region(loss.path, "u1", loss.size).view)
    kind = f"datatrove {np.dtype(file.dtype).name}"
    return TokenFile(head, file.dtype, shard, kind, tokenizer, tuple(filter(None, (index, loss))))


def _read_metadata(head: Head, metadata: Head) -> tuple[str, int]:
    """The tokenizer's name and the size of an id."""
    try:
        first, second, *_ = metadata.content.decode().splitlines()
        name, size = first.rsplit("|", 1) if "|" in first else (first, "2")
        item_size, count = int(size), int(second)
    except ValueError as error:
        raise damaged(metadata, "it does not give a tokenizer and then a token count") from error
    if item_size_of(head, count, metadata) != item_size:
        raise damaged(head, f"its metadata says {count:,} ids of {item_size} bytes")
    return name.removesuffix(f"|{size}"), item_size
