"""What every format's reader is given, and what it gives back."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ...errors import UserError
from ..shard import Shard

HEAD_BYTES = 1024


class Head(NamedTuple):
    """A file's size and first bytes."""

    path: Path
    size: int
    content: bytes

    @classmethod
    def of(cls, path: Path) -> Self:
        with open(path, "rb", buffering=0) as file:
            return cls(path, os.fstat(file.fileno()).st_size, file.read(HEAD_BYTES))

    def read(self, offset: int, length: int) -> bytes:
        with open(self.path, "rb", buffering=0) as file:
            file.seek(offset)
            return file.read(length)

    def number(self, offset: int, length: int) -> int:
        return int.from_bytes(self.read(offset, length), "little")

    def sidecar(self, suffix: str) -> "Head | None":
        """The file of the same stem with that suffix, if there is one."""
        name = os.path.splitext(self.path)[0] + suffix
        # A dangling link is a file that is missing, not one that was never written.
        return Head.of(Path(name)) if os.path.lexists(name) else None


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


def item_size_of(head: Head, tokens: int, sidecar: Head) -> int:
    """The size of an id, from the number of them that a sidecar records."""
    if head.size not in (tokens, 2 * tokens, 4 * tokens, 8 * tokens) or not tokens:
        raise damaged(
            head, f"{head.size:,} bytes are not the {tokens:,} ids of {sidecar.path.name}"
        )
    return head.size // tokens


def checked_ends(ends: NDArray[Any], count: int, index: Head) -> NDArray[Any]:
    if not len(ends) or ends[0] < 0 or ends[-1] != count or (ends[1:] < ends[:-1]).any():
        raise damaged(index, f"its documents do not run in order through the {count:,} tokens")
    return ends


def damaged(head: Head, cause: str) -> UserError:
    return UserError(f"{head.path} is damaged: {cause}. Copy or write it again.")
