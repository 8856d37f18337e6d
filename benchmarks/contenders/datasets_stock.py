"""The usual `datasets` recipe: load, tokenize with `map`, group with `map`, then a DataLoader."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import datasets
from numpy.typing import NDArray
from torch.utils.data import DataLoader

from ..job import Job

PACKAGES = ("datasets", "tokenizers", "transformers", "torch")

_BUILDERS = {"jsonl": "json", "parquet": "parquet"}


class Prepared(NamedTuple):
    """The results of the two `map` calls."""

    documents: datasets.Dataset
    rows: datasets.Dataset


def prepare(job: Job, tokenizer: Any) -> Prepared:
    """Both maps are batched and use every core."""
    texts = datasets.load_dataset(
        _BUILDERS[job.file_format], data_files=job.path, split="train", cache_dir=job.output
    )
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
    return Prepared(documents, rows)


def tokens(prepared: Prepared) -> Iterator[NDArray[Any]]:
    """Read before grouping, which drops a part of a row from every thousand documents."""
    for chunk in prepared.documents.data.column("input_ids").chunks:
        yield chunk.flatten().to_numpy()


def loader(prepared: Prepared, job: Job) -> DataLoader[Any]:
    """The torch format reads tensors from Arrow, with no Python lists between."""
    return DataLoader(
        prepared.rows.with_format("torch"),
        job.batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=job.num_workers,
        persistent_workers=job.num_workers > 0,
    )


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
