"""A yardstick: fastokens alone, on texts that are already in memory.

The clock covers building the encoder from the tokenizer's JSON, as it does for lm-datamodules, and
`encode_batch_flat`. It leaves out the probes, reading, parsing, adding EOS and writing. A
SentencePiece pipeline is rewritten as lm-datamodules does it, since fastokens refuses the original.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm_datamodules.tokenization.fast import FastEncoder

from ..job import Job

PACKAGES = ("fastokens",)

_BATCH_DOCUMENTS = 1000

Encoded = tuple[NDArray[Any], NDArray[Any]]


class Loaded(NamedTuple):
    """What is ready before the clock starts."""

    texts: list[str]
    spec: str
    tokenizer: Any


def accepts(tokenizer: Any) -> bool:
    """Whether fastokens takes this tokenizer. If not, lm-datamodules falls back."""
    return FastEncoder.load(_spec(tokenizer), False) is not None


def preload(job: Job, tokenizer: Any) -> Loaded:
    """Read the JSONL files."""
    lines = (line for file in job.files for line in Path(file).read_bytes().splitlines())
    return Loaded([json.loads(line)["text"] for line in lines], _spec(tokenizer), tokenizer)


def prepare(job: Job, loaded: Loaded) -> tuple[list[Encoded], int]:
    """Build the encoder, and encode."""
    encoder = FastEncoder.load(loaded.spec, False)
    assert encoder is not None
    batches: list[Encoded] = []
    for start in range(0, len(loaded.texts), _BATCH_DOCUMENTS):
        texts = loaded.texts[start : start + _BATCH_DOCUMENTS]
        batches += _encode(encoder, texts, loaded.tokenizer)
    return batches, loaded.tokenizer.eos_token_id


def tokens(prepared: tuple[list[Encoded], int]) -> Iterator[NDArray[Any]]:
    """Add EOS, for the comparison."""
    batches, eos = prepared
    return (np.insert(ids, ends, eos) for ids, ends in batches)


def _spec(tokenizer: Any) -> str:
    return json.dumps(json.loads(tokenizer.backend_tokenizer.to_str()) | {"post_processor": None})


def _encode(encoder: FastEncoder, texts: list[str], tokenizer: Any) -> list[Encoded]:
    """It refuses a byte that the vocabulary lacks, so such a document goes to `tokenizers`."""
    if (encoded := encoder.encode_batch(texts)) is None:
        if half := len(texts) // 2:
            first = _encode(encoder, texts[:half], tokenizer)
            return first + _encode(encoder, texts[half:], tokenizer)
        ids = tokenizer.backend_tokenizer.encode(texts[0], add_special_tokens=False).ids
        return [(np.array(ids, "<u4"), np.array([len(ids)]))]
    return [(encoded.ids, encoded.offsets[1:])]
