"""An encoder that asks `tokenizers` once for each distinct word, as suits T5 and BERT."""

import threading
from collections.abc import Callable
from itertools import compress, filterfalse, pairwise, repeat
from operator import is_
from typing import Any

import numpy as np

from .base import Encoded
from .plain_words import PlainWords
from .word_bounds import WordBounds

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
        words, text_offsets = self._bounds.split(texts)
        coded = words.dictionary_encode()
        distinct = coded.dictionary.to_numpy(zero_copy_only=False).tolist()
        rows = np.fromiter(map(self._known.get, distinct), object, len(distinct))
        is_new = list(map(is_, rows, repeat(None)))
        new = list(compress(distinct, is_new))
        if sum(map(len, new)) > most_new:
            return self._reference(texts)
        rows[np.flatnonzero(is_new)] = np.fromiter(self._learn(new), object, len(new))
        sizes = np.fromiter(map(len, rows), np.int64, len(rows)) // 4
        which = coded.indices.to_numpy().astype(np.intp)
        counts = sizes[which]
        offsets = np.zeros(len(counts) + 1, np.int64)
        counts.cumsum(out=offsets[1:])
        # For each id of the result, its place among the ids of the distinct words.
        places = np.repeat((sizes.cumsum() - sizes)[which] - offsets[:-1], counts)
        places += np.arange(len(places))
        return Encoded(np.frombuffer(b"".join(rows), np.uint32)[places], offsets[text_offsets])

    def _learn(self, words: list[str]) -> list[bytes]:
        rows: list[bytes] = []
        for start in range(0, len(words), _WORDS_PER_CALL):
            some = words[start : start + _WORDS_PER_CALL]
            found: dict[str, bytes] = {}
            if self._plain:
                plain = list(filter(self._plain.accepts, some))
                if (encoded := self._plain.encode(plain)) is not None:
                    found = _packed(plain, encoded)
            if others := list(filterfalse(found.__contains__, some)):
                found |= _packed(others, self._encode_apart(others))
            rows += map(found.__getitem__, some)
            for word in compress(some, map(_LONGEST_KEPT.__lt__, map(len, some))):
                del found[word]
            self._keep(found)
        return rows

    def _encode_apart(self, words: list[str]) -> Encoded:
        """Many words to a text where possible, since a text costs about as much as a word."""
        if self._divider is None:
            return self._reference(words)
        token, id_ = self._divider
        between = f"\n{token}\n"
        groups = np.cumsum(list(map(len, words))) // _GROUP_SIZE
        edges = [0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), len(words)]
        texts = [between.join([*words[first:stop], ""]) for first, stop in pairwise(edges)]
        ids = self._reference(texts).ids
        ends = np.flatnonzero(ids == id_)
        if len(ends) != len(words):  # One of the words gives that id itself.
            return self._reference(words)
        return Encoded(np.delete(ids, ends), np.append(0, ends - np.arange(len(ends))))

    def _keep(self, entries: dict[str, bytes]) -> None:
        size = (
            len(entries) * _ENTRY_BYTES + sum(map(len, entries)) + sum(map(len, entries.values()))
        )
        with self._writing:
            if self._known_bytes + size > _CACHE_BYTES:
                self._known, self._known_bytes = {}, 0
            self._known.update(entries)
            self._known_bytes += size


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
