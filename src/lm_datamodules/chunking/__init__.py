"""Ways of cutting a store into rows. Each is a pure function from a row number to spans."""

from .base import Chunking, Layout, Rows, Spans
from .packed import Packed

__all__ = ["Chunking", "Layout", "Packed", "Rows", "Spans"]
