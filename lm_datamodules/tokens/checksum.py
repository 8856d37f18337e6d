"""A checksum of tokens and document ends that does not depend on where shards are cut.

It is the sum of `value * BASE**position` modulo 2**64, so pieces can be summed apart and combined.
It guards against accidents, not against attacks.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_MODULUS = 2**64
_BASE = 0x9E3779B97F4A7C15
# What a document's end adds to the value of its last token.
_END = 0xD1B54A32D192ED03
_POWERS = np.cumprod(np.array([1] + [_BASE] * (2**14 - 1), np.uint64))


def checksum(tokens: NDArray[Any], ends: NDArray[np.int64]) -> int:
    total = 0
    for start in range(0, len(tokens), len(_POWERS)):
        values = tokens[start : start + len(_POWERS)].astype(np.uint64)
        first, last = ends.searchsorted([start + 1, start + len(values) + 1])
        values[ends[first:last] - start - 1] += np.uint64(_END)
        total = combine(total, int(values @ _POWERS[: len(values)]), start)
    return total


def combine(total: int, piece: int, position: int) -> int:
    """Add the checksum of a piece that starts at `position`."""
    return (total + piece * pow(_BASE, position, _MODULUS)) % _MODULUS
