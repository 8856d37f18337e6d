"""Text to ids, exactly as the user's tokenizer gives them."""

from .base import Encoded, Tokenizer
from .loading import TokenizerLike, load_tokenizer

__all__ = ["Encoded", "Tokenizer", "TokenizerLike", "load_tokenizer"]
