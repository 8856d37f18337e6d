"""lm-datamodules, through its public API and with its default settings."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray
from torch.utils.data import DataLoader

from lm_datamodules import Packed, TextFilesDM

from ..job import Job

PACKAGES = ("lm-datamodules", "fastokens", "tokenizers", "torch")


def prepare(job: Job, tokenizer: Any) -> TextFilesDM:
    """Building the fast encoder and checking it against the tokenizer count as preparing."""
    data = TextFilesDM(
        job.path,
        split=(1, 0),
        tokenizer=tokenizer,
        add_bos=False,
        seq_len=job.seq_len,
        batch_size=job.batch_size,
        num_workers=job.num_workers,
        cache_dir=job.output,
    )
    data.prepare_data()
    data.setup()
    return data


def tokens(prepared: TextFilesDM) -> Iterator[NDArray[Any]]:
    """Read the same cache again, keeping the last, short row."""
    rows = replace(prepared, chunking=Packed(keep_tail=True)).train_dataset
    for index in range(len(rows)):
        row = rows[index]
        yield row["input_ids"].numpy()[row["attention_mask"].numpy() == 1]


def loader(prepared: TextFilesDM, job: Job) -> DataLoader[Any]:
    """The loader that a Trainer would ask for."""
    return prepared.train_dataloader()
