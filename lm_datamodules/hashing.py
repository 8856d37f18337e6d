"""Randomness as a pure function of whole numbers, so that no library upgrade can change it."""

import hashlib

import numpy as np
from numpy.typing import NDArray


def key_of(*parts: int | str) -> np.uint64:
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return np.uint64(int.from_bytes(digest[:8], "little"))


def scramble(values: NDArray[np.uint64], key: np.uint64) -> NDArray[np.uint64]:
    """A keyed bijection on 64-bit words, with the multipliers of SplitMix64."""
    mixed = (values + key) * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(30)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(27)
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return mixed
