"""An encoder that asks `tokenizers` once for each distinct word, as suits T5 and BERT."""

import re
import string
import threading
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import compress, filterfalse, pairwise, repeat
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import tokenizers
from numpy.typing import NDArray

from .base import Encoded
from .cuts import LOCAL_NORMALIZERS, MARK, WHITESPACE_SPLITTERS, Stage

_GAPS = " \t\r\n"
# These see one piece at a time. Only prepend_scheme="first" asks where that piece was.
_LATER_SPLITTERS = {*WHITESPACE_SPLITTERS, "Metaspace", "Punctuation", "Digits"}
# Not NFC, which joins "=" and a combining stroke into a sign that is no punctuation.
_KEEP_PUNCTUATION = {"BertNormalizer", "Lowercase", "NFD", "StripAccents"}
_IS_GAP, _IS_PUNCTUATION = (
    bytes(chr(byte) in members for byte in range(256)) for members in (_GAPS, string.punctuation)
)


class Words(NamedTuple):
    """Word i is `utf8[offsets[i]:offsets[i + 1]]`, and text j's words start at `firsts[j]`."""

    utf8: NDArray[np.uint8]
    offsets: NDArray[np.int64]
    firsts: NDArray[np.int64]


@dataclass(frozen=True)
class WordBounds:
    """Finds the words of a batch, for a tokenizer that drops whitespace and encodes each alone.

    A "word" is any stretch whose ids do not depend on its neighbours. Where that is in doubt the
    stretch is left longer, up to a whole text, which costs only speed.
    """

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

    def split(self, texts: list[str]) -> Words:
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
        return Words(kept, offsets, np.flatnonzero(opens).searchsorted(starts))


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


_PRINTABLE = "".join(map(chr, range(0x21, 0x7F)))
# Over so many characters, scores below 2**10 in steps of 2**-30 add up with no rounding.
_LONGEST_DIVIDED = 2**12
# Opens a part that is not the first of its word.
_INNER = "\n"


def find_seams(vocab: list[tuple[str, float]], unknown_id: int | None) -> NDArray[np.bool_]:
    """For each two bytes, whether a Unigram model's word can be encoded in parts between them.

    Where no piece joins them, the best path through the word is the best ones of the two sides. But
    a rounded sum could break a tie the other way, so there are no seams unless all sums are exact,
    as they are of SentencePiece's scores, which have single precision.
    """
    pieces = [piece for piece, _ in vocab]
    scores = np.array([score for _, score in vocab])
    seams = np.full((256, 256), not (scores * 2**30 % 1).any() and abs(scores).max() < 1000)
    data = np.frombuffer("\n".join(pieces).encode(), np.uint8)
    seams[data[:-1], data[1:]] = False
    # Unknown tokens in a row become one.
    unknown = "".join(set(_PRINTABLE).difference(pieces))
    unknown += "" if unknown_id is None else pieces[unknown_id]
    fused = np.frombuffer(unknown.encode(), np.uint8)
    seams[np.ix_(fused, fused)] = False
    return seams


