"""Where the words of a batch are, for a tokenizer that drops whitespace and encodes each alone.

A "word" here is any stretch whose ids do not depend on its neighbours. Where that is in doubt the
stretch is left longer, up to a whole text, which costs only speed.
"""

import re
import string
import unicodedata
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .cuts import LOCAL_NORMALIZERS, WHITESPACE_SPLITTERS, Stage

_GAPS = " \t\r\n"
# These see one piece at a time. Only prepend_scheme="first" asks where that piece was.
_LATER_SPLITTERS = {*WHITESPACE_SPLITTERS, "Metaspace", "Punctuation", "Digits"}
# Not NFC, which joins "=" and a combining stroke into a sign that is no punctuation.
_KEEP_PUNCTUATION = {"BertNormalizer", "Lowercase", "NFD", "StripAccents"}
_IS_GAP, _IS_PUNCTUATION = (
    bytes(chr(byte) in members for byte in range(256)) for members in (_GAPS, string.punctuation)
)


@dataclass(frozen=True)
class WordBounds:
    # Whether the normalizer replaces whole graphemes, of which a space can be a part.
    by_grapheme: bool
    at_punctuation: bool
    # Finds the added tokens that hold a bound or look past one. A text with any stays whole.
    keeps_whole: re.Pattern[str] | None

    @staticmethod
    def of(reference: Any, normalizers: list[Stage], splitters: list[Stage]) -> "WordBounds | None":
        """None unless every stage is known to keep words apart."""
        kinds = [stage["type"] for stage in normalizers]
        normalize = reference.normalizer.normalize_str if kinds else str
        if not (
            set(kinds) <= LOCAL_NORMALIZERS
            # Graphemes are judged in the text as given.
            and "Precompiled" not in kinds[1:]
            and splitters
            and splitters[0]["type"] in WHITESPACE_SPLITTERS
            and all(stage["type"] in _LATER_SPLITTERS for stage in splitters)
            and all(stage.get("prepend_scheme") != "first" for stage in splitters)
            and all(re.fullmatch(f"[{_GAPS}]+", normalize(gap)) for gap in (*_GAPS, "\r\n"))
        ):
            return None
        added = reference.get_added_tokens_decoder().values()
        at_punctuation = (
            splitters[0]["type"] == "BertPreTokenizer"
            and set(kinds) <= _KEEP_PUNCTUATION
            and not any(token.normalized for token in added)
        )
        bounds = set(_GAPS + string.punctuation * at_punctuation)
        awkward = []
        for token in added:
            content = normalize(token.content) if token.normalized else token.content
            looks_out = token.lstrip or token.rstrip or token.single_word
            if looks_out or not content or bounds.intersection(content):
                if token.normalized and kinds:
                    return None  # There is no telling all the ways to spell it.
                awkward.append(re.escape(content))
        keeps_whole = re.compile("|".join(awkward)) if awkward else None
        return WordBounds("Precompiled" in kinds, at_punctuation, keeps_whole)

    def split(self, texts: list[str]) -> tuple[Any, NDArray[np.int64]]:
        """An Arrow array of all the words, and the offsets of each text's words in it."""
        encoded = [text.encode() for text in texts]
        # A line end on both sides of each text, and room to read a character past the last.
        joined = b"\n".join([b"", *encoded, b"\n\n"])
        starts = np.cumsum([1, *(len(text) + 1 for text in encoded)])
        data = np.frombuffer(joined, np.uint8)
        in_word = ~np.frombuffer(joined.translate(_IS_GAP), bool)
        if self.by_grapheme and not joined.isascii():
            in_word[_spaces_in_graphemes(data)] = True
        alone = np.zeros(len(data), bool)
        if self.at_punctuation:
            alone |= np.frombuffer(joined.translate(_IS_PUNCTUATION), bool)
        for row, found in enumerate(
            map(self.keeps_whole.search, texts) if self.keeps_whole else ()
        ):
            if found:
                whole = slice(starts[row], starts[row + 1] - 1)
                in_word[whole], alone[whole] = True, False
        opens = in_word.copy()
        opens[1:] &= ~in_word[:-1] | alone[:-1] | alone[1:]
        kept = data[in_word]
        offsets = np.append(np.flatnonzero(opens[in_word]), len(kept)).astype(np.int64, copy=False)
        words = pa.LargeStringArray.from_buffers(
            len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(kept)
        )
        return words, np.flatnonzero(opens).searchsorted(starts)


def _spaces_in_graphemes(data: NDArray[np.uint8]) -> NDArray[np.intp]:
    """The spaces that may be one grapheme with a neighbour. Tabs and line ends never are."""
    joins_next, joins_previous = _joining_characters()
    is_space, is_wide = data == ord(" "), data >= 0x80
    ends = np.flatnonzero(is_wide[:-1] & is_space[1:])
    # Back to the first byte, which is the one from 0xC0 up. A longest character has four.
    back = np.where(data[ends - 1] >= 0xC0, 1, np.where(data[ends - 2] >= 0xC0, 2, 3))
    before = np.flatnonzero(is_space[:-1] & is_wide[1:])
    return np.concatenate(
        [
            ends[joins_next[_code_points(data, ends - back)]] + 1,
            before[joins_previous[_code_points(data, before + 1)]],
        ]
    )


def _code_points(data: NDArray[np.uint8], at: NDArray[np.intp]) -> NDArray[np.int32]:
    """Of the characters of several bytes that start `at`. The unassigned U+FFFF for any above."""
    first, second, third = (data[at + step].astype(np.int32) for step in range(3))
    of_two = (first & 0x1F) << 6 | second & 0x3F
    return np.where(
        first < 0xE0, of_two, np.where(first < 0xF0, of_two << 6 | third & 0x3F, 0xFFFF)
    )


@cache
def _joining_characters() -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """By code point, supersets of Unicode's Prepend, and of its Extend, ZWJ and SpacingMark."""
    categories = np.array([unicodedata.category(chr(point)) for point in range(0x10000)])
    joins_next = np.isin(categories, ["Cf", "Cn"])
    joins_previous = np.isin(categories, ["Cf", "Cn", "Mn", "Mc", "Me"])
    # The letters among them.
    joins_next[0x0D4E] = joins_previous[[0x0E33, 0x0EB3, 0xFF9E, 0xFF9F]] = True
    return joins_next, joins_previous
