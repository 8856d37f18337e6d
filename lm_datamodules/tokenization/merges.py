"""Where BPE leaves a boundary inside a word, whatever the rest of the word is.

Merges on the two sides of a boundary that no token crosses do not affect each other. So between
any two boundaries of a word, its tokens are those of that stretch encoded alone.
"""

from itertools import product
from typing import Any

import msgspec

from .cuts import Stage

# Symbols, enough for the tokens from two different starts to fall into step.
_SETTLING = 24


class Merges:
    def __init__(self, spec: Stage, model: Any) -> None:
        self._spec = spec
        self._model = model
        self._vocab = vocab = spec["vocab"]
        self._longest_from: dict[str, int] = {}
        for token in vocab:
            self._longest_from[token[:1]] = max(len(token), self._longest_from.get(token[:1], 0))
        self._longest = max(self._longest_from.values(), default=0)
        self._has_all_bytes = spec.get("byte_fallback") and all(
            f"<0x{byte:02X}>" in vocab or (byte < 128 and chr(byte) in vocab) for byte in range(256)
        )
        # How many symbols to each side a proof looks at.
        self.reach = 2 * (self._longest + _SETTLING)

    @staticmethod
    def of(spec: Stage, model: Any) -> "Merges | None":
        """None for other models, whose choice at one end of a word can depend on the other."""
        marks_ends = spec.get("continuing_subword_prefix") or spec.get("end_of_word_suffix")
        return Merges(spec, model) if spec["type"] == "BPE" and not marks_ends else None

    def keeps_apart(self, symbol: str) -> bool:
        """Whether this, like any symbol outside the vocabulary, parts the tokens around it."""
        unknown = self._spec.get("unk_token")
        stand_ins = ("<0x", unknown) if unknown else ("<0x",)
        merges = str(msgspec.json.decode(self._spec["merges"]))
        return (
            bool(self._has_all_bytes or unknown)
            and not self._spec.get("ignore_merges")
            and not any(symbol in token for token in self._vocab)
            and not any(part in merges for part in stand_ins)
        )

    def never_joins(self, symbols: str, at: int) -> bool:
        return self._knows(symbols[at]) and self._next_boundaries(symbols, at) == {at}

    def leaves_boundary(self, symbols: str, at: int) -> bool:
        """Try every place where the word may have a boundary, some way to each side of `at`."""
        if min(at, len(symbols) - at) < self.reach or not all(map(self._knows, set(symbols))):
            return False
        starts = self._next_boundaries(symbols, at - self._longest - _SETTLING)
        stops = self._next_boundaries(symbols, at + _SETTLING)
        return all(
            self._ids(symbols[start:stop])
            == self._ids(symbols[start:at]) + self._ids(symbols[at:stop])
            for start, stop in product(starts, stops)
        )

    def _next_boundaries(self, symbols: str, at: int) -> set[int]:
        """One of these is a boundary: `at`, or the end of a token that could cross it."""
        return {at} | {
            stop
            for start in range(at - self._longest, at)
            for stop in range(at + 1, start + self._longest_from.get(symbols[start], 0) + 1)
            if symbols[start:stop] in self._vocab
        }

    def _knows(self, symbol: str) -> bool:
        return bool(self._has_all_bytes or symbol in self._vocab)

    def _ids(self, symbols: str) -> list[int]:
        return [token.id for token in self._model.tokenize(symbols)]
