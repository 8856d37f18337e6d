"""Cuts in any script, each proved by running the tokenizer's own stages on the text around it.

The stages that are recognized here look only a few characters to each side, so what they do at a
place in a window is what they do there in the whole text.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from .base import Cut
from .cuts import (
    LOCAL_NORMALIZERS,
    WHITESPACE_SPLITTERS,
    Stage,
    splits_by_known_pattern,
    stages_of,
)
from .merges import Merges

_MARK = "▁"
# A private-use character. It takes the mark that SentencePiece puts before a text.
_LEAD = "\U0010fffd"
_LIKELY = (re.compile(r"\s(?<=\S\s)"), re.compile(r"\W(?<=\w\W)"))
_TRIES = 12
# Further than this from an added token, words are as they would be without it.
_CLEARANCE = 2


class ProbedCuts:
    def __init__(self, reference: Any, part_of: Callable[[str], Any]) -> None:
        normalizers = stages_of(part_of("normalizer"))
        splitters = stages_of(part_of("pre_tokenizer"))
        self._reference = reference
        self._merges = merges = Merges.of(part_of("model"), reference.model)
        self._is_sentencepiece = bool(
            merges and _only_marks_spaces(normalizers, splitters) and merges.keeps_apart(_LEAD)
        )
        self._has_local_words = (
            bool(splitters)
            and all(map(_is_local_normalizer, normalizers))
            and all(map(_is_local_splitter, splitters))
        )
        self._splits_at_marks = any(
            stage["type"] == "Metaspace" and stage.get("split", True) for stage in splitters
        )
        self._drops_spaces = any(stage["type"] in WHITESPACE_SPLITTERS for stage in splitters[:1])
        self._groups_digits = "{1,3}" in str(splitters)
        added = {token["content"] for token in part_of("added_tokens")}
        marked = {token.replace(" ", _MARK) for token in added}
        self._added = marked if self._is_sentencepiece else added | {*map(self._normalized, added)}
        self._added.discard("")
        self._reach = max(map(len, self._added), default=0) + 16
        self._window = 2 * self._reach + (merges.reach if merges else 0)

    def find(self, text: str, start: int, stop: int) -> Cut | None:
        """A cut in `[start, stop)`. It tries a few places, so text that has none costs little."""
        if not (self._is_sentencepiece or self._has_local_words):
            return None
        window = self._window
        for at in _places(text, max(start, window), min(stop, len(text) - window)):
            left, right = text[at - window : at], text[at : at + window]
            # Added tokens and word patterns take in runs of whitespace, however long.
            if left[-1].isspace() and (left[-2].isspace() or right[0].isspace()):
                continue
            if self._is_sentencepiece and self._parts_symbols(left, right):
                return Cut(at, _LEAD)
            if self._has_local_words and not left[-1].isspace() and self._parts_words(left, right):
                return Cut(at)
        return None

    def _parts_symbols(self, left: str, right: str) -> bool:
        """SentencePiece's BPE runs over the text itself, with a mark for each space."""
        assert self._merges
        symbols, at = (left + right).replace(" ", _MARK), len(left)
        if self._merges.never_joins(symbols, at):
            return not self._is_near_added(symbols, at, _CLEARANCE)
        return (
            not (self._splits_at_marks and _MARK in symbols)
            and self._merges.leaves_boundary(symbols, at)
            and not self._is_near_added(symbols, at, self._merges.reach)
        )

    def _parts_words(self, left: str, right: str) -> bool:
        # Runs of combining marks are reordered, and digits are grouped from the first of them.
        if unicodedata.category(right[0]).startswith("M"):
            return False
        raw = left + right
        before, after, both = map(self._normalized, (left, right, raw))
        if before + after != both or min(len(before), len(after)) < self._reach:
            return False
        if before[-1].isspace() and not self._drops_spaces:
            return False
        if self._groups_digits and not (before[-1].isalpha() or after[0] in " \n"):
            return False
        firsts, lasts, words = map(self._words, (before, after, both))
        if firsts and lasts and firsts + lasts == words:
            clearance = _CLEARANCE
        elif (
            self._merges
            and len(firsts) == len(lasts) == 1
            and [firsts[0] + lasts[0]] == words
            and both.split() == [both]
            and self._merges.leaves_boundary(words[0], len(firsts[0]))
        ):
            clearance = self._window
        else:
            return False
        return not (
            self._is_near_added(raw, len(left), clearance)
            or self._is_near_added(both, len(before), clearance)
        )

    def _is_near_added(self, text: str, at: int, clearance: int) -> bool:
        return any(
            token in text[max(0, at - clearance - len(token)) : at + clearance + len(token)]
            for token in self._added
        )

    def _normalized(self, text: str) -> str:
        normalizer = self._reference.normalizer
        return text if normalizer is None else str(normalizer.normalize_str(text))

    def _words(self, text: str) -> list[str]:
        return [word for word, _ in self._reference.pre_tokenizer.pre_tokenize_str(text)]


def _places(text: str, start: int, stop: int) -> Iterator[int]:
    """Before whitespace, then after a word, then anywhere."""
    likely = (islice(pattern.finditer(text, start, stop), _TRIES) for pattern in _LIKELY)
    ends = (found.start() for found in chain.from_iterable(likely))
    return chain(ends, range(start, stop)[:_TRIES])


def _is_local_normalizer(stage: Stage) -> bool:
    if stage["type"] == "Replace":
        return stage["pattern"] in ({"String": " "}, {"Regex": " {2,}"})
    return stage["type"] in {*LOCAL_NORMALIZERS, "Strip"}


def _is_local_splitter(stage: Stage) -> bool:
    local = {*WHITESPACE_SPLITTERS, "ByteLevel", "Metaspace", "Digits", "Punctuation"}
    return stage["type"] in local or splits_by_known_pattern(stage)


def _only_marks_spaces(normalizers: list[Stage], splitters: list[Stage]) -> bool:
    """The ways in which Llama 2, Mistral and Gemma write down the same pipeline."""
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": _MARK}
    if replace in normalizers:
        # Gemma goes on to split at spaces, of which none are left.
        return all(
            stage in (replace, {"type": "Prepend", "prepend": _MARK}) for stage in normalizers
        ) and all(stage.get("pattern") == {"String": " "} for stage in splitters)
    return not normalizers and [stage.get("replacement") for stage in splitters] == [_MARK]
