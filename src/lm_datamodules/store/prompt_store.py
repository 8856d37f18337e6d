"""Prompts and targets as a store in memory, in which only the targets are scored."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..sources.prompt_records import Record
from .recipe import Encoding
from .shard import Shard
from .token_store import TokenStore

_BATCH = 4096


def encode_prompts(texts: Sequence[str], encoding: Encoding) -> list[NDArray[np.uint32]]:
    rows = _encode(texts, encoding)
    if (bos := encoding.bos) is None:
        return rows
    return [row if row[:1].tolist() == [bos] else np.insert(row, 0, bos) for row in rows]


def shorten_prompt(ids: NDArray[np.uint32], length: int, encoding: Encoding) -> NDArray[np.uint32]:
    """Keep its end, which the target follows on from, and its BOS."""
    if len(ids) <= length:
        return ids
    kept = int(encoding.bos is not None)
    return np.concatenate([ids[:kept], ids[len(ids) - length + kept :]])


def prompt_store(
    records: Sequence[Record], encoding: Encoding, width: int, label: str
) -> tuple[TokenStore, int]:
    """A document of at most `width` tokens per record, and how many records had to be cut."""
    prompts = encode_prompts([record.prompt for record in records], encoding)
    targets = _encode([record.target for record in records], encoding)
    pieces = []
    shortened = 0
    for prompt, target in zip(prompts, targets, strict=True):
        if encoding.eos is not None and target[-1:].tolist() != [encoding.eos]:
            target = np.insert(target, len(target), encoding.eos)
        shortened += len(prompt) + len(target) > width
        # The prompt gives way to the target, down to half of the row.
        prompt = shorten_prompt(prompt, max(width - len(target), width // 2), encoding)
        pieces += [prompt, target[: width - len(prompt)]]
    lengths = np.array([len(piece) for piece in pieces], np.int64)
    arrays = (
        np.concatenate([np.empty(0, np.uint32), *pieces]).astype(encoding.dtype),
        lengths.cumsum()[1::2].copy(),
        np.repeat((np.arange(len(pieces)) % 2).astype(np.uint8), lengths),
    )
    tokens, ends, mask = (partial(np.asarray, array) for array in arrays)
    checksum = xxhash.xxh3_64_hexdigest(b"".join(array.tobytes() for array in arrays))
    shard = Shard(label, int(lengths.sum()), tokens, ends, len(records), mask)
    return TokenStore([shard], label, checksum), shortened


def _encode(texts: Sequence[str], encoding: Encoding) -> list[NDArray[np.uint32]]:
    rows = []
    for start in range(0, len(texts), _BATCH):
        ids, offsets = encoding.tokenizer.encode_batch(list(texts[start : start + _BATCH]))
        rows += [ids[first:stop] for first, stop in pairwise(offsets.tolist())]
    return rows
