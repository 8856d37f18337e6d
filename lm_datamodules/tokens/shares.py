"""The same share of each file of tokens, so that more files move no token to another split."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..cache import digest_of
from ..storage import part_of
from . import TokenStore
from .shard import Shard
from .splits import Portion


def share_of_each(store: TokenStore, portion: Portion, vocab_size: int | None) -> TokenStore:
    """Unlike `TokenStore.select`, this reads no document ends until they are needed."""
    shards = [_between(shard, *portion.bounds(shard.count)) for shard in store.shards]
    checksum = digest_of([store.fingerprint, str(portion.low), str(portion.high)])
    share = TokenStore(shards, store.label, checksum, vocab_size=vocab_size)
    share.index_files = store.index_files
    return share


def _between(shard: Shard, start: int, stop: int) -> Shard:
    return replace(
        shard,
        count=stop - start,
        tokens=partial(_slice, shard.tokens, start, stop),
        ends=partial(_ends, shard.ends, start, stop) if shard.ends else None,
        documents=None,
        loss_mask=partial(_slice, shard.loss_mask, start, stop) if shard.loss_mask else None,
    )


def _slice(array: Callable[[], Any], start: int, stop: int) -> Any:
    return part_of(array(), start, stop)


def _ends(all_ends: Callable[[], Any], start: int, stop: int) -> NDArray[np.int64]:
    ends = np.asarray(all_ends()).astype(np.int64, copy=False)
    return np.asarray(np.append(ends[(start < ends) & (ends < stop)], stop) - start)
