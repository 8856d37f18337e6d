"""What every kind of slice has in common: tokens first, then windows."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from ...errors import UserError, whole_number
from ...reporting import counted
from ...store import TokenStore
from ...tokenization import Tokenizer
from ..windows import Ints, Windows
from .texts import Origin, Text


@dataclass(frozen=True)
class Request:
    """How the user wants the tokens cut."""

    seq_len: int
    max_windows: int | None = None
    stride: int | None = None
    bos: int | None = None


@dataclass(frozen=True)
class Prepared:
    """A slice's tokens, which do not depend on the window length."""

    store: TokenStore
    origin: Origin
    # The UTF-8 bytes and the words of each document, where the protocol counts them.
    sizes: Ints | None = None


@dataclass(frozen=True)
class Cut:
    """Windows, with the size of the text that they cover if the protocol counts it."""

    windows: Windows
    bytes_and_words: tuple[int, int] | None = None


@dataclass(frozen=True)
class Protocol(ABC):
    """One way to get windows from a text."""

    name: str
    text: Text

    usual_seq_len: ClassVar[int] = 2048
    # Whether `stride=` and `start_with_bos=` apply.
    slides: ClassVar[bool] = False
    takes_bos: ClassVar[bool] = False
    # Why rows of ids, scored from their second position, would misstate it.
    not_a_tensor: ClassVar[str | None] = None

    def default_seq_len(self, context: int | None) -> int:
        return min(self.usual_seq_len, context or self.usual_seq_len)

    @abstractmethod
    def prepare(self, tokenizer: Tokenizer, cache: Path) -> Prepared:
        """Download and encode only what the cache lacks."""

    @abstractmethod
    def cut(self, prepared: Prepared, tokenizer: Tokenizer, request: Request) -> Cut: ...


def window_length(seq_len: int | None) -> int | None:
    """`seq_len`, checked: a window needs a token of context and a target."""
    return None if seq_len is None else whole_number("seq_len", seq_len, minimum=2)


def with_special_tokens(ids: Ints, tokenizer: Tokenizer) -> Ints:
    """`ids` inside what the tokenizer puts around a text by default."""
    before, after = (np.array(part, np.int64) for part in (tokenizer.prefix, tokenizer.suffix))
    return np.concatenate([before, ids, after])


def document_bounds(store: TokenStore) -> Ints:
    """Document `i` is at `[bounds[i], bounds[i + 1])`."""
    return np.concatenate([np.zeros(1, np.int64), *store.document_ends()])


def too_short(name: str, tokens: int, seq_len: int, needed: str = "one window") -> UserError:
    return UserError(
        f'Slice "{name}" has {counted(tokens, "token")}, too few for {needed} of {seq_len:,}. '
        "Pass a smaller seq_len."
    )
