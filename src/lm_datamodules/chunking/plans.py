"""Arrays that a chunking works out from all of a store's documents, kept in the cache."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..cache import build_lock, digest_of
from ..errors import UserError
from ..storage import Location, Region, locate
from ..store import TokenStore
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
        # Version 1 of the key. `name` is part of it, and so may never change.
        indexes = [file.identity() for file in store.index_files]
        key = digest_of([name, store.fingerprint, layout.width, indexes])
        file = locate(path := layout.cache / "plans" / f"{key}.bin")
        if _region_of(file) is None:
            # In a cache that cannot be written to, the plan stays in memory.
            with suppress(UserError, OSError), build_lock(path):
                if _region_of(file) is None:
                    values = work_out(_document_bounds(store), layout.width)
                    with file.write() as draft:
                        draft.write(np.array([FORMAT_VERSION, len(values)], "<i8").data)
                        draft.write(np.ascontiguousarray(values, "<i8").data)
        self._region = _region_of(file)
        if self._region is None:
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


def _region_of(path: Location) -> Region | None:
    """None if the file is missing or cut short."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        version, count = np.frombuffer(path.read(0, 16), "<i8").tolist()
        region = Region(path, "<i8", count, 16)
        if version == FORMAT_VERSION and path.size() == region.stop:
            return region
    return None
