"""What every kind of slice has in common: tokens first, then windows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ...errors import UserError, whole_number
from ...reporting import counted
from ...sources.base import Source
from ...tokenization import Tokenizer
from ...tokens import TokenStore
from ..windows import Ints, Windows
from .documents import Documents, Grouping, Piece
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
    # The rows, not yet read. None for tokens that came ready made.
    source: Source | None = None


@dataclass(frozen=True)
class Cut:
    """Windows, with the size of the text that they cover if the protocol counts it."""

    windows: Windows
    bytes_and_words: tuple[int, int] | None = None
    documents: Documents = field(default_factory=Documents)
    # Whether each window lies in one document.
    is_by_document: bool = False


@dataclass(frozen=True)
class Protocol(ABC):
    """One way to get windows from a text."""

    name: str
    text: Text
    is_own: bool = field(default=False, kw_only=True)
    grouping: Grouping | None = field(default=None, kw_only=True)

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

    def refuse_stride(self, stride: int | None) -> None:
        if stride and not self.slides:
            raise UserError(
                f'"{self.name}" places its own windows, so it takes no stride. Score it apart, '
                "with stride=None."
            )

    def documents(self, prepared: Prepared, pieces: Sequence[Piece], **how: Any) -> Documents:
        """Groups are read now, so that a wrong column is found before any scoring."""
        source = prepared.source
        groups = list(self.grouping.values(source)) if self.grouping and source else None
        how = {"source": source} | how
        return Documents(pieces, is_own=self.is_own, groups=groups, **how)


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
