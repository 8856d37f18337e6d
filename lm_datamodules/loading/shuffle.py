"""A seeded shuffle of `range(size)` whose items are computed on demand, in constant memory.

Checkpoints rely on the same seed giving the same order in every release: do not change it.
"""

import numpy as np
from numpy.typing import NDArray

from ..hashing import key_of, scramble

# A Feistel network shuffles a handful of items unevenly, so those are sorted by hash instead.
_SORTED_UP_TO = 4096
_ROUNDS = 6


def permute(indexes: NDArray[np.int64], size: int, *key: int | str) -> NDArray[np.int64]:
    """The items at `indexes` of the shuffle that `key` names."""
    if size <= _SORTED_UP_TO:
        return np.argsort(scramble(np.arange(size, dtype=np.uint64), key_of(*key)))[indexes]
    keys = [key_of(*key, round_) for round_ in range(_ROUNDS)]
    bits = (size - 1).bit_length()
    items = _feistel(indexes.astype(np.uint64), bits, keys)
    # Cycle walking: the network permutes a power of two, so step on until back inside the range.
    outside = np.flatnonzero(items >= size)
    while len(outside):
        items[outside] = stepped = _feistel(items[outside], bits, keys)
        outside = outside[stepped >= size]
    return items.astype(np.int64)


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


def _feistel(values: NDArray[np.uint64], bits: int, keys: list[np.uint64]) -> NDArray[np.uint64]:
    low_bits = np.uint64(bits // 2)
    high_bits = np.uint64(bits) - low_bits
    one = np.uint64(1)
    low_mask, high_mask = (one << low_bits) - one, (one << high_bits) - one
    high, low = values >> low_bits, values & low_mask
    for high_key, low_key in zip(keys[::2], keys[1::2], strict=True):
        high ^= scramble(low, high_key) & high_mask
        low ^= scramble(high, low_key) & low_mask
    return np.asarray(high << low_bits | low)
