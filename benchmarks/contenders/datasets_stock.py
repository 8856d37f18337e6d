"""The usual `datasets` recipe: load, tokenize with `map`, group with `map`, then a DataLoader."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import datasets
from numpy.typing import NDArray
from torch.utils.data import DataLoader

from ..job import Job
from .datasets_files import flat_ids, load_texts, remember, reopen
from .tuning import data_loader

PACKAGES = ("datasets", "tokenizers", "transformers", "torch")


def prepare(job: Job, tokenizer: Any) -> datasets.Dataset:
    """Both maps are batched and use every core."""
    texts = load_texts(job)
    documents = texts.map(
        _tokenize,
        fn_kwargs={"tokenizer": tokenizer},
        batched=True,
        num_proc=job.cores,
        remove_columns=texts.column_names,
    )
    rows = documents.map(
        _group, fn_kwargs={"seq_len": job.seq_len}, batched=True, num_proc=job.cores
    )
    remember(rows, job)
    return documents


def tokens(documents: datasets.Dataset) -> Iterator[NDArray[Any]]:
    """Read before grouping, which drops a part of a row from every thousand documents."""
    return flat_ids(documents)


def loader(job: Job, tokenizer: Any) -> DataLoader[Any]:
    """The torch format reads tensors from Arrow, with no Python lists between."""
    return data_loader(reopen(job).with_format("torch"), job, shuffle=True)


def _tokenize(batch: dict[str, list[str]], tokenizer: Any) -> Any:
    eos = tokenizer.eos_token
    return tokenizer([text + eos for text in batch["text"]], add_special_tokens=False)


def _group(batch: dict[str, list[list[int]]], seq_len: int) -> dict[str, list[list[int]]]:
    rows = {}
    for column, documents in batch.items():
        joined = list(chain.from_iterable(documents))
        starts = range(0, len(joined) - seq_len + 1, seq_len)
        rows[column] = [joined[start : start + seq_len] for start in starts]
    return rows | {"labels": rows["input_ids"]}
