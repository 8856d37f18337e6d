"""Ids together with the bytes of the text that each one stands for."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .base import Tokenizer

_KEPT_TABLES = 4
_Table: TypeAlias = tuple[NDArray[np.object_], NDArray[np.int64], bool]
_tables: dict[str, _Table] = {}


class Located(NamedTuple):
    """Token i is `utf8[starts[i]:ends[i]]`."""

    ids: NDArray[np.uint32]
    utf8: bytes
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]


def encode_located(tokenizer: Tokenizer, texts: list[str]) -> list[Located | None]:
    """None for a text that the tokens do not spell, if the tokenizer has no offsets either."""
    spellings, lengths, adds_no_bytes = spelling_table(tokenizer)
    all_ids, offsets = tokenizer.encode_batch(texts)
    located: list[Located | None] = []
    rows = np.split(all_ids, offsets[1:-1]) if texts else []
    for text, ids in zip(texts, rows, strict=True):
        # Tokens that spell the text are placed by their lengths, far faster than by offsets.
        utf8, ends = text.encode(), (sizes := lengths.take(ids)).cumsum()
        is_as_long = len(utf8) == (ends[-1] if len(ends) else 0)
        if is_as_long and (adds_no_bytes or b"".join(spellings.take(ids).tolist()) == utf8):
            located.append(Located(ids, utf8, ends - sizes, ends))
        else:
            located.append(None)
    others = [row for row, one in enumerate(located) if one is None]
    if others and (found := tokenizer.character_offsets([texts[row] for row in others])):
        for row, pairs in zip(others, found, strict=True):
            utf8 = texts[row].encode()
            begins_character = np.frombuffer(utf8 + b" ", np.uint8) & 0xC0 != 0x80
            edges = np.flatnonzero(begins_character)[np.array(pairs, np.int64).reshape(-1, 2)]
            if len(edges) == len(rows[row]):
                located[row] = Located(rows[row], utf8, edges[:, 0], edges[:, 1])
    return located


def spelling_table(tokenizer: Tokenizer) -> _Table:
    """Each id's spelling, their lengths, and `adds_no_bytes()`."""
    if (table := _tables.get(tokenizer.digest)) is None:
        spelled = tokenizer.spellings()
        lengths = np.fromiter(map(len, spelled), np.int64)
        table = np.array(spelled, object), lengths, tokenizer.adds_no_bytes()
        if len(_tables) >= _KEPT_TABLES:
            _tables.clear()
        _tables[tokenizer.digest] = table
    return table


Ints = NDArray[np.int64]


def spelled_sizes(tokenizer: Tokenizer, ids: Ints, text_starts: Sequence[int]) -> Ints | None:
    """Each token's bytes, from the ids alone. None if they may not spell the text.

    A text begins at the first ordinary token from each of `text_starts`. Special tokens count 0.
    """
    if not tokenizer.spells(ids) or ids.max(initial=0) >= tokenizer.vocab_size:
        return None
    spellings, lengths, _ = spelling_table(tokenizer)
    sizes = np.where(is_special(tokenizer, ids), 0, lengths.take(ids))
    if tokenizer.adds_a_space():
        ordinary = np.flatnonzero(sizes)
        found = np.unique(np.searchsorted(ordinary, text_starts))
        for first in ordinary[found[found < len(ordinary)]]:
            sizes[first] -= spellings[ids[first]].startswith(b" ")
    return sizes


def is_special(tokenizer: Tokenizer, ids: Ints) -> NDArray[np.bool_]:
    """Whether each id is a marker, which stands for no text."""
    return np.isin(ids, tokenizer.marker_ids())


def byte_ends(tokenizer: Tokenizer, located: Located) -> Ints:
    """Where each token ends, so that every byte has one token. Dropped bytes go to the next."""
    lengths = spelling_table(tokenizer)[1].take(located.ids)
    starts, ends = located.starts, located.ends.copy()
    # Offsets give a whole character to each of the tokens that share it.
    for at in np.flatnonzero(starts[1:] < ends[:-1])[::-1]:
        ends[at] = np.clip(ends[at + 1] - lengths[at + 1], starts[at], ends[at])
    return np.maximum.accumulate(ends)
