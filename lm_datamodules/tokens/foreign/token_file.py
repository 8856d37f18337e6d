"""What every format's reader is given, and what it gives back."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from ...errors import UserError
from ...storage import Location, Region
from ..shard import Shard

T = TypeVar("T")
U = TypeVar("U")

HEAD_BYTES = 1024
_FILES_AT_ONCE = 64


def at_once(function: Callable[[T], U], items: Iterable[T], where: Location) -> list[U]:
    """`map`, on threads if the calls wait for a network."""
    if not where.is_remote:
        return list(map(function, items))
    with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
        return list(threads.map(function, items))


class Head(NamedTuple):
    """A file's size and first bytes."""

    path: Location
    size: int
    content: bytes

    @classmethod
    def of(cls, path: Location) -> Self:
        return cls(path, path.size(), path.read(0, HEAD_BYTES))

    def number(self, offset: int, length: int) -> int:
        return int.from_bytes(self.path.read(offset, length), "little")

    def sidecar(self, suffix: str) -> "Head | None":
        """The file of the same stem with that suffix, if there is one."""
        return Head.of(path) if (path := self.path.with_suffix(suffix)).exists() else None

    def shard(
        self, ids: Region, ends: Callable[[], Any] | None = None, documents: int | None = None
    ) -> Shard:
        """The `ids` that the rest of this file holds."""
        if ids.length < 0 or ids.stop != self.size:
            raise damaged(self, f"it has {self.size:,} bytes, and its header says {ids.stop:,}")
        return Shard(str(self.path), ids.length, ids.view, ends, documents)


@dataclass(frozen=True)
class TokenFile:
    """A file of tokens, with what its header and sidecars record."""

    head: Head
    dtype: str
    shard: Shard
    # The files of one corpus agree on this, and on the tokenizer if they name one.
    kind: str
    tokenizer: str | None = None
    # For the fingerprint: the sidecars to sample, and a checksum of one that cannot be sampled.
    sidecars: tuple[Head, ...] = ()
    checksum: bytes = b""
    # Something about how it is read that the user should know.
    note: str | None = None


def parse_dtype(dtype: Any) -> np.dtype[Any]:
    """`dtype=` as NumPy or torch names it."""
    try:
        is_torch = str(dtype).startswith("torch.")
        parsed: np.dtype[Any] = np.dtype(str(dtype).removeprefix("torch.") if is_torch else dtype)
        if parsed.kind in "iu":
            return parsed
    except (TypeError, ValueError):
        pass
    raise UserError(f'dtype={dtype!r} is not valid. Pass an integer type, such as "uint16".')


def unsigned(item_size: int, given: np.dtype[Any] | None) -> np.dtype[Any]:
    """For a format that records only the size of an id."""
    is_possible = given is not None and given.itemsize == item_size
    return np.dtype(given if is_possible else f"<u{item_size}")


def item_size_of(head: Head, tokens: int, index: Head) -> int:
    """The size of an id, from the number of them that a sidecar records."""
    if head.size not in (tokens, 2 * tokens, 4 * tokens, 8 * tokens) or not tokens:
        raise damaged(head, f"{head.size:,} bytes are not the {tokens:,} ids of {index.path.name}")
    return head.size // tokens


def checked_ends(ends: NDArray[Any], count: int, index: Head) -> NDArray[Any]:
    if not len(ends) or ends[0] < 0 or ends[-1] != count or (ends[1:] < ends[:-1]).any():
        raise damaged(index, f"its documents do not run in order through the {count:,} tokens")
    return ends


def damaged(head: Head, cause: str) -> UserError:
    return UserError(f"{head.path} is damaged: {cause}. Copy or write it again.")
