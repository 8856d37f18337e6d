"""Slices: where each one's text is, and how it is cut into windows."""

from .loading import load_slice
from .named import DEFAULT_SLICES, SLICES
from .spec import Slice, SliceLike, as_slice

__all__ = ["DEFAULT_SLICES", "SLICES", "Slice", "SliceLike", "as_slice", "load_slice"]
