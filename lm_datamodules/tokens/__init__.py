"""Tokens on disk: one stream of ids and the places where documents end."""

from .recipe import Recipe
from .recognition import prepare_store
from .sample import sample_of
from .shared_tokenizer import load_shared_tokenizer
from .token_store import TokenStore

__all__ = ["Recipe", "TokenStore", "load_shared_tokenizer", "prepare_store", "sample_of"]
