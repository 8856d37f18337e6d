"""A corpus gives a token store for each split. It knows nothing of Lightning, batches or ranks."""

from .base import Corpus
from .hub import HubCorpus
from .tokenized import Settings, TokenizedCorpus

__all__ = ["Corpus", "HubCorpus", "Settings", "TokenizedCorpus"]
