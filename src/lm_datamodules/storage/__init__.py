"""Where bytes are kept. It knows nothing of tokens."""

import os

from .base import Location, Region
from .local import LocalFile, expect_random_reads

__all__ = ["Location", "Region", "expect_random_reads", "locate"]


def locate(place: Location | str | os.PathLike[str]) -> Location:
    """The one place that chooses a back end."""
    return place if isinstance(place, Location) else LocalFile(os.fspath(place))
