"""Random tokens in rows that begin with their own number, so that any row served can be checked."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..job import BenchmarkError

SEQ_LEN = 2048
BATCH_SIZE = 32
ROW_BYTES = 2 * SEQ_LEN
# In the scratch folder, where workers run.
FILE = Path("tokens.npy")

_VOCABULARY = 50_257
_BLOCK_ROWS = 512


def write(path: Path, gigabytes: float) -> None:
    """At least this many bytes of uint16."""
    count = int(np.ceil(gigabytes * 1e9 / ROW_BYTES / _BLOCK_ROWS)) * _BLOCK_ROWS
    ids = np.lib.format.open_memmap(path, "w+", np.uint16, (count * SEQ_LEN,))
    rng = np.random.default_rng(0)
    for block in ids.reshape(-1, _BLOCK_ROWS * SEQ_LEN):
        block[:] = rng.integers(_VOCABULARY, size=len(block), dtype=np.uint16)
    ids[0::SEQ_LEN], ids[1::SEQ_LEN] = np.divmod(np.arange(count), _VOCABULARY)


def rows() -> NDArray[Any]:
    """All of them, mapped."""
    return np.load(FILE, mmap_mode="r").reshape(-1, SEQ_LEN)


def blocks() -> Iterator[NDArray[Any]]:
    """The rows in order, some hundreds at a time."""
    return map(np.asarray, rows().reshape(-1, _BLOCK_ROWS, SEQ_LEN))


def checked_numbers(batch: Any) -> list[int]:
    """The numbers of a batch's rows, once they are seen to be the corpus's."""
    ids = batch["input_ids"].numpy()
    numbers = ids[:, 0] * _VOCABULARY + ids[:, 1]
    if len(ids) != BATCH_SIZE or not np.array_equal(rows().take(numbers, 0, mode="clip"), ids):
        raise BenchmarkError("A batch does not hold rows of the corpus.")
    return numbers.tolist()
