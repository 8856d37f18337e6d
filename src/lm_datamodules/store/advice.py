"""Telling the kernel how a mapped file will be read."""

import ctypes
import mmap
from typing import Any

import numpy as np


def expect_random_reads(array: Any) -> None:
    """Stop it from reading far around each row, which would mostly evict other rows."""
    if not hasattr(mmap, "MADV_RANDOM") or not isinstance(array, np.ndarray):
        return
    address = array.ctypes.data
    slack = address % mmap.PAGESIZE
    start, length = ctypes.c_void_p(address - slack), ctypes.c_size_t(array.nbytes + slack)
    ctypes.CDLL(None).madvise(start, length, mmap.MADV_RANDOM)
