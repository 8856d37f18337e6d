"""Reading the stores that `PromptDM` writes."""

import copy
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from .shard import Shard
from .token_store import TokenStore

_HASHED_AT_ONCE = 2**22


def prompt_and_target(store: TokenStore, number: int) -> tuple[NDArray[Any], str]:
    """Of a whole store that `PredictionEncoder` wrote."""
    for shard in store.shards:
        if number < (shard.documents or 0):
            break
        number -= shard.documents or 0
    assert shard.ends is not None
    assert shard.loss_mask is not None
    ends = shard.ends()
    span = slice(ends[number - 1] if number else 0, ends[number])
    ids, is_target = shard.tokens()[span], shard.loss_mask()[span].astype(bool)
    return ids[~is_target], ids[is_target][:-1].astype(np.uint8).tobytes().decode()


def as_released(store: TokenStore) -> TokenStore:
    """With the fingerprint that checkpoints hold: a hash of its tokens, its ends and its mask."""
    hasher = xxhash.xxh3_64()
    for shard in store.shards:
        _hash(hasher, shard, shard.tokens)
    for ends in store.document_ends():
        hasher.update(ends.astype(np.int64).tobytes())
    for shard in store.shards:
        _hash(hasher, shard, shard.loss_mask)
    store = copy.copy(store)
    store._checksum = hasher.hexdigest()
    return store


def _hash(hasher: xxhash.xxh3_64, shard: Shard, array: Any) -> None:
    # Mapped anew each time, so that what was read does not stay resident.
    for start in range(0, shard.count, _HASHED_AT_ONCE):
        hasher.update(array()[start : start + _HASHED_AT_ONCE].tobytes())
