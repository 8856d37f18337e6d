"""Token files that other tools wrote, read in place as stores."""

from .corpus import open_splits, store_of
from .token_file import TokenFile, parse_dtype

__all__ = ["TokenFile", "open_splits", "parse_dtype", "store_of"]
