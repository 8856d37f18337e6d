"""MosaicML streaming: a forked MDS writer for each core, with rows as uncompressed bytes."""

import sys
from collections.abc import Iterator
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DataLoader

from ..job import Job
from .tuning import data_loader, encode, hf_batch, id_type, text_batches

# Its image datasets go unused, and would need a torchvision built for the torch at hand.
sys.modules["streaming.vision"] = ModuleType("streaming.vision")

from streaming import LocalDataset, MDSWriter, StreamingDataset  # noqa: E402
from streaming.base.util import merge_index  # noqa: E402

PACKAGES = ("mosaicml-streaming", "tokenizers", "torch")


# Forks find the tokenizer here, which saves pickling it.
_inherited: dict[str, Any] = {}


def prepare(job: Job, tokenizer: Any) -> list[tuple[Path, NDArray[Any]]]:
    """Returns each writer's folder, and the ids that did not fill a row."""
    _inherited["tokenizer"] = tokenizer
    with get_context("fork").Pool(job.cores) as pool:
        parts = pool.map(partial(_write, job), job.files, chunksize=1)
    merge_index(str(job.output), keep_local=True)
    return parts


def tokens(parts: list[tuple[Path, NDArray[Any]]]) -> Iterator[NDArray[Any]]:
    """Read the rows back."""
    for folder, tail in parts:
        rows = LocalDataset(str(folder))
        yield from (np.frombuffer(rows[index]["ids"], tail.dtype) for index in range(len(rows)))
        yield tail


def loader(job: Job, tokenizer: Any) -> DataLoader[Any]:
    """Its StreamingDataset, or the LocalDataset that it offers for files on disk."""
    collate = partial(collate_bytes, id_type(tokenizer))
    if job.variant == "LocalDataset":
        return data_loader(LocalDataset(str(job.output)), job, shuffle=True, collate_fn=collate)
    rows = StreamingDataset(local=str(job.output), shuffle=True, batch_size=job.batch_size)
    return data_loader(rows, job, collate_fn=collate)


def _write(job: Job, file: str) -> tuple[Path, NDArray[Any]]:
    tokenizer = _inherited["tokenizer"]
    folder = job.output / Path(file).stem
    tail = np.empty(0, id_type(tokenizer))
    with MDSWriter(out=str(folder), columns={"ids": "bytes"}) as writer:
        for texts in text_batches(file):
            ids = np.concatenate([tail, encode(texts, tokenizer)])
            ids, tail = np.split(ids, [len(ids) - len(ids) % job.seq_len])
            for row in ids.reshape(-1, job.seq_len):
                writer.write({"ids": row.tobytes()})
    return folder, tail


def collate_bytes(dtype: np.dtype[Any], rows: list[dict[str, bytes]]) -> Any:
    ids = np.frombuffer(b"".join(row["ids"] for row in rows), dtype)
    return hf_batch(ids.reshape(len(rows), -1))
