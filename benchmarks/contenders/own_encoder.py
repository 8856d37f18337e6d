"""A yardstick: the tokenizer's own `encode_batch`, on texts that are already in memory.

The clock covers encoding and taking the ids out, and no loading, reading, parsing or writing.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..job import Job

PACKAGES = ("tokenizers",)

_BATCH_DOCUMENTS = 250


def preload(job: Job, tokenizer: Any) -> tuple[list[str], Any]:
    """Read the JSONL files."""
    lines = (line for file in job.files for line in Path(file).read_bytes().splitlines())
    return [json.loads(line)["text"] for line in lines], tokenizer


def prepare(job: Job, loaded: tuple[list[str], Any]) -> tuple[list[list[int]], int]:
    """Encode, on all cores."""
    (texts, tokenizer), rows = loaded, list[list[int]]()
    for start in range(0, len(texts), _BATCH_DOCUMENTS):
        batch = texts[start : start + _BATCH_DOCUMENTS]
        encodings = tokenizer.backend_tokenizer.encode_batch(batch, add_special_tokens=False)
        rows += (encoding.ids for encoding in encodings)
    return rows, tokenizer.eos_token_id


def tokens(prepared: tuple[list[list[int]], int]) -> Iterator[NDArray[Any]]:
    """Add EOS, for the comparison."""
    rows, eos = prepared
    return (np.array([*row, eos]) for row in rows)
