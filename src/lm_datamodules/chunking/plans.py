"""Arrays that a chunking works out from all of a store's documents, kept in the cache."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..cache import atomic_write, build_lock, digest_of
from ..errors import UserError
from ..sources.paths import file_identity
from ..store import TokenStore
from ..store.shard import Region
from .base import Layout

FORMAT_VERSION = 1


class Plan:
    """An int64 array made from the bounds of the documents. It pickles as its path."""

    def __init__(
        self,
        name: str,
        store: TokenStore,
        layout: Layout,
        work_out: Callable[[NDArray[np.int64], int], NDArray[np.int64]],
    ) -> None:
        indexes = [file_identity(path) for path in store.index_files]
        key = digest_of([name, store.fingerprint, layout.width, indexes])
        self._values: NDArray[np.int64] | None = None
        path = layout.cache / "plans" / f"{key}.bin"
        if _region_of(path) is None:
            # In a cache that cannot be written to, the plan stays in memory.
            with suppress(UserError, OSError), build_lock(path):
                if _region_of(path) is None:
                    _write(path, work_out(_document_bounds(store), layout.width))
        self._region = _region_of(path)
        if self._region is None:
            self._values = work_out(_document_bounds(store), layout.width)

    @property
    def values(self) -> NDArray[np.int64]:
        if self._values is None:
            assert self._region is not None
            self._values = self._region()
        return self._values

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({"_values": None} if self._region else {})


def _document_bounds(store: TokenStore) -> NDArray[np.int64]:
    """Where each document starts, then where the last one ends. Empty ones are left out."""
    bounds = np.concatenate([[0], *store.document_ends()])
    return bounds[np.diff(bounds, prepend=-1) > 0]


def _write(path: Path, values: NDArray[np.int64]) -> None:
    with atomic_write(path) as file:
        file.write(np.array([FORMAT_VERSION, len(values)], "<i8").data)
        file.write(np.ascontiguousarray(values, "<i8").data)


def _region_of(path: Path) -> Region | None:
    """None if the file is missing or cut short."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        version, count = np.fromfile(path, "<i8", 2).tolist()
        region = Region(path, "<i8", count, 16)
        if version == FORMAT_VERSION and path.stat().st_size == region.stop:
            return region
    return None
