"""Telling a URL from a path."""

import re

from ..terminal import without_secrets

__all__ = ["is_url", "without_secrets"]


def is_url(place: object) -> bool:
    return isinstance(place, str) and re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", place) is not None
