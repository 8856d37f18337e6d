"""How many bytes of text each token stands for."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .base import Tokenizer
from .located import Located, spelling_table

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
