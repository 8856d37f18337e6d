"""Which format a file is in: `.bin` and `.npy` each name several."""

import os
from typing import Any

import numpy as np

from ...errors import UserError
from ...sources.text_file import LFS_POINTER
from ...storage import Location
from . import headers
from .litdata import is_litdata, open_litdata
from .megatron import open_megatron
from .raw import open_raw
from .sidecars import open_datatrove, open_dolma
from .token_file import Head, TokenFile

SUFFIXES = (".bin", ".npy", ".ds")


def is_token_file(path: Location) -> bool:
    return path.name.endswith(SUFFIXES)


def open_token_file(path: Location, dtype: np.dtype[Any] | None) -> TokenFile | None:
    """None if it holds no tokens. `dtype` is the user's, which must fit what the file records."""
    try:
        file = _open(Head.of(path), dtype)
    except UserError:
        raise
    except OSError as error:
        raise UserError(
            f"{error.filename or path} cannot be read ({error.strerror}). Restore it, or leave "
            f"{path.name} out."
        ) from error
    if file is None or not file.shard.count:
        return None
    if dtype is not None and dtype.str[1:] != file.dtype[1:]:
        raise UserError(
            f'dtype="{dtype}" was passed, but {path} is recorded as {np.dtype(file.dtype).name}. '
            "Leave dtype= out."
        )
    return file


def _open(head: Head, dtype: np.dtype[Any] | None) -> TokenFile | None:
    suffix = os.path.splitext(head.path.name)[1]
    if head.content.startswith(LFS_POINTER):
        raise UserError(f"{head.path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if suffix == ".bin" and (index := head.sidecar(".idx")):
        return open_megatron(head, index)
    if suffix == ".ds":
        return open_datatrove(head, dtype) if head.size else None
    if head.content.startswith(headers.NPY_MAGIC):
        return headers.open_npy(head)
    if head.content.startswith(headers.LLMC_MAGICS):
        return headers.open_llmc(head)
    if head.content.startswith(headers.LITGPT_MAGIC):
        return headers.open_litgpt(head)
    if suffix == ".bin" and is_litdata(head):
        return open_litdata(head)
    if suffix not in SUFFIXES:
        raise UserError(
            f"{head.path} is not a token file that can be mapped. Pass uncompressed "
            f"{', '.join(SUFFIXES)} files or, for text, use TextFilesDM."
        )
    if sidecar := head.sidecar(".csv.gz"):
        return open_dolma(head, sidecar, dtype)
    return open_raw(head, dtype) if head.size else None
