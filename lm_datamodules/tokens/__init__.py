"""Tokens on disk: one stream of ids and the places where documents end.

A `Corpus` gives sources, an `Encoder` turns their records into tokens, a `Build` writes those as
shards, and a `TokenStore` reads them.
"""

from .build import Recipe
from .prepare import prepare_store
from .splits import sample_of
from .store import TokenStore
from .tokenized import load_shared_tokenizer

__all__ = ["Recipe", "TokenStore", "load_shared_tokenizer", "prepare_store", "sample_of"]
