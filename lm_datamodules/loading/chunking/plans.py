"""Arrays that a chunking works out from all of a store's documents, kept in the cache."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ...cache import build_lock, digest_of
from ...errors import UserError
from ...storage import Location, Region, locate
from ...tokens import TokenStore
from ...tokens.checks import Check, failing, hash_of, note_as_intact
from .base import Layout

# A plan of format 1 has no checksum, and so is worked out again.
FORMAT_VERSION = 2
_HEADER_BYTES, _CHECKSUM_BYTES = 16, 8


class Plan:
    """An int64 array made from the bounds of the documents. It pickles as its path."""

    def __init__(
        self,
        name: str,
        store: TokenStore,
        layout: Layout,
        work_out: Callable[[NDArray[np.int64], int], NDArray[np.int64]],
    ) -> None:
        # Version 1 of the key. `name` is part of it, and so may never change.
        indexes = [file.identity() for file in store.index_files]
        key = digest_of([name, store.fingerprint, layout.width, indexes])
        file = locate(path := layout.cache / "plans" / f"{key}.bin")
        checks = [check_of(file)]
        if failing(checks, path, layout.cache):
            with suppress(UserError, OSError), build_lock(path):
                if failing(checks, path, layout.cache):
                    _write(file, work_out(_document_bounds(store), layout.width))
                    note_as_intact(checks, path, layout.cache)
        self._region: Region | None = None
        if not failing(checks, path, layout.cache):
            count = (file.size() - _HEADER_BYTES - _CHECKSUM_BYTES) // 8
            self._region = Region(file, "<i8", count, _HEADER_BYTES)
        else:
            # In a cache that cannot be written to, the plan stays in memory.
            self.values = work_out(_document_bounds(store), layout.width)

    @cached_property
    def values(self) -> NDArray[np.int64]:
        assert self._region is not None
        return self._region.whole()

    def __getstate__(self) -> dict[str, Any]:
        return {"_region": self._region} if self._region else vars(self)


def _document_bounds(store: TokenStore) -> NDArray[np.int64]:
    """Where each document starts, then where the last one ends. Empty ones are left out."""
    bounds = np.concatenate([[0], *store.document_ends()])
    return bounds[np.diff(bounds, prepend=-1) > 0]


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
