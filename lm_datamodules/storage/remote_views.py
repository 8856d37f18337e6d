"""An object at a URL, seen as an array or as a file."""

import asyncio
import io
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError
from .base import Region
from .runtime import runtime

if TYPE_CHECKING:
    from .remote import RemoteFile

_LEAST_READ, _MOST_READ = 2**16, 2**23


class RemoteArray:
    """Slicing costs nothing. Once NumPy needs one slice, all of the thread's are sent for."""

    def __init__(self, file: "RemoteFile", region: Region) -> None:
        self.file, self.region, self.dtype = file, region, np.dtype(region.dtype)

    def __len__(self) -> int:
        return self.region.length

    def __getitem__(self, index: slice | int) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, int):
            return np.asarray(self[chosen : chosen + 1])[0]
        if not chosen:
            return np.empty(0, self.dtype)
        if chosen.step != 1:
            return np.asarray(self[min(chosen) : max(chosen) + 1])[:: chosen.step]
        return _Slice(self, chosen.start, chosen.stop)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self[:], dtype, copy=copy)

    async def fetch(self, start: int, stop: int) -> NDArray[Any]:
        first, last = (self.region.offset + at * self.dtype.itemsize for at in (start, stop))
        content = await self.file.fetch(first, last, predates_run=True)
        if (size := self.file.size()) < self.region.stop:
            raise UserError(
                f"{self.file} is cut short: {size:,} bytes of {self.region.stop:,}. Restore it."
            )
        # A copy, since the client's buffer may be many times the size of its content.
        values = np.frombuffer(content, self.dtype, stop - start)
        return values.copy() if values.nbytes < 2**20 else values


def part_of(array: Any, start: int, stop: int) -> Any:
    """A view of a view, which reads nothing yet."""
    if not isinstance(array, RemoteArray):
        return array[start:stop]
    offset = array.region.offset + start * array.dtype.itemsize
    return RemoteArray(array.file, array.region._replace(length=stop - start, offset=offset))


class _Slice:
    def __init__(self, array: RemoteArray, start: int, stop: int) -> None:
        self.array, self.start, self.stop, self.dtype = array, start, stop, array.dtype
        self.sent: tuple[Future[list[NDArray[Any]]], int, int] | None = None
        _unsent().append(self)

    def __len__(self) -> int:
        return self.stop - self.start

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if self.sent is None:
            slices = {self, *_unsent()}
            _unsent().clear()
            _send(slices)
        assert self.sent is not None
        request, number, at = self.sent
        return np.array(request.result()[number][at : at + len(self)], dtype, copy=copy)


def _unsent() -> list[_Slice]:
    slices: list[_Slice] = vars(runtime().local).setdefault("unsent", [])
    return slices


def _send(slices: set[_Slice]) -> None:
    """One request for each run of slices that touch or overlap."""
    runs: list[tuple[RemoteArray, int, int]] = []
    places = []
    for piece in sorted(slices, key=lambda piece: (id(piece.array), piece.start)):
        if runs and runs[-1][0] is piece.array and piece.start <= runs[-1][2]:
            runs[-1] = (piece.array, runs[-1][1], max(runs[-1][2], piece.stop))
        else:
            runs.append((piece.array, piece.start, piece.stop))
        places.append((piece, len(runs) - 1, piece.start - runs[-1][1]))
    for file in {array.file.access: array.file for array, _, _ in runs}.values():
        file.connect()
    request = runtime().start(_fetch_all(runs))
    for piece, number, at in places:
        piece.sent = request, number, at


async def _fetch_all(runs: list[tuple[RemoteArray, int, int]]) -> list[NDArray[Any]]:
    tasks = [asyncio.create_task(array.fetch(start, stop)) for array, start, stop in runs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class RemoteStream(io.RawIOBase):
    """Its requests grow for as long as it is read in order."""

    def __init__(self, file: "RemoteFile") -> None:
        self._file, self._size, self.name = file, file.size(), file.address
        self._position = self._held_from = 0
        self._held = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(f"{self._file} has no position {position}.")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        target, at = memoryview(buffer).cast("B"), self._position - self._held_from
        if not 0 <= at < len(self._held):
            ahead = 4 * at if at == len(self._held) else 0
            length = min(max(len(target), ahead, _LEAST_READ), _MOST_READ)
            self._held = memoryview(self._file.read(self._position, length))
            self._held_from, at = self._position, 0
        piece = self._held[at : at + len(target)]
        target[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)
