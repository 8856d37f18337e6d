"""Text to ids, exactly as the user's tokenizer gives them."""

from .base import Tokenizer
from .loading import TokenizerLike, load_tokenizer

__all__ = ["Tokenizer", "TokenizerLike", "load_tokenizer"]
