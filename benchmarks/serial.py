"""The serial share of preparing: `python -m benchmarks.serial`.

Each case is prepared twice: held to one process, and as on a machine with 8 cores. The figures are
CPU time, so they need neither those cores nor a quiet machine, and they are no speed-up curve.

Serial is the CPU of the calling process's Python threads outside `encode_batch`. That includes file
reads, hashing and NumPy, which let go of the GIL, and omits what the encoder does while it holds
the GIL. So it is an estimate for one process, and an upper bound where workers encode. A thread
that only decompresses runs beside the others but cannot be divided, so it is shown apart. Each is a
share of all CPU of the one-process run, so that the workers' start does not flatter it.

Left out: imports, loading the tokenizer, the workers' start, and waiting for the last task.
Tasks are scaled down with the corpus, to a sixteenth of it each.
"""

import argparse
import gzip
import json
import logging
import os
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq

from lm_datamodules.sources import files
from lm_datamodules.sources.text_file import TextOptions
from lm_datamodules.storage import locate
from lm_datamodules.tokenization import Tokenizer, load_tokenizer
from lm_datamodules.tokenization.base import Encoded
from lm_datamodules.tokens import Recipe, build, prepare_store
from lm_datamodules.tokens.build import CORES_VARIABLE
from lm_datamodules.tokens.encoder import TextEncoder

from .corpus import gather_documents

_FORMATS = (".jsonl", ".jsonl.zst", ".json.gz", ".parquet")
_TASKS, _SMALL_FILES = 16, 64


class Seconds(NamedTuple):
    process: float
    python: float
    decompressing: float


def write(documents: list[str], path: Path) -> Path:
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"text": documents}), path, row_group_size=100)
        return path
    lines = (json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in documents)
    data = "".join(lines).encode()
    if path.suffix == ".gz":
        data = gzip.compress(data, 4)
    elif path.suffix == ".zst":
        data = pa.compress(data, "zstd", asbytes=True)
    path.write_bytes(data)
    return path


def prepare(paths: list[Path], tokenizer: Tokenizer, cores: int) -> Seconds:
    spent: list[tuple[bool, float]] = []
    run, encode = threading.Thread.run, type(tokenizer).encode_batch

    def encode_untimed(self: Tokenizer, texts: list[str]) -> Encoded:
        start = time.thread_time()
        encoded = encode(self, texts)
        spent.append((False, start - time.thread_time()))
        return encoded

    def timed(thread: threading.Thread) -> None:
        run(thread)
        spent.append((thread.name.startswith("decompress"), time.thread_time()))

    source = files.FileSource([*map(locate, paths)], TextOptions())
    recipe = Recipe(source, tokenizer, TextEncoder(eos=tokenizer.eos_id))
    with (
        tempfile.TemporaryDirectory() as cache,
        patch.dict(os.environ, {CORES_VARIABLE: str(cores)}),
        patch.object(threading.Thread, "run", timed),
        patch.object(type(tokenizer), "encode_batch", encode_untimed),
    ):
        process, main = time.process_time(), time.thread_time()
        prepare_store(recipe, Path(cache))
        process, main = time.process_time() - process, time.thread_time() - main
    others = sum(seconds for decompresses, seconds in spent if not decompresses)
    apart = sum(seconds for decompresses, seconds in spent if decompresses)
    return Seconds(process, main + others, apart)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=128)
    parser.add_argument("--text", type=Path, nargs="*", default=[])
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    args = parser.parse_args()
    logging.getLogger("lm_datamodules").setLevel(logging.WARNING)
    documents = gather_documents(args.text, args.megabytes)
    tokenizer = load_tokenizer(args.tokenizer)
    tokenizer.encode_batch(documents[:10])
    files.TASK_BYTES = int(args.megabytes * 1e6 / _TASKS)
    build.TEXT_PER_WORKER = files.TASK_BYTES * 3
    print("| Format | Files | CPU s | Serial, one process | Serial, 8 cores | Decompressing |")
    print("|---|---|---|---|---|---|")
    for suffix in _FORMATS:
        for count in 1, _SMALL_FILES:
            with tempfile.TemporaryDirectory() as folder:
                names = [Path(folder, f"{index:03}{suffix}") for index in range(count)]
                paths = [write(documents[at::count], name) for at, name in enumerate(names)]
                alone, spread = (prepare(paths, tokenizer, cores) for cores in (1, 8))
            parts = alone.python, spread.python, spread.decompressing
            shares = " | ".join(f"{seconds / alone.process:.1%}" for seconds in parts)
            print(f"| `{suffix}` | {count} | {alone.process:.2f} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
