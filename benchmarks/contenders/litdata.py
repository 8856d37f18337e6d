"""litdata: `optimize` with a forked worker for each core, then its loader for token blocks."""

import json
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from litdata import StreamingDataset, TokensLoader, optimize
from numpy.typing import NDArray
from torch.utils.data import DataLoader

from ..job import Job
from .tuning import data_loader, encode, hf_batch, id_type, text_batches

PACKAGES = ("litdata", "tokenizers", "torch")


def prepare(job: Job, tokenizer: Any) -> tuple[Path, np.dtype[Any]]:
    """An item is a whole batch of documents, which spares it work for each."""
    for name in ("DATA_OPTIMIZER_CACHE_FOLDER", "DATA_OPTIMIZER_DATA_CACHE_FOLDER"):
        os.environ[name] = str(job.output / name.lower())
    optimize(
        partial(_encoded, job.files, tokenizer),
        inputs=list(range(len(job.files))),
        output_dir=str(job.output / "chunks"),
        chunk_bytes="64MB",
        item_loader=TokensLoader(),
        num_workers=job.cores,
        start_method="fork",
        reorder_files=False,
        keep_data_ordered=True,
        verbose=False,
    )
    return job.output / "chunks", id_type(tokenizer)


def tokens(prepared: tuple[Path, np.dtype[Any]]) -> Iterator[NDArray[Any]]:
    """Read the chunks past their headers, since its loader drops the tail of each."""
    folder, dtype = prepared
    for chunk in json.loads((folder / "index.json").read_text())["chunks"]:
        yield np.fromfile(folder / chunk["filename"], dtype, offset=4 * (chunk["chunk_size"] + 2))


def loader(job: Job, tokenizer: Any) -> DataLoader[Any]:
    """A plain DataLoader, which does less for each batch than its resumable one."""
    blocks = StreamingDataset(
        str(job.output / "chunks"), item_loader=TokensLoader(job.seq_len), shuffle=True
    )
    return data_loader(blocks, job, collate_fn=hf_batch)


def _encoded(files: list[str], tokenizer: Any, index: int) -> Iterator[NDArray[Any]]:
    for texts in text_batches(files[index]):
        yield encode(texts, tokenizer)
