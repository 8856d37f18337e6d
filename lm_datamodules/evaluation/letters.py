"""Tokens as the letters and digits that they spell, so that texts match however they are set."""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..tokenization import Tokenizer
from ..tokenization.located import spelling_table
from .windows import Ints

Words = NDArray[np.uint32]

# Follows each document. No passage holds it.
END = np.uint32(2**32 - 1)
_LETTERS_A_WORD = 5
_IGNORED, _IDEOGRAPH = re.compile(r"[\W_]+"), re.compile("[\u3400-\u9fff\U00020000-\U0003ffff]")


class Spelled(NamedTuple):
    """Token i spells `letters[bounds[i]:bounds[i + 1]]`."""

    letters: Words
    bounds: Ints

    def tokens_at(self, places: Ints) -> Ints:
        return self.bounds.searchsorted(places, "right") - 1

    def span(self, start: int, stop: int, base: int = 0) -> range:
        """The tokens that spell these letters, numbered from `base`."""
        first, last = (self.tokens_at(np.array([start, stop - 1])) + base).tolist()
        return range(first, last + 1)


class Alphabet:
    """The letters of each id. With no tokenizer, an id is its own letter and a whole word."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self.word, self._has_text = _LETTERS_A_WORD if tokenizer else 1, tokenizer is not None
        if tokenizer:
            self._utf8, self._bytes, _ = spelling_table(tokenizer)
            texts = [s.removesuffix(b"</w>").decode(errors="replace") for s in self._utf8]
            # These hold a part of a character, and so are read with their neighbours.
            self._is_part = np.array(["\ufffd" in text for text in texts])
            self._letters = np.array([_folded(text) for text in texts], object)
            self._letters[self._is_part] = self._letters[tokenizer.marker_ids()] = b""
            self._sizes = np.fromiter(map(len, self._letters), np.int64) // END.itemsize

    def spell(self, ids: Ints, ends: Ints) -> Spelled:
        """With `END` after so many tokens, for each of the distinct `ends`."""
        if self._has_text:
            pieces, sizes = self._letters.take(ids), self._sizes.take(ids)
            if len(parts := np.flatnonzero(self._is_part.take(ids))):
                owners, more, counts = self._characters(ids[parts])
                np.add.at(pieces, parts[owners], more)
                np.add.at(sizes, parts[owners], counts)
            letters = np.frombuffer(b"".join(pieces.tolist()), "<u4")
        else:
            letters, sizes = ids.astype(np.uint32), np.ones(len(ids), np.int64)
        sizes[ends - 1] += 1
        bounds = np.zeros(len(ids) + 1, np.int64)
        sizes.cumsum(out=bounds[1:])
        return Spelled(np.insert(letters, bounds[ends] - np.arange(len(ends)) - 1, END), bounds)

    def _characters(self, ids: Ints) -> tuple[Ints, NDArray[np.object_], Ints]:
        """For each character, the token that it starts in, its letters and their number."""
        utf8 = np.frombuffer(b"".join(self._utf8.take(ids).tolist()) + bytes(3), np.uint8)
        starts = np.flatnonzero(utf8[:-3] & 0xC0 != 0x80)
        four = utf8[starts[:, None] + np.arange(4)]
        four[np.arange(4) >= np.diff(starts, append=len(utf8))[:, None]] = 0
        distinct, which = np.unique(four.view("<u4").ravel(), return_inverse=True)
        letters = np.array([*map(_folded_character, distinct.tolist())], object)
        sizes = np.fromiter(map(len, letters), np.int64) // END.itemsize
        owners = self._bytes.take(ids).cumsum().searchsorted(starts, "right")
        return owners, letters[which], sizes[which]


def _folded(text: str) -> bytes:
    """Letters and digits in UTF-32, with no case or accents. An ideograph says as much as three."""
    plain = _IGNORED.sub("", unicodedata.normalize("NFKD", text).upper().casefold())
    return _IDEOGRAPH.sub(lambda found: found[0] * 3, plain).encode("utf-32-le")


@lru_cache(2**16)
def _folded_character(utf8: int) -> bytes:
    return _folded(utf8.to_bytes(4, "little").decode(errors="ignore"))
