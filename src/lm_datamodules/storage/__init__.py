"""Where bytes are kept. It knows nothing of tokens."""

import os
from collections.abc import Mapping
from typing import Any

from .base import Location, Region
from .clients import parse
from .local import LocalFile, expect_random_reads
from .remote import HubFile, RemoteFile
from .urls import is_url

__all__ = ["Location", "Region", "expect_random_reads", "locate"]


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
