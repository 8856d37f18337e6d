"""The pages of a remote object that are on the local disk, each checked whenever it is read."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest as checksum_of

from .prefetch import expect_random_reads

PAGE = 4096
# The pages of one large read.
CHUNK = 2048


class Pages:
    """A sparse file: the object's bytes in their places, then a checksum for each page.

    A page counts only if it matches its checksum, which is 0 until it is written. So neither a
    reader's lock nor a flush is needed: what a kill or a power cut has torn is simply missing.
    """

    # How often this process has found damage.
    damage: ClassVar[int] = 0

    def __init__(self, path: Path, size: int) -> None:
        self.path, self.size, self._end = path, size, -(-size // PAGE) * PAGE
        # So that the right bytes in the wrong file or place do not match.
        self._salt = checksum_of(path.name.encode())
        with path.open("ab") as file:
            if file.tell() != (length := self._end + self._end // PAGE * 8):
                file.truncate(length)
        # Opened for writing, the map is a shared one, which sees what other processes add.
        with pa.memory_map(os.fspath(path), "r+") as file:
            whole = np.frombuffer(file.read_buffer(), np.uint8)
        self.address = expect_random_reads(whole[: self._end]).ctypes.data
        self._bytes, self._sums = whole.data, whole[self._end :].data.cast("Q")

    def read(self, start: int, stop: int) -> bytes | None:
        """None if any of these bytes is missing or damaged."""
        for page in range(start // PAGE, -(-stop // PAGE)):
            if not (expected := self._sums[page]):
                return None
            at = page * PAGE
            if checksum_of(self._bytes[at : at + PAGE]) ^ self._salt ^ page != expected:
                self._forget(page - page % CHUNK)
                return None
        return self._bytes[start:stop].tobytes()

    def missing(self, pages: range) -> range:
        """From the first of these that was never written to the last."""
        gaps = np.flatnonzero(np.asarray(self._sums[pages.start : pages.stop]) == 0)
        return pages[gaps[0] : gaps[-1] + 1] if len(gaps) else range(0)

    def write(self, first: int, content: Any) -> None:
        """Whole pages, but for the object's last. Not through the map: a full disk would crash."""
        view = memoryview(content)
        if short := -len(view) % PAGE:
            view = memoryview(bytes(view) + bytes(short))
        sums = [
            checksum_of(view[at : at + PAGE]) ^ self._salt ^ page
            for page, at in enumerate(range(0, len(view), PAGE), first)
        ]
        self._put(first * PAGE, view)
        self._put(self._end + 8 * first, np.array(sums, np.uint64).data)

    def _forget(self, first: int) -> None:
        """Damage is seldom one page, so the whole chunk is to be fetched again."""
        with suppress(OSError):
            self._put(self._end + 8 * first, bytes(self._sums[first : first + CHUNK].nbytes))
            Pages.damage += 1

    def _put(self, offset: int, content: Any) -> None:
        with self.path.open("r+b") as file:
            file.seek(offset)
            file.write(content)
