"""What every back end provides. Its failures are `OSError`s, such as `FileNotFoundError`."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError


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
    def parent(self) -> Self:
        return replace(self, address=os.path.dirname(self.address))

    def with_name(self, name: str) -> Self:
        return self.parent / name

    def with_suffix(self, suffix: str) -> Self:
        return self.with_name(os.path.splitext(self.name)[0] + suffix)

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
    def walk(self) -> list[Self]:
        """Every file beneath this folder, in order. None, if it is no folder."""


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
