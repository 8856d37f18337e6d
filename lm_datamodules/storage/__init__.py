"""Where bytes are kept. It knows nothing of tokens."""

import os
from collections.abc import Mapping
from typing import Any

from ..terminal import is_url, without_secrets
from .clients import NOT_SAVED, parse, public_options
from .local_copy import COPIES, SOURCE, LocalCopy, size_on_disk
from .location import CACHE_TAG, LocalFile, Location, Region, is_hidden, make_cache_folder, off_heap
from .prefetch import ReadAhead, blocks_read, expect_random_reads, expect_reads
from .remote import HubFile, RemoteArray, RemoteFile, part_of, place_of

__all__ = [
    "CACHE_TAG",
    "COPIES",
    "NOT_SAVED",
    "SOURCE",
    "LocalCopy",
    "Location",
    "ReadAhead",
    "Region",
    "RemoteArray",
    "blocks_read",
    "expect_random_reads",
    "expect_reads",
    "is_hidden",
    "is_url",
    "locate",
    "make_cache_folder",
    "off_heap",
    "part_of",
    "place_of",
    "public_options",
    "size_on_disk",
    "without_secrets",
]


def locate(
    place: Location | str | os.PathLike[str], options: Mapping[str, Any] | None = None
) -> Location:
    """The one place that chooses a back end. `options` is the user's `storage_options`."""
    if isinstance(place, Location):
        return place
    if not is_url(path := os.fspath(place)):
        return LocalFile(path)
    address, access = parse(path, options)
    return (HubFile if access.scheme == "hf" else RemoteFile)(address, access, access.variant)
