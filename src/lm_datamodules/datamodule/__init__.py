"""The Lightning hooks, written once for every corpus."""

from .text import LMDataModule

__all__ = ["LMDataModule"]
