"""Where bytes are kept. It knows nothing of tokens."""

import os
from collections.abc import Mapping
from typing import Any

from .advice import blocks_read, expect_random_reads, expect_reads
from .ahead import ReadAhead
from .base import Location, Region
from .clients import parse
from .local import LocalFile, off_heap
from .remote import HubFile, RemoteFile
from .remote_views import part_of
from .urls import is_url

__all__ = [
    "Location",
    "ReadAhead",
    "Region",
    "blocks_read",
    "expect_random_reads",
    "expect_reads",
    "locate",
    "off_heap",
    "part_of",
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
    return (HubFile if access.scheme == "hf" else RemoteFile)(address, access)
