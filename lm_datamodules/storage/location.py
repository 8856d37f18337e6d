"""A file or folder anywhere, and its back end for a file system. Failures are `OSError`s."""

import glob
import mmap
import os
import tempfile
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..errors import UserError

# Marks a folder as a cache, which backups and `Location.find` pass over.
CACHE_TAG = "CACHEDIR.TAG"


@dataclass(frozen=True)
class Location(ABC):
    """A file or a folder. It holds no connection, so it can be sent to any process."""

    address: str
    is_remote: ClassVar[bool] = False

    def __str__(self) -> str:
        return self.address

    def __truediv__(self, name: str) -> Self:
        return replace(self, address=os.path.join(self.address, name))

    @property
    def name(self) -> str:
        return os.path.basename(self.address)

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.name)[1]

    @property
    def parts(self) -> list[str]:
        return self.address.replace(os.sep, "/").split("/")

    @property
    def parent(self) -> Self:
        return replace(self, address=os.path.dirname(self.address))

    def with_name(self, name: str) -> Self:
        return self.parent / name

    def with_suffix(self, suffix: str) -> Self:
        return self.with_name(os.path.splitext(self.name)[0] + suffix)

    def resolve(self) -> Self:
        """The same file without links, so that two names for it compare equal."""
        return self

    def arrow_file(self, *, mapped: bool = False) -> pa.NativeFile:
        """A stream for Arrow's readers: a memory map, if that is wanted and possible."""
        return pa.PythonFile(self.stream(), "r")

    def read(self, start: int = 0, length: int = -1) -> bytes:
        return self.read_ranges([(start, length)])[0]

    @abstractmethod
    def read_ranges(self, ranges: Iterable[tuple[int, int]]) -> list[bytes]:
        """Each `(start, length)`, or what the file has of it. A length of -1 reads to the end."""

    @abstractmethod
    def stream(self) -> BinaryIO: ...

    @abstractmethod
    def array(self, region: "Region") -> Any:
        """A view to slice. A slice may be still on its way until NumPy is given it."""

    @abstractmethod
    def write(self, *, overwrite: bool = True) -> AbstractContextManager[BinaryIO]:
        """The file appears whole or not at all. `FileExistsError` if it may not replace one."""

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def identity(self) -> list[str | int]:
        """Plain values that change with any edit, found without reading the file."""

    @abstractmethod
    def names(self) -> list[str]:
        """What this folder holds."""

    @abstractmethod
    def find(self, wanted: Callable[["Location"], bool]) -> list[Self] | None:
        """The files that this path or glob names, and the `wanted` ones in the folders it names.

        Folders are searched at any depth, without hidden files. None if nothing matches.
        """


def make_cache_folder(folder: Path) -> None:
    if not (folder / CACHE_TAG).exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / CACHE_TAG).write_text("Signature: 8a477f597d28d172789f06886806bc55\n")


def is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


class Region(NamedTuple):
    """An array in a file. It pickles as its address, never as its content."""

    path: Location
    dtype: str
    length: int
    offset: int = 0

    @property
    def stop(self) -> int:
        return self.offset + self.length * np.dtype(self.dtype).itemsize

    def view(self) -> Any:
        try:
            return self.path.array(self) if self.length else np.empty(0, self.dtype)
        except OSError as error:
            raise UserError(
                f"{self.path} cannot be opened. If it was moved or removed, start the run again."
            ) from error

    def whole(self) -> NDArray[Any]:
        return np.asarray(self.view()[:])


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

    def arrow_file(self, *, mapped: bool = False) -> pa.NativeFile:
        return (pa.memory_map if mapped else pa.OSFile)(os.fsencode(self.address))

    def resolve(self) -> Self:
        return type(self)(os.path.realpath(self.address))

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

    def find(self, wanted: Callable[[Location], bool]) -> list[Self] | None:
        is_there = os.path.exists(self.address)
        matches = [self.address] if is_there else glob.glob(self.address, recursive=True)
        paths = {path for match in matches for path in _files_at(os.path.normpath(match), wanted)}
        return [*map(type(self), paths)] if matches else None


def _files_at(path: str, wanted: Callable[[Location], bool]) -> Iterator[str]:
    if not os.path.isdir(path):
        if not os.path.isfile(path):
            raise UserError(f"{path} is a broken link, a pipe or a device. Replace it with a file.")
        yield path
        return
    with os.scandir(path) as entries:
        children = [entry for entry in entries if not is_hidden(entry.name)]
    if all(entry.name != CACHE_TAG for entry in children):
        for entry in children:
            if entry.is_dir() or wanted(LocalFile(entry.path)):
                yield from [entry.path] if entry.is_file() else _files_at(entry.path, wanted)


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
