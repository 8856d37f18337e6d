"""The filters that choose which training documents to keep."""

from .exclude import Exclude

__all__ = ["Exclude"]
