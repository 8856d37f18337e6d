"""MosaicML streaming: shards of its default 64 MiB, with rows as uncompressed bytes."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

# First, since it makes `streaming` importable.
from ..contenders.mosaic import MDSWriter, StreamingDataset, collate_bytes
from .corpus import BATCH_SIZE, blocks

# isort: split
import boto3.s3.transfer  # noqa: F401  (it would import this while the clock runs)
from streaming import StreamingDataLoader

PACKAGES = ("mosaicml-streaming", "boto3")


def write(folder: Path) -> None:
    with MDSWriter(out=str(folder), columns={"ids": "bytes"}) as writer:
        for block in blocks():
            for row in block:
                writer.write({"ids": row.tobytes()})


def open_loader(url: str, cache: str, state: Any) -> tuple[Any, Any]:
    rows = StreamingDataset(remote=url, local=cache, shuffle=True, batch_size=BATCH_SIZE)
    collate = partial(collate_bytes, np.dtype(np.uint16))
    loader = StreamingDataLoader(rows, batch_size=BATCH_SIZE, drop_last=True, collate_fn=collate)
    if state:
        loader.load_state_dict(state)
    return iter(loader), loader.state_dict
