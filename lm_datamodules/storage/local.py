"""The back end for a file system, whose arrays are memory maps."""

import mmap
import os
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..errors import UserError
from .base import Location, Region


class LocalFile(Location):
    def read_ranges(self, ranges: Iterable[tuple[int, int]]) -> list[bytes]:
        pieces = []
        with self.stream() as file:
            for start, length in ranges:
                file.seek(start)
                pieces.append(file.read(length))
        return pieces

    def stream(self) -> BinaryIO:
        return open(self.address, "rb", buffering=0)

    def array(self, region: Region) -> Any:
        # Unlike Python's, this map outlives its descriptor, so open files are no limit.
        with pa.memory_map(self.address) as file:
            content = file.read_buffer()
        if content.size < region.stop:
            raise UserError(
                f"{self} is cut short: {content.size:,} bytes of {region.stop:,}. Restore the "
                "file or, if it is in the cache, start the run again to rebuild it."
            )
        return np.frombuffer(content, region.dtype, region.length, region.offset)

    @contextmanager
    def write(self, *, overwrite: bool = True) -> Iterator[BinaryIO]:
        draft = Path(f"{self}.{uuid.uuid4().hex}.tmp")
        try:
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            (os.replace if overwrite else _create)(draft, self.address)
        finally:
            draft.unlink(missing_ok=True)

    def exists(self) -> bool:
        # A dangling link is a file that is missing, not one that was never written.
        return os.path.lexists(self.address)

    def size(self) -> int:
        return os.path.getsize(self.address)

    def identity(self) -> list[str | int]:
        """Tools can set a file's modification time back, but not its ctime."""
        stat = os.stat(self.address)
        # An edit in the same tick of the file system's clock would go unseen: let that tick pass.
        tick = 2.0 if stat.st_ctime_ns % 10**9 == 0 else 0.02
        if 0 < (wait := stat.st_ctime + tick - time.time()) <= tick:
            time.sleep(wait)
            stat = os.stat(self.address)
        return [self.address, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]

    def names(self) -> list[str]:
        return os.listdir(self.address)

    def walk(self) -> list[Self]:
        tree = os.walk(self.address)
        paths = (os.path.join(folder, name) for folder, _, names in tree for name in names)
        return [type(self)(path) for path in sorted(paths)]


def _create(draft: Path, address: str) -> None:
    """Give `draft` a name that no file has."""
    try:
        os.link(draft, address)
    except OSError:
        if os.path.lexists(address):
            raise FileExistsError(f"{address} exists already.") from None
        # exFAT and mounted buckets have no hard links.
        os.replace(draft, address)


def off_heap(array: NDArray[Any]) -> NDArray[Any]:
    """The same values in a nameless file, which the kernel need not keep in memory."""
    if array.nbytes > mmap.PAGESIZE:
        with suppress(OSError), tempfile.NamedTemporaryFile() as file:
            file.write(np.ascontiguousarray(array).data)
            file.flush()
            return Region(LocalFile(file.name), array.dtype.str, len(array)).whole()
    return array
