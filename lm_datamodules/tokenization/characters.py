"""The "char" and "byte" tokenizers."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..cache import digest_of
from ..errors import UserError
from .base import Encoded, Tokenizer

END_OF_TEXT = "<|endoftext|>"
# Never inside a CRLF, which readers turn into one character.
_ANYWHERE = re.compile(r"(?<=[^\r])(?=[^\udc80-\udcff])")


class _AlphabetTokenizer(Tokenizer):
    """One id per symbol, then perhaps one that marks both ends of a document."""

    def __init__(self, symbols: int, with_marker: bool) -> None:
        self._symbols = symbols
        self.vocab_size = symbols + with_marker
        self.bos_id = self.eos_id = symbols if with_marker else None

    def token_to_id(self, token: str) -> int | None:
        if token == END_OF_TEXT and self.vocab_size > self._symbols:
            return self._symbols
        ids = self.encode(token)
        return ids[0] if len(ids) == 1 else None

    def adds_no_bytes(self) -> bool:
        return True

    def spells(self, ids: NDArray[np.int64]) -> bool:
        return True

    @property
    def cut_points(self) -> re.Pattern[str]:
        return _ANYWHERE


class ByteTokenizer(_AlphabetTokenizer):
    name = digest = "byte"

    def __init__(self) -> None:
        super().__init__(256, with_marker=True)

    def encode_batch(self, texts: list[str]) -> Encoded:
        encoded = [text.encode() for text in texts]
        ids = np.frombuffer(b"".join(encoded), np.uint8).astype(np.uint32)
        return Encoded(ids, np.cumsum([0, *map(len, encoded)], dtype=np.int64))

    def decode(self, ids: Sequence[int]) -> str:
        pieces = (END_OF_TEXT.encode() if id_ == 256 else bytes([id_]) for id_ in ids)
        return b"".join(pieces).decode(errors="replace")

    def spellings(self) -> list[bytes]:
        return [*(bytes([id_]) for id_ in range(256)), END_OF_TEXT.encode()]


class CharTokenizer(_AlphabetTokenizer):
    name = "char"

    def __init__(self, alphabet: str, with_marker: bool) -> None:
        super().__init__(len(alphabet), with_marker)
        self.digest = digest_of(alphabet)
        self._pieces = [*alphabet, END_OF_TEXT]
        points = [ord(char) for char in alphabet]
        # The last entry stands for every higher code point.
        self._table = np.full(max(points, default=0) + 2, len(alphabet), np.uint32)
        self._table[points] = np.arange(len(alphabet))

    def encode_batch(self, texts: list[str]) -> Encoded:
        text = "".join(texts)
        points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
        ids = self._table.take(points, mode="clip")
        if len(unknown := np.flatnonzero(ids == self._symbols)):
            char = text[unknown[0]]
            raise UserError(
                f"The character {char!r} (U+{ord(char):04X}) is not among the {self._symbols} "
                'characters of this corpus. Remove it, or use tokenizer="byte".'
            )
        return Encoded(ids, np.cumsum([0, *map(len, texts)], dtype=np.int64))

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self._pieces[id_] for id_ in ids)
