"""Prefetching: by the kernel for memory maps, and on threads for anything else."""

import ctypes
import mmap
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import cache
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

_RANGES_A_CALL = 1024


def expect_random_reads(array: Any) -> Any:
    """Stop the kernel from reading far around each slice, which would mostly evict others."""
    if hasattr(mmap, "MADV_RANDOM") and isinstance(array, np.ndarray):
        _advise(_from_page_starts([array.ctypes.data], [array.nbytes]), mmap.MADV_RANDOM)
    return array


def expect_reads(addresses: list[int], sizes: list[int], maps: object) -> None:
    """Have the kernel fetch these ranges of `maps`, all at once, and do not wait."""
    if not hasattr(mmap, "MADV_WILLNEED"):
        return
    ranges = _from_page_starts(addresses, sizes)
    if _advise_together(ranges[:1]):
        # Asking takes as long as making the batches does. The thread keeps the maps alive.
        threading.Thread(target=_advise_together, args=(ranges[1:], maps), daemon=True).start()
    else:
        _advise(ranges, mmap.MADV_WILLNEED)


def blocks_read() -> int:
    """From any disk, by this process. Faults count too, for file systems that have no blocks."""
    if sys.platform == "win32":
        return 0
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock + usage.ru_majflt


def _from_page_starts(addresses: list[int], sizes: list[int]) -> NDArray[np.uintp]:
    """An address and a size in each row, as in an array of `iovec`."""
    starts = np.array(addresses, np.uintp)
    slack = starts % mmap.PAGESIZE
    return np.column_stack([starts - slack, np.array(sizes, np.uintp) + slack])


def _advise(ranges: NDArray[np.uintp], advice: int) -> None:
    for address, size in ranges.tolist():
        _libc().madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice)


def _advise_together(ranges: NDArray[np.uintp], maps: object = None) -> bool:
    """Many ranges a call, which leaves the interpreter free. False where that is not allowed."""
    try:
        call, process = _libc().process_madvise, os.pidfd_open(os.getpid())
    except (AttributeError, OSError):
        return False
    results = [
        call(process, part.ctypes, ctypes.c_size_t(len(part)), mmap.MADV_WILLNEED, 0)
        for part in np.split(ranges, range(_RANGES_A_CALL, len(ranges), _RANGES_A_CALL))
    ]
    os.close(process)
    return -1 not in results


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


T = TypeVar("T")
R = TypeVar("R")


class ReadAhead(Iterator[R]):
    """`map(read, items)`, with the next `depth` reads always under way."""

    def __init__(self, read: Callable[[T], R], items: Iterable[T], depth: int) -> None:
        self._coming = (_start(read, item) for item in items)
        self._started = deque(islice(self._coming, depth))

    def __next__(self) -> R:
        if not self._started:
            raise StopIteration
        result = self._started.popleft().result()
        self._started.extend(islice(self._coming, 1))
        return result


def _start(read: Callable[[T], R], item: T) -> Future[R]:
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(read(item))
        except BaseException as error:
            future.set_exception(error)

    # A pool's threads would keep the program from ending while a server is slow.
    threading.Thread(target=run, daemon=True).start()
    return future
