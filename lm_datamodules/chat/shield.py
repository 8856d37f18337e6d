"""Keeping a message as text where it spells a special token.

The template sees a stand-in for each such spelling, so every special token in what it renders is
its own. The stand-ins are then encoded as the text that they stand for.
"""

import re
from typing import Any

import numpy as np

from ..tokenization import Tokenizer
from ..tokenization.located import Located, encode_located
from .layouts import bad_record

# Digits come through trimming, escaping and changes of case. No end of these is also their start.
_OPENING = "58203917460"
_STAND_IN = re.compile(rf"({_OPENING}[0-9]{{6}})")


class Shield:
    def __init__(self, specials: tuple[str, ...]) -> None:
        self._is_on = bool(specials)
        # `str` escapes what does not print with a backslash.
        self._signs = {_OPENING, *(sign for text in specials for sign in (text[0], repr(text)[1]))}
        # The opening is hidden too, so that no message can spell a stand-in.
        spellings = sorted((*specials, _OPENING), key=len, reverse=True)
        self._stand_ins = {text: f"{_OPENING}{at:06}" for at, text in enumerate(spellings)}
        self._spellings = {stand_in: text for text, stand_in in self._stand_ins.items()}
        self._pattern = re.compile("|".join(map(re.escape, spellings)))

    def hide(self, value: Any) -> Any:
        """`value` with stand-ins in all of its strings."""
        # Nearly all text has none, and one look for a few characters shows it.
        if not self._is_on or not any(map(str(value).__contains__, self._signs)):
            return value
        if isinstance(value, str):
            return self._pattern.sub(lambda found: self._stand_ins[found[0]], value)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(one) for key, one in value.items()}
        return [*map(self.hide, value)] if isinstance(value, list | tuple) else value

    def is_in(self, text: str) -> bool:
        return self._is_on and _OPENING in text

    def reveal(self, text: str) -> str:
        if not self.is_in(text):
            return text
        return _STAND_IN.sub(lambda found: self._spellings.get(found[0], found[0]), text)

    def encode(self, text: str, tokenizer: Tokenizer) -> Located:
        """Places are those in `text`: each token of a spelling lies over its whole stand-in."""
        ids, starts, ends, at = [], [], [], 0
        for piece in filter(None, _STAND_IN.split(text)):
            size = len(piece.encode())
            if spelling := self._spellings.get(piece):
                tokens = _encode_piece(spelling, tokenizer.without_specials(), is_first=not at)
                if spelling != _OPENING and tokenizer.token_to_id(spelling) in tokens.ids.tolist():
                    cause = f"it spells {spelling}, which the tokenizer cannot encode as text"
                    raise bad_record(cause, "Take that out with transform=")
                zeros = np.zeros_like(tokens.starts)
                tokens = tokens._replace(starts=zeros, ends=zeros + size)
            else:
                tokens = _encode_piece(piece, tokenizer, is_first=not at)
            ids.append(tokens.ids)
            starts.append(tokens.starts + at)
            ends.append(tokens.ends + at)
            at += size
        return Located(np.hstack(ids), text.encode(), np.hstack(starts), np.hstack(ends))


def _encode_piece(piece: str, tokenizer: Tokenizer, is_first: bool) -> Located:
    """A newline before it takes the space that SentencePiece puts at the start of a text."""
    alone, led = encode_located(tokenizer, [piece, f"\n{piece}"])
    count = len(newline := tokenizer.encode("\n"))
    if not is_first and led and led.ids[:count].tolist() == newline:
        starts, ends = (np.maximum(edges[count:] - 1, 0) for edges in (led.starts, led.ends))
        return Located(led.ids[count:], piece.encode(), starts, ends)
    return placed(alone)


def placed(tokens: Located | None) -> Located:
    if tokens is None:
        raise bad_record(
            "the tokenizer cannot tell where its tokens lie in this text",
            "Use one that has a tokenizer.json",
        )
    return tokens
