"""Telling a URL from a path, and what is secret in one or in `storage_options`."""

import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from ..terminal import is_url, without_secrets

__all__ = ["SECRET_NAME", "is_url", "public_options", "without_secrets"]

# Any header may hold a key. The id of a KMS key is no secret.
SECRET_NAME = re.compile(r"(?<!kms_)key|secret|token|password|credential|headers", re.IGNORECASE)


def public_options(options: Any) -> Any:
    """What may be saved of `storage_options`: where the data is, but not how to get in."""
    if isinstance(options, Mapping):
        kept = {k: public_options(v) for k, v in options.items() if not SECRET_NAME.search(str(k))}
        return {name: value for name, value in kept.items() if value is not None} or None
    if isinstance(options, timedelta):
        return options.total_seconds()
    return without_secrets(options) if isinstance(options, str) else options
