"""Finding a text, whose first and last tokens depend on what is around it."""

import numpy as np

from ...tokenization import Tokenizer
from ...tokens import TokenStore
from .scan import MOST_PLACES, find_passages

# The most tokens at either end that are taken to depend on the context.
_EDGE = 6


def find_text(
    text: str, tokenizer: Tokenizer, store: TokenStore
) -> tuple[list[tuple[int, int]], bool]:
    """The spans of tokens that spell `text`, and whether the search ran to the end."""
    ids = tokenizer.encode(text)
    needles = [ids]
    if len(ids) < len(text.encode()):
        needles += [tokenizer.encode(f" {text}"), _core(ids, tokenizer)]
    arrays = [np.array(needle, np.uint32) for needle in needles if needle]
    places = find_passages(arrays, store, range(len(store)), None) if arrays else []
    spans = set()
    for needle, starts in zip(arrays, places, strict=True):
        margin = _EDGE + 2 if len(needle) < len(ids) else 0
        for start in starts:
            low = max(0, start - margin)
            around = store.read(low, start + len(needle) + margin).tolist()
            first, stop = 0, len(around)
            if text not in tokenizer.decode(around):
                continue
            while first <= start - low and text in tokenizer.decode(around[first + 1 :]):
                first += 1
            while text in tokenizer.decode(around[first : stop - 1]):
                stop -= 1
            spans.add((low + first, low + stop))
    return sorted(spans), all(len(starts) < MOST_PLACES for starts in places)


def _core(ids: list[int], tokenizer: Tokenizer) -> list[int]:
    """Without the first and the last word."""

    def splits_at(at: int) -> bool:
        return len(tokenizer.decode(ids[at - 1 : at + 1]).split()) > 1

    first = next(filter(splits_at, range(1, min(_EDGE, len(ids)))), _EDGE)
    stop = next(filter(splits_at, range(len(ids) - 1, 0, -1)[:_EDGE]), len(ids) - _EDGE)
    return ids[first:stop] if first < stop else ids[1:-1]
