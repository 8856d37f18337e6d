"""Ids with no header and no index, as nanoGPT writes them."""

import warnings
from typing import Any

import numpy as np

from ...errors import UserError
from ...reporting import printable
from ..shard import Region, Shard
from .token_file import Head, TokenFile
from .width import doubt_about


def open_raw(head: Head, dtype: np.dtype[Any] | None) -> TokenFile:
    if dtype is None:
        raise UserError(
            f"{head.path} does not record the type of its ids. Pass the one it was written with: "
            'usually dtype="uint16", as in nanoGPT, or "uint32" for over 65,536 tokens.'
        )
    count, left_over = divmod(head.size, dtype.itemsize)
    if left_over:
        raise UserError(
            f"{head.path} has {head.size:,} bytes, which is no whole number of {dtype} ids. Check "
            "dtype=, and that the file is complete."
        )
    if doubt := doubt_about(head, dtype):
        warnings.warn(printable(doubt), stacklevel=1)
    shard = Shard(str(head.path), count, Region(head.path, dtype.str, count))
    return TokenFile(head, dtype.str, shard, raw_kind(dtype))


def raw_kind(dtype: np.dtype[Any]) -> str:
    return f"headerless {dtype.name}"
