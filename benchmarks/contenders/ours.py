"""lm-datamodules, through its public API and with its default settings."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DataLoader

from lm_datamodules import BestFit, Exclude, MixtureDM, Packed, TextFilesDM, TokenFilesDM

from ..job import ONE_FILE, Job

PACKAGES = ("lm-datamodules", "fastokens", "tokenizers", "lightning", "torch")

_CHUNKINGS = {
    "": None,
    ONE_FILE: None,
    "isolation": Packed(isolate_documents=True),
    "BestFit": BestFit(),
}
_SHARDS = 1000


def prepare(job: Job, tokenizer: Any) -> tuple[Job, Any]:
    """Building the fast encoder and checking it against the tokenizer count as preparing."""
    _ready(datamodule(job, tokenizer))
    return job, tokenizer


def tokens(prepared: tuple[Job, Any]) -> Iterator[NDArray[Any]]:
    """Read the same cache again, in long rows, keeping the last, short one."""
    job, tokenizer = prepared
    data = _text(job.files, job, tokenizer, chunking=Packed(keep_tail=True), seq_len=2**16)
    rows = _ready(data).train_dataset
    for index in range(len(rows)):
        row = rows[index]
        yield row["input_ids"].numpy()[row["attention_mask"].numpy() == 1]


def all_ids(prepared: tuple[Job, Any]) -> NDArray[Any]:
    """The tokens as one array of the narrowest type."""
    ids = np.concatenate(list(tokens(prepared)))
    return ids.astype(np.uint16 if ids.max() < 2**16 else np.uint32)


def loader(job: Job, tokenizer: Any) -> DataLoader[Any]:
    """The loader that a Trainer would ask for."""
    return _ready(datamodule(job, tokenizer)).train_dataloader()


def datamodule(job: Job, tokenizer: Any) -> Any:
    """The DataModule for the job's variant."""
    if job.variant == "a mixture":
        sources = {f"s{n}": _text([file], job, tokenizer) for n, file in enumerate(job.files)}
        return MixtureDM(sources, [1 / (n + 1) for n in range(len(sources))])
    if job.variant == "a filter":
        # Every fourth document of each file.
        lines = range(1, job.corpus.documents // len(job.files), 4)
        return _text(job.files, job, tokenizer, filters=[Exclude([f"*:{n}" for n in lines])])
    if job.variant == "transform":
        return _text(job.files, job, tokenizer, transform=lambda record: record["text"])
    if job.variant == "1,000 shards":
        # Token files, since small text files would be prepared into one shard.
        if not (folder := job.output / "shards").exists():
            folder.mkdir()
            for index, ids in enumerate(np.array_split(all_ids((job, tokenizer)), _SHARDS)):
                np.save(folder / f"{index:04}.npy", ids)
        return TokenFilesDM(folder, **_options(job, tokenizer))
    return _text(job.files, job, tokenizer, chunking=_CHUNKINGS[job.variant])


def _options(job: Job, tokenizer: Any) -> dict[str, Any]:
    return {
        "split": (1, 0),
        "tokenizer": tokenizer,
        "seq_len": job.seq_len,
        "batch_size": job.batch_size,
        "cache_dir": job.output,
    }


def _text(files: list[str], job: Job, tokenizer: Any, **options: Any) -> TextFilesDM:
    return TextFilesDM(files, add_bos=False, **_options(job, tokenizer) | options)


def _ready(data: Any) -> Any:
    data.prepare_data()
    data.setup()
    return data
