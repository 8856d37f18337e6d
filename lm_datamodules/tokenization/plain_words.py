"""ASCII words, handed straight to a Unigram model since the stages before it only add a mark."""

import re
from typing import Any

import numpy as np
import tokenizers

from .base import Encoded
from .cuts import Stage

_MARK = "▁"
_PRINTABLE = "".join(map(chr, range(0x21, 0x7F)))
_WORDS_PER_TEXT = 64


class PlainWords:
    def __init__(self, reference: Any, characters: set[str]) -> None:
        self.accepts = re.compile(f"[{re.escape(''.join(sorted(characters)))}]+").fullmatch
        self._bare = tokenizers.Tokenizer(reference.model)
        self._bare.pre_tokenizer = tokenizers.pre_tokenizers.CharDelimiterSplit(" ")
        vocab = self._bare.get_vocab()
        self._opens_word = np.zeros(max(vocab.values()) + 1, bool)
        self._opens_word[[id_ for token, id_ in vocab.items() if token.startswith(_MARK)]] = True

    @staticmethod
    def of(reference: Any, splitters: list[Stage]) -> "PlainWords | None":
        """For a tokenizer that has `WordBounds`, whose normalizers see ASCII a letter at a time."""
        if not (
            isinstance(reference.model, tokenizers.models.Unigram)
            and [stage["type"] for stage in splitters] == ["WhitespaceSplit", "Metaspace"]
            and splitters[1].get("replacement") == _MARK
            and splitters[1].get("prepend_scheme") == "always"
            # So that a word's first token is never the unknown one.
            and reference.model.token_to_id(_MARK) is not None
        ):
            return None
        normalize = reference.normalizer.normalize_str if reference.normalizer else str
        added = [token.content for token in reference.get_added_tokens_decoder().values()]
        may_open_added = {text[:1] for text in (*added, *map(normalize, added))}
        characters = {char for char in _PRINTABLE if normalize(char) == char} - may_open_added
        return PlainWords(reference, characters) if characters else None

    def encode(self, words: list[str]) -> Encoded | None:
        """Of words that it `accepts`. None if their ids cannot be told apart."""
        texts = [
            _MARK + f" {_MARK}".join(words[start : start + _WORDS_PER_TEXT])
            for start in range(0, len(words), _WORDS_PER_TEXT)
        ]
        encodings = self._bare.encode_batch_fast(texts, add_special_tokens=False)
        ids = Encoded.from_lists([encoding.ids for encoding in encodings]).ids
        starts = np.flatnonzero(self._opens_word[ids])
        return Encoded(ids, np.append(starts, len(ids))) if len(starts) == len(words) else None
