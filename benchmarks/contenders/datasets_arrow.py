"""`datasets`, tuned: one `map` that writes Arrow rows of narrow ids, read a batch at a time."""

from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from torch.utils.data import DataLoader

from ..job import Job
from .datasets_files import flat_ids, load_texts, remember, reopen
from .tuning import data_loader, encode, hf_batch

PACKAGES = ("datasets", "pyarrow", "tokenizers", "torch")

tokens = flat_ids


def prepare(job: Job, tokenizer: Any) -> datasets.Dataset:
    """Naming the fingerprint saves hashing the tokenizer."""
    texts = load_texts(job).with_format("arrow")
    rows = texts.map(
        _rows,
        fn_kwargs={"tokenizer": tokenizer, "seq_len": job.seq_len},
        batched=True,
        num_proc=job.cores,
        remove_columns=texts.column_names,
        new_fingerprint="rows",
    )
    remember(rows, job)
    return rows


def loader(job: Job, tokenizer: Any) -> DataLoader[Any]:
    """One Arrow query for each batch."""
    return data_loader(_FullRows(reopen(job), job.seq_len), job, shuffle=True, collate_fn=hf_batch)


def _rows(batch: pa.Table, tokenizer: Any, seq_len: int) -> pa.Table:
    ids = encode(batch["text"].to_pylist(), tokenizer)
    offsets = np.append(np.arange(0, len(ids), seq_len), len(ids)).astype(np.int32)
    return pa.table({"input_ids": pa.ListArray.from_arrays(offsets, ids)})


class _FullRows:
    """Leaves out the short row that ends each batch of `map`."""

    def __init__(self, rows: datasets.Dataset, seq_len: int) -> None:
        self._rows = rows.with_format("arrow")
        lengths = pc.list_value_length(rows.data.column("input_ids")).to_numpy()
        self._full = np.flatnonzero(lengths == seq_len)

    def __len__(self) -> int:
        return len(self._full)

    def __getitems__(self, indexes: list[int]) -> NDArray[Any]:
        column = self._rows[self._full[indexes].tolist()]["input_ids"]
        return column.combine_chunks().flatten().to_numpy().reshape(len(indexes), -1)
