"""Tokens on disk: one stream of ids and the places where documents end."""

from .builder import prepare_store
from .recipe import Recipe
from .token_store import TokenStore

__all__ = ["Recipe", "TokenStore", "prepare_store"]