class PlainWords:
    """Hands ASCII words straight to a Unigram model: the stages before it only add a mark.

    They are divided at its seams first: code has many distinct words, but few distinct names.
    """

    def __init__(self, reference: Any, characters: set[str], seams: NDArray[np.bool_]) -> None:
        self.accepts = re.compile(f"{_INNER}?[{re.escape(''.join(sorted(characters)))}]+").fullmatch
        self._is_other = bytes(chr(byte) not in characters for byte in range(256))
        self._seams = seams
        self._bare = tokenizers.Tokenizer(reference.model)
        self._bare.pre_tokenizer = tokenizers.pre_tokenizers.CharDelimiterSplit(_INNER)
        self._divider, divider = None, find_divider(reference)
        with suppress(Exception):  # `tokenizers` raises a bare one if it has no unknown token
            if divider and self._bare.encode(divider[0]).ids == [divider[1]]:
                self._divider = divider

    @staticmethod
    def of(reference: Any, splitters: list[Stage], seams: NDArray[np.bool_]) -> "PlainWords | None":
        """For a tokenizer that has `WordBounds`, whose normalizers see ASCII a letter at a time."""
        if not (
            [stage["type"] for stage in splitters] == ["WhitespaceSplit", "Metaspace"]
            and splitters[1].get("replacement") == MARK
            and splitters[1].get("prepend_scheme") == "always"
            # So that a word's first token is never the unknown one.
            and reference.model.token_to_id(MARK) is not None
        ):
            return None
        normalize = reference.normalizer.normalize_str if reference.normalizer else str
        added = [token.content for token in reference.get_added_tokens_decoder().values()]
        may_open_added = {text[:1] for text in (*added, *map(normalize, added))}
        characters = {char for char in _PRINTABLE if normalize(char) == char} - may_open_added
        is_clear = characters and may_open_added.isdisjoint([MARK, _INNER, ""])
        return PlainWords(reference, characters, seams) if is_clear else None

    def divide(self, words: Words) -> Words:
        """With each word that it `accepts` replaced by its parts."""
        if not self._seams.any():
            return words
        data, offsets, firsts = words
        others = np.flatnonzero(np.frombuffer(data.tobytes().translate(self._is_other), bool))
        sizes = np.diff(offsets)
        divides = sizes <= _LONGEST_DIVIDED
        divides[offsets.searchsorted(others, "right") - 1] = False
        opens = np.append(np.repeat(divides, sizes), False)
        opens[1:-1] &= self._seams.take(data[:-1].astype(np.uint16) << 8 | data[1:])
        opens[offsets] = True
        starts = np.flatnonzero(opens)
        opens[offsets] = False
        is_inner = opens[starts]
        marked = np.insert(data, starts[is_inner], ord(_INNER))
        moved = starts + is_inner.cumsum() - is_inner
        return Words(marked, moved, starts.searchsorted(offsets[firsts]))

    def encode(self, words: list[str]) -> Encoded:
        """Of words and parts that it `accepts`."""
        marked = [word if word[0] == _INNER else MARK + word for word in words]
        return _encode_apart(marked, partial(encode_texts, self._bare), self._divider)


def encode_texts(backend: Any, texts: list[str]) -> Encoded:
    """With a `tokenizers.Tokenizer`."""
    encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
    return Encoded.from_lists([encoding.ids for encoding in encodings])


# In characters. Below this, finding the words costs more than it saves.
_SMALLEST_BATCH = 2**10
# With more of a batch than this in new words, it is quicker to encode the texts themselves.
_MOST_NEW = 0.75
# `tokenizers` holds about a kilobyte for each word of a call.
_WORDS_PER_CALL = 2**14
# In characters: the new words that go into one text.
_GROUP_SIZE = 2**9
_LONGEST_KEPT = 128
_CACHE_BYTES = 64 * 2**20
# What Python spends on an entry besides its contents.
_ENTRY_BYTES = 130
_PROBES = (
    "",
    " \n",
    "The quick  brown fox's 1,234.5\tjumps;\r\n\r\n  THEY'LL f(x)[0] ** -2 ",
    "a\x04 \x04b \x04 \x00 \x1c\x85 \u00a0\u2028\u3000 \ufeff \ufffd ▁ ▁a a▁ ΟΔΟΣ Σ",
    "\u0301a \u0301\u0323 e\n\u0301 =\u0338 \u0600 a \u0d4e b \u200d \uff9e \u0e33 ´ ¨ ﬁ İ",
    "滚滚长江， こんにちは 한국어 \u1112 \u1161 Привет مرحبا नमस्ते 👩\u200d👧 \U0001f3fb",
    "a" * 300 + " " * 70 + "=" * 130,
)


