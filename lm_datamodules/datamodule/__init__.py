"""The Lightning hooks, written once for every corpus."""

from .module import LMDataModule

__all__ = ["LMDataModule"]
