"""The interface of a tokenizer, and the two that need no files: "byte" and "char"."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..cache import digest_of
from ..errors import UserError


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
    # The tokens that `special_tokens=` added, and the digest that it had without them.
    added: tuple[str, ...] = ()
    base_digest: str | None = None

    @abstractmethod
    def encode_batch(self, texts: list[str]) -> Encoded: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def token_to_id(self, token: str) -> int | None: ...

    def encode(self, text: str) -> list[int]:
        return list(self.encode_batch([text]).ids.tolist())

    def with_specials(self, tokens: Sequence[str]) -> "Tokenizer":
        """A copy to which these are special tokens too. Every id keeps its meaning."""
        known = self.special_texts()
        if not (new := tuple(token for token in dict.fromkeys(tokens) if token not in known)):
            return self
        grown = copy.copy(self)
        grown._add(new)
        grown.added, grown.base_digest = self.added + new, self.digest
        return grown

    @property
    def added_ids(self) -> list[int]:
        return [id_ for id_ in map(self.token_to_id, self.added) if id_ is not None]

    def _add(self, tokens: tuple[str, ...]) -> None:
        """Give them ids, and change `digest` and `vocab_size`."""
        raise UserError(f"special_tokens= cannot add to {self.name}. Pass it as tokenizer= too.")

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


END_OF_TEXT = "<|endoftext|>"
# Never inside a CRLF, which readers turn into one character.
_ANYWHERE = re.compile(r"(?<=[^\r])(?=[^\udc80-\udcff])")


class _AlphabetTokenizer(Tokenizer):
    """One id per symbol, then perhaps one that marks both ends of a document, then added ones."""

    def __init__(self, symbols: int, with_marker: bool) -> None:
        self._symbols = symbols
        self.vocab_size = symbols + with_marker
        self.bos_id = self.eos_id = symbols if with_marker else None
        self._specials: dict[str, int] = {}

    @abstractmethod
    def _encode_symbols(self, texts: list[str]) -> Encoded: ...

    def encode_batch(self, texts: list[str]) -> Encoded:
        if not self._specials:
            return self._encode_symbols(texts)
        pattern = "|".join(map(re.escape, sorted(self._specials, key=len, reverse=True)))
        rows: list[list[int]] = [[] for _ in texts]
        for row, text in zip(rows, texts, strict=True):
            for piece in re.split(f"({pattern})", text):
                id_ = self._specials.get(piece)
                row += self._encode_symbols([piece]).ids.tolist() if id_ is None else [id_]
        return Encoded.from_lists(rows)

    def _add(self, tokens: tuple[str, ...]) -> None:
        self._specials = dict(self._specials)
        for token in tokens:
            is_marker = token == END_OF_TEXT and self.eos_id == self._symbols
            self._specials[token] = self._symbols if is_marker else self.vocab_size
            self.vocab_size += not is_marker
        self.digest = digest_of([self.digest, self._specials])

    def _past_symbols(self) -> list[str]:
        texts = {id_: text for text, id_ in self._specials.items()}
        return [texts.get(id_, END_OF_TEXT) for id_ in range(self._symbols, self.vocab_size)]

    def special_texts(self) -> list[str]:
        return list(self._specials)

    def without_specials(self) -> Tokenizer:
        plain = copy.copy(self)
        vars(plain)["encode_batch"] = self._encode_symbols
        return plain

    def marker_ids(self) -> list[int]:
        return [*self._specials.values(), *super().marker_ids()]

    def token_to_id(self, token: str) -> int | None:
        if token in (markers := self._past_symbols()):
            return self._symbols + markers.index(token)
        ids = self.encode(token)
        return ids[0] if len(ids) == 1 else None

    def adds_no_bytes(self) -> bool:
        return True

    def spells(self, ids: NDArray[np.int64]) -> bool:
        return True

    @property
    def cut_points(self) -> re.Pattern[str]:
        inside = (
            f"(?!(?<={re.escape(text[:at])}){re.escape(text[at:])})"
            for text in self._specials
            for at in range(1, len(text))
        )
        return re.compile(_ANYWHERE.pattern + "".join(inside))


class ByteTokenizer(_AlphabetTokenizer):
    name = digest = "byte"

    def __init__(self) -> None:
        super().__init__(256, with_marker=True)

    def _encode_symbols(self, texts: list[str]) -> Encoded:
        encoded = [text.encode() for text in texts]
        ids = np.frombuffer(b"".join(encoded), np.uint8).astype(np.uint32)
        return Encoded(ids, np.cumsum([0, *map(len, encoded)], dtype=np.int64))

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self.spellings().__getitem__, ids)).decode(errors="replace")

    def spellings(self) -> list[bytes]:
        return [*(bytes([id_]) for id_ in range(256)), *map(str.encode, self._past_symbols())]


class CharTokenizer(_AlphabetTokenizer):
    name = "char"

    def __init__(self, alphabet: str, with_marker: bool) -> None:
        super().__init__(len(alphabet), with_marker)
        self.digest = digest_of(alphabet)
        self.alphabet = alphabet
        points = [ord(char) for char in alphabet]
        # The last entry stands for every higher code point.
        self._table = np.full(max(points, default=0) + 2, len(alphabet), np.uint32)
        self._table[points] = np.arange(len(alphabet))

    def _encode_symbols(self, texts: list[str]) -> Encoded:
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
        pieces = [*self.alphabet, *self._past_symbols(), END_OF_TEXT]
        return "".join(pieces[id_] for id_ in ids)
