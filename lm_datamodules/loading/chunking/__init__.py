"""Ways of cutting a store into rows. Each is a pure function from a row number to spans."""

from .base import Chunking, Layout, Rows, Spans
from .best_fit import BestFit
from .packed import Packed
from .per_document import PerDocument
from .sliding import Sliding

__all__ = ["BestFit", "Chunking", "Layout", "Packed", "PerDocument", "Rows", "Sliding", "Spans"]
