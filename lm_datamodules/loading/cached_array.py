"""An array that takes long to compute, kept in the cache."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..cache import build_lock, digest_of
from ..errors import UserError
from ..storage import Location, Region, locate
from ..tokens import TokenStore
from ..tokens.checks import Check, failing, hash_of, note_as_intact

# A file of format 1 has no checksum, and so is computed again.
FORMAT_VERSION = 2
_HEADER_BYTES, _CHECKSUM_BYTES = 16, 8

Compute = Callable[[], NDArray[np.int64]]


class CachedArray:
    """An int64 array, mapped from the cache. It pickles as its path."""

    def __init__(self, key: object, cache: Path, compute: Compute, folder: str = "plans") -> None:
        file = locate(path := cache / folder / f"{digest_of(key)}.bin")
        checks = [check_of(file)]
        if failing(checks, path, cache):
            with suppress(UserError, OSError), build_lock(path):
                if failing(checks, path, cache):
                    _write(file, compute())
                    note_as_intact(checks, path, cache)
        self._region: Region | None = None
        if not failing(checks, path, cache):
            count = (file.size() - _HEADER_BYTES - _CHECKSUM_BYTES) // 8
            self._region = Region(file, "<i8", count, _HEADER_BYTES)
        else:
            # In a cache that cannot be written to, the array stays in memory.
            self.values = compute()

    @classmethod
    def of(
        cls, name: str, store: TokenStore, width: int, cache: Path, compute: Compute
    ) -> "CachedArray":
        """One that depends on a store's rows. `name` is part of its key, and may never change."""
        indexes = [file.identity() for file in store.index_files]
        return cls([name, store.fingerprint, width, indexes], cache, compute)

    @cached_property
    def values(self) -> NDArray[np.int64]:
        assert self._region is not None
        return self._region.whole()

    def __getstate__(self) -> dict[str, Any]:
        return {"_region": self._region} if self._region else vars(self)


def check_of(file: Location) -> Check:
    return Check(file, partial(_matches, file))


def is_outdated(file: Location) -> bool:
    return file.read(0, 8) == (1).to_bytes(8, "little")


def _matches(file: Location) -> bool:
    size = max(0, file.size() - _CHECKSUM_BYTES)
    return not is_outdated(file) and hash_of(file, size) == file.read(size).hex()


def _write(file: Location, values: NDArray[np.int64]) -> None:
    digest = xxhash.xxh3_64()
    with file.write() as draft:
        for numbers in ([FORMAT_VERSION, len(values)], values):
            draft.write(content := np.ascontiguousarray(numbers, "<i8").data)
            digest.update(content)
        draft.write(digest.digest())
