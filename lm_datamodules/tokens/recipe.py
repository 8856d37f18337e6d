"""All that decides a store's tokens, and the cache key that follows from it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..cache import digest_of
from ..sources.base import Source
from ..tokenization import Tokenizer


@dataclass(frozen=True)
class Encoding:
    """How a document becomes ids."""

    tokenizer: Tokenizer
    bos: int | None
    eos: int | None

    @property
    def dtype(self) -> np.dtype[np.unsignedinteger]:
        return np.min_scalar_type(self.tokenizer.vocab_size - 1).newbyteorder("<")


@dataclass(frozen=True)
class Recipe:
    source: Source
    tokenizer: Tokenizer
    bos: int | None = None
    eos: int | None = None
    # The store ends after exactly this many tokens.
    limit: int | None = None

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.tokenizer, self.bos, self.eos)

    def description(self) -> list[object] | None:
        """What the key is a digest of. None if nothing tells when the source has changed."""
        if (identity := self.source.identity()) is None:
            return None
        # Version 1 of the key. What is added later must be left out where it changes no token.
        return [identity, self.tokenizer.digest, self.bos, self.eos, self.limit]

    def folder(self, cache: Path) -> Path | None:
        """Where the store is built."""
        description = self.description()
        return None if description is None else cache / "tokens" / digest_of(description)
