"""The filters that choose which training documents to keep."""

from .decontaminate import Decontaminate
from .exclude import Exclude

__all__ = ["Decontaminate", "Exclude"]
