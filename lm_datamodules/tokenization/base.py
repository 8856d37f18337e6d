"""What the rest of the package needs from a tokenizer."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Encoded(NamedTuple):
    """The ids of several texts end to end: text i is `ids[offsets[i]:offsets[i + 1]]`."""

    ids: NDArray[np.uint32]
    offsets: NDArray[np.int64]

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[int]]) -> "Encoded":
        offsets = np.cumsum([0, *map(len, rows)], dtype=np.int64)
        return cls(np.fromiter(chain.from_iterable(rows), np.uint32, offsets[-1]), offsets)

    def then(self, other: "Encoded") -> "Encoded":
        offsets = np.concatenate([self.offsets, other.offsets[1:] + len(self.ids)])
        return Encoded(np.concatenate([self.ids, other.ids]), offsets)


class Cut(NamedTuple):
    at: int
    # Goes before the rest of the text, in which case that is `Resumed`.
    lead: str = ""


class Resumed(str):
    """A piece whose first character only keeps it from being encoded as the start of a text.

    `encode_batch` leaves out the ids of that character.
    """

    __slots__ = ()


class Tokenizer(ABC):
    """A picklable snapshot of a tokenizer. It never adds special tokens, truncates or pads."""

    name: str
    # Of all that decides the ids, and nothing else: not the name.
    digest: str
    # One more than the largest id, added tokens included.
    vocab_size: int
    bos_id: int | None = None
    eos_id: int | None = None
    pad_id: int | None = None
    # What the original puts around a text by default.
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    # Jinja text by name, which is "default" for the usual one, and the variables that it may use.
    chat_templates: Mapping[str, str] = {}
    special_tokens: Mapping[str, str | list[str]] = {}

    @abstractmethod
    def encode_batch(self, texts: list[str]) -> Encoded: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def token_to_id(self, token: str) -> int | None: ...

    def encode(self, text: str) -> list[int]:
        return list(self.encode_batch([text]).ids.tolist())

    def spellings(self) -> list[bytes]:
        """The UTF-8 that each id is likely to stand for. The caller checks it against the text."""
        return [self.decode([id_]).encode() for id_ in range(self.vocab_size)]

    def adds_no_bytes(self) -> bool:
        """Whether tokens are sure to spell a text, if their spellings are as long as it is."""
        return False

    def spells(self, ids: NDArray[np.int64]) -> bool:
        """Whether these tokens' spellings are their text, but for NFC and a space before it."""
        return False

    def adds_a_space(self) -> bool:
        """Whether it puts a space before a text, as SentencePiece does."""
        return False

    def marker_ids(self) -> list[int]:
        """The special tokens that stand for no text, so not the unknown token."""
        ids = (self.bos_id, self.eos_id, *self.prefix, *self.suffix)
        return [id_ for id_ in ids if id_ is not None]

    def special_texts(self) -> list[str]:
        """The texts that it encodes as special tokens."""
        return []

    def without_specials(self) -> "Tokenizer":
        """A tokenizer to which those are text like any other."""
        return self

    def character_offsets(self, texts: list[str]) -> list[list[tuple[int, int]]] | None:
        """Where each token starts and ends, if the tokenizer can tell."""
        return None

    @property
    def cut_points(self) -> re.Pattern[str] | None:
        """Matches, with no width, where a text can be cut and still give the same ids."""
        return None

    def find_cut(self, text: str, start: int, stop: int) -> Cut | None:
        """A place in `[start, stop)` to cut at. It may need to see the text around them."""
        found = self.cut_points and self.cut_points.search(text, start, stop)
        return Cut(found.start()) if found else None
