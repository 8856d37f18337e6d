"""datatrove: its reader and DocumentTokenizer, a forked task for each core, and no shuffling."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader, ParquetReader
from datatrove.pipeline.tokens import DocumentTokenizer
from datatrove.utils.dataset import DatatroveFolderDataset
from numpy.typing import NDArray
from torch.utils.data import DataLoader

from ..job import Job
from .tuning import BATCH_DOCUMENTS, data_loader, hf_batch, id_type

PACKAGES = ("datatrove", "tokenizers", "torch")

_READERS = {"jsonl": JsonlReader, "parquet": ParquetReader}


def prepare(job: Job, tokenizer: Any) -> tuple[Path, np.dtype[Any]]:
    """It takes a tokenizer only as a file, so each task loads one."""
    folder = str(Path(job.files[0]).parent)
    steps = [
        _READERS[job.file_format](folder, glob_pattern=f"*.{job.file_format}"),
        DocumentTokenizer(
            str(job.output / "tokens"),
            str(job.tokenizer_folder / "tokenizer.json"),
            eos_token=tokenizer.eos_token,
            batch_size=BATCH_DOCUMENTS,
            shuffle_documents=False,
        ),
    ]
    LocalPipelineExecutor(
        steps,
        tasks=len(job.files),
        workers=job.cores,
        logging_dir=str(job.output / "logs"),
        start_method="fork",
    ).run()
    return job.output / "tokens", id_type(tokenizer)


def tokens(prepared: tuple[Path, np.dtype[Any]]) -> Iterator[NDArray[Any]]:
    """Its files are bare ids."""
    folder, dtype = prepared
    return (np.fromfile(file, dtype) for file in sorted(folder.glob("*.ds")))


def loader(job: Job, tokenizer: Any) -> DataLoader[Any]:
    """Its rows are one longer than the length that it is given."""
    rows = DatatroveFolderDataset(
        str(job.output / "tokens"),
        job.seq_len - 1,
        filename_pattern="*.ds",
        token_size=id_type(tokenizer).itemsize,
    )
    return data_loader(rows, job, shuffle=True, collate_fn=_collate)


def _collate(rows: list[dict[str, torch.Tensor]]) -> Any:
    return hf_batch(torch.stack([row["input_ids"] for row in rows]).numpy())
