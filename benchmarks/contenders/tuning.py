"""The fastest plain code that we know for the steps that peers leave to their users."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import orjson
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader

from ..job import Job

BATCH_DOCUMENTS = 1000


def id_type(tokenizer: Any) -> np.dtype[Any]:
    """The narrowest type that holds every id."""
    return np.dtype(np.uint16 if len(tokenizer) <= 2**16 else np.uint32)


def encode(texts: list[str], tokenizer: Any) -> NDArray[Any]:
    """The documents' ids, each followed by EOS. It skips Transformers' wrapper and the offsets."""
    encodings = tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    eos = [tokenizer.eos_token_id]
    ids = chain.from_iterable(part for encoding in encodings for part in (encoding.ids, eos))
    return np.fromiter(ids, id_type(tokenizer))


def text_batches(file: str) -> Iterator[list[str]]:
    """The documents of a JSONL or Parquet file."""
    if file.endswith(".parquet"):
        for batch in pq.ParquetFile(file).iter_batches(BATCH_DOCUMENTS):
            yield batch["text"].to_pylist()
        return
    with open(file, "rb") as lines:
        while texts := [orjson.loads(line)["text"] for line in islice(lines, BATCH_DOCUMENTS)]:
            yield texts


def hf_batch(rows: Any) -> dict[str, torch.Tensor]:
    """Three separate int64 tensors, from an array of rows or a list of them."""
    ids = np.asarray(rows).astype(np.int64, copy=False)
    arrays = {"input_ids": ids, "labels": ids.copy(), "attention_mask": np.ones_like(ids)}
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def data_loader(dataset: Any, job: Job, **options: Any) -> DataLoader[Any]:
    """Whole batches, from workers that outlive a pass."""
    return DataLoader(
        dataset,
        job.batch_size,
        drop_last=True,
        num_workers=job.num_workers,
        persistent_workers=job.num_workers > 0,
        **options,
    )
