"""The filters that choose which training documents to keep."""

from .decontaminate import Decontaminate
from .deduplicate import Deduplicate
from .exclude import Exclude

__all__ = ["Decontaminate", "Deduplicate", "Exclude"]
