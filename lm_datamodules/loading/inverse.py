"""The order backwards: from a source's row to its position."""

from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from ..hashing import key_of, scramble
from .interleaving import _Node
from .mixture_order import MixtureOrder
from .order import Order
from .permutation import _ROUNDS, _SORTED_UP_TO, permute


def unpermute(items: NDArray[np.int64], size: int, *key: int | str) -> NDArray[np.int64]:
    """The indexes at which `permute` gives `items`."""
    if size <= _SORTED_UP_TO:
        return np.argsort(permute(np.arange(size), size, *key))[items]
    keys = [key_of(*key, round_) for round_ in range(_ROUNDS)]
    bits = (size - 1).bit_length()
    low_bits = np.uint64(bits // 2)
    low_mask, high_mask = (np.uint64(2**count - 1) for count in (bits // 2, bits - bits // 2))
    indexes, outside = items.astype(np.uint64), np.arange(len(items))
    while len(outside):
        high, low = indexes[outside] >> low_bits, indexes[outside] & low_mask
        for high_key, low_key in zip(keys[-2::-2], keys[::-2], strict=True):
            low ^= scramble(high, low_key) & low_mask
            high ^= scramble(low, high_key) & high_mask
        indexes[outside] = stepped = high << low_bits | low
        outside = outside[stepped >= size]
    return indexes.astype(np.int64)


def turns_of(order: Order, source: str, pass_: int, rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """How many rows the source has given before each of these, in this pass of its own."""
    own = order.sources[source]
    if own.shuffle:
        rows = unpermute(rows, own.pass_rows, *own.key, pass_)
    return pass_ * own.pass_rows + rows


def position_of(order: Order, source: str, turn: int) -> int | None:
    """Where the source gives its row number `turn`, if it ever does."""
    if not isinstance(order, MixtureOrder):
        return turn
    stops = [*(phase.position for phase in order._phases[1:]), order.pass_rows]
    for phase, stop in zip(order._phases, stops, strict=True):
        if (since := turn - phase.counts.get(source, 0)) >= 0:
            place = _place_of(phase.interleaving._root, source, since)
            if place is not None and phase.position + place < stop:
                return phase.position + place
    return None


def _place_of(node: _Node, source: str, turn: int) -> int | None:
    """Among the positions that reach `node`."""
    if not node.children:
        return turn if node.name == source else None
    left, right = node.children
    top, bottom = Fraction(left.weight / node.weight).as_integer_ratio()
    if (place := _place_of(left, source, turn)) is not None:
        return ((place + 1) * bottom - bottom // 2 - 1) // top
    if (place := _place_of(right, source, turn)) is not None:
        return (place * bottom + bottom // 2) // (bottom - top)
    return None
