"""datatrove and nanotron: `X.ds`, perhaps with `.index`, `.metadata` and `.loss` beside it."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..shard import Region
from .raw import open_raw
from .token_file import Head, TokenFile, damaged, item_size_of, unsigned


def open_datatrove(head: Head, dtype: np.dtype[Any] | None) -> TokenFile:
    index, metadata, loss = (head.sidecar(f".ds.{end}") for end in ("index", "metadata", "loss"))
    tokenizer = item_size = None
    if metadata:
        tokenizer, item_size = _read_metadata(head, metadata)
    if index:
        if not index.size or index.size % 8:
            raise damaged(index, f"{index.size:,} bytes are no list of document ends")
        indexed = item_size_of(head, index.number(index.size - 8, 8), index)
        if item_size not in (None, indexed):
            raise damaged(index, f"it implies {indexed}-byte ids, and the metadata {item_size}")
        item_size = indexed
    file = open_raw(head, unsigned(item_size, dtype) if item_size else dtype)
    shard = file.shard
    if index:
        ends = Region(index.path, "<u8", index.size // 8)
        shard = replace(shard, ends=ends, documents=ends.count)
    if loss:
        if loss.size != shard.count:
            raise damaged(loss, f"it has {loss.size:,} bytes for {shard.count:,} tokens")
        shard = replace(shard, loss_mask=Region(loss.path, "u1", loss.size))
    kind = f"datatrove {np.dtype(file.dtype).name}"
    return TokenFile(head, file.dtype, shard, kind, tokenizer, tuple(filter(None, (index, loss))))


def _read_metadata(head: Head, metadata: Head) -> tuple[str, int]:
    """The tokenizer's name and the size of an id."""
    try:
        first, second, *_ = metadata.content.decode().splitlines()
        name, size = first.rsplit("|", 1) if "|" in first else (first, "2")
        item_size, count = int(size), int(second)
    except ValueError as error:
        raise damaged(metadata, "it does not give a tokenizer and then a token count") from error
    if item_size_of(head, count, metadata) != item_size:
        raise damaged(head, f"its metadata says {count:,} ids of {item_size} bytes")
    return name.removesuffix(f"|{size}"), item_size
