"""What both `datasets` recipes do with files."""

import json
from collections.abc import Iterator
from typing import Any

import datasets
from numpy.typing import NDArray

from ..job import Job

_BUILDERS = {"jsonl": "json", "parquet": "parquet"}


def load_texts(job: Job) -> datasets.Dataset:
    """Convert the corpus to Arrow, as `map` needs."""
    return datasets.load_dataset(
        _BUILDERS[job.file_format], data_files=job.files, split="train", cache_dir=str(job.output)
    )


def remember(rows: datasets.Dataset, job: Job) -> None:
    """Note which cache files hold `rows`. `save_to_disk` would spend time on a copy."""
    (job.output / "rows.json").write_text(json.dumps(rows.cache_files))


def reopen(job: Job) -> datasets.Dataset:
    """The rows that `remember` was given."""
    files = json.loads((job.output / "rows.json").read_text())
    parts = [datasets.Dataset.from_file(file["filename"]) for file in files]
    return datasets.concatenate_datasets(parts)


def flat_ids(rows: datasets.Dataset) -> Iterator[NDArray[Any]]:
    """All of `input_ids`, in order."""
    for chunk in rows.data.column("input_ids").chunks:
        yield chunk.flatten().to_numpy()