class WordEncoder:
    def __init__(
        self,
        bounds: WordBounds,
        reference: Callable[[list[str]], Encoded],
        divider: tuple[str, int] | None,
        plain: PlainWords | None,
    ) -> None:
        self._plain = plain
        self._divider = divider
        self._bounds = bounds
        self._reference = reference
        # Each word's ids. Threads read it with no lock, so it is replaced and never emptied.
        self._known: dict[str, bytes] = {}
        self._known_bytes = 0
        self._writing = threading.Lock()

    def encode_batch(self, texts: list[str]) -> Encoded:
        if (size := sum(map(len, texts))) < _SMALLEST_BATCH:
            return self._reference(texts)
        return self._by_word(texts, most_new=size * _MOST_NEW)

    def agrees(self, added: list[str]) -> bool:
        """Whether it passes the probes, which have the `added` tokens in every setting."""
        texts = [*_PROBES, *(f"{token}a{token} b  {token}  {token}\n" for token in added)]
        try:
            expected = self._reference(texts)
        except Exception:  # `tokenizers` raises a bare one if it has no unknown token to give
            return False
        ids, offsets = self._by_word(texts, most_new=np.inf)
        return np.array_equal(ids, expected.ids) and np.array_equal(offsets, expected.offsets)

    def _by_word(self, texts: list[str], most_new: float) -> Encoded:
        words = self._bounds.split(texts)
        utf8, edges, firsts = self._plain.divide(words) if self._plain else words
        buffers = pa.py_buffer(edges), pa.py_buffer(utf8)
        coded = pa.LargeStringArray.from_buffers(len(edges) - 1, *buffers).dictionary_encode()
        # Arrow's `to_numpy` would import pandas.
        distinct = coded.dictionary.to_pylist()
        which = np.from_dlpack(coded.indices).astype(np.intp)
        rows = np.fromiter(map(self._known.get, distinct), object, len(distinct))
        is_new = list(map(is_, rows, repeat(None)))
        new = list(compress(distinct, is_new))
        if sum(map(len, new)) > most_new:
            return self._reference(texts)
        rows[np.flatnonzero(is_new)] = np.fromiter(self._learn(new), object, len(new))
        sizes = np.fromiter(map(len, rows), np.int64, len(rows)) // 4
        counts = sizes[which]
        offsets = np.zeros(len(counts) + 1, np.int64)
        counts.cumsum(out=offsets[1:])
        # For each id of the result, its place among the ids of the distinct words.
        places = np.repeat((sizes.cumsum() - sizes)[which] - offsets[:-1], counts)
        places += np.arange(len(places))
        return Encoded(np.frombuffer(b"".join(rows), np.uint32)[places], offsets[firsts])

    def _learn(self, words: list[str]) -> list[bytes]:
        rows: list[bytes] = []
        for start in range(0, len(words), _WORDS_PER_CALL):
            some = words[start : start + _WORDS_PER_CALL]
            found: dict[str, bytes] = {}
            if self._plain and (plain := list(filter(self._plain.accepts, some))):
                found = _packed(plain, self._plain.encode(plain))
            if others := list(filterfalse(found.__contains__, some)):
                found |= _packed(others, _encode_apart(others, self._reference, self._divider))
            rows += map(found.__getitem__, some)
            for word in compress(some, map(_LONGEST_KEPT.__lt__, map(len, some))):
                del found[word]
            self._keep(found)
        return rows

    def _keep(self, entries: dict[str, bytes]) -> None:
        size = (
            len(entries) * _ENTRY_BYTES + sum(map(len, entries)) + sum(map(len, entries.values()))
        )
        with self._writing:
            if self._known_bytes + size > _CACHE_BYTES:
                self._known, self._known_bytes = {}, 0
            self._known.update(entries)
            self._known_bytes += size


def _encode_apart(
    words: list[str], encode: Callable[[list[str]], Encoded], divider: tuple[str, int] | None
) -> Encoded:
    """Many words to a text where possible, since a text costs about as much as a word."""
    if divider is None:
        return encode(words)
    token, id_ = divider
    between = f"\n{token}\n"
    groups = np.cumsum(list(map(len, words))) // _GROUP_SIZE
    edges = [0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), len(words)]
    ids = encode([between.join([*words[first:stop], ""]) for first, stop in pairwise(edges)]).ids
    ends = np.flatnonzero(ids == id_)
    if len(ends) != len(words):  # One of the words gives that id itself.
        return encode(words)
    return Encoded(np.delete(ids, ends), np.append(0, ends - np.arange(len(ends))))


def _packed(words: list[str], encoded: Encoded) -> dict[str, bytes]:
    ids, spans = encoded.ids.tobytes(), pairwise((encoded.offsets * 4).tolist())
    return {word: ids[first:stop] for word, (first, stop) in zip(words, spans, strict=True)}


def find_divider(reference: Any) -> tuple[str, int] | None:
    """An added token, with its id, that is sure to be found when it is on a line of its own."""
    added = reference.get_added_tokens_decoder()
    if any(token.content.split() != [token.content] for token in added.values()):
        return None
    usable = [
        (token.content, id_)
        for id_, token in sorted(added.items())
        if not token.normalized
        and not (token.special and reference.encode_special_tokens)
        and not (token.lstrip or token.rstrip or token.single_word)
    ]
    # The first is mostly the one for padding, which text seldom spells.
    return usable[0] if usable else None
