"""Shuffled rows from a cold page cache, beside what the disk gives for the same ranges.

A corpus larger than memory is stood in for by a large file that is dropped from the page cache
before each run, and of which a run reads so little that hardly a page is read twice.
"""

import argparse
import gc
import logging
import os
import resource
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

from lm_datamodules import TokenFilesDM

_SEQ_LEN, _BATCH_SIZE = 2048, 32
_ROW_BYTES = 2 * _SEQ_LEN


def _data(path: Path, **options: bool) -> TokenFilesDM:
    sizes = {"seq_len": _SEQ_LEN, "batch_size": _BATCH_SIZE}
    return TokenFilesDM(path, dtype="uint16", split=(1, 0), **sizes, **options)


def _ours(path: Path, rows: list[int]) -> None:
    for _ in islice(_data(path).iter_batches(), len(rows) // _BATCH_SIZE):
        pass


def _bare(threads: int, ahead: int) -> Callable[[Path, list[int]], None]:
    def read(path: Path, rows: list[int]) -> None:
        def share(places: list[int]) -> None:
            for number, place in enumerate(places):
                if ahead and number + ahead < len(places):
                    os.posix_fadvise(
                        file, places[number + ahead], _ROW_BYTES, os.POSIX_FADV_WILLNEED
                    )
                os.pread(file, _ROW_BYTES, place)

        file, places = os.open(path, os.O_RDONLY), [row * _ROW_BYTES for row in rows]
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(share, [places[first::threads] for first in range(threads)]))
        os.close(file)

    return read


def _cold_run(read: Callable[[Path, list[int]], None], path: Path, rows: list[int]) -> list[float]:
    """Rows a second, and the MB that came from the disk."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_inblock, perf_counter()
    read(path, rows)
    rate = len(rows) / (perf_counter() - start)
    return [rate, (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before) * 512 / 1e6]


def _main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.disk", description=__doc__)
    parser.add_argument("--gigabytes", type=int, default=4)
    parser.add_argument("--batches", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure")
    arguments = parser.parse_args()
    logging.getLogger("lm_datamodules").setLevel(logging.WARNING)
    readers = {
        "lm-datamodules": _ours,
        "pread, 1 thread": _bare(1, 0),
        "pread, 32 threads": _bare(32, 0),
        "pread, 1,024 rows advised ahead": _bare(1, 1024),
    }
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        with (path := Path(folder) / "train.bin").open("wb") as file:
            block = np.random.default_rng(0).integers(0, 50_000, 2**23, np.uint16)
            file.writelines([block.data] * (64 * arguments.gigabytes))
        batches = islice(_data(path, with_origin=True).iter_batches(), arguments.batches)
        rows = [row for batch in batches for row in batch["row_index"].tolist()]
        del batches
        runs: dict[str, list[list[float]]] = {name: [] for name in readers}
        for _ in range(arguments.repeats):
            for name, read in readers.items():
                gc.collect()  # pages that are still mapped would stay in the cache
                runs[name].append(_cold_run(read, path, rows))
    ours = median(rate for rate, _ in runs["lm-datamodules"])
    print("| Reader | Rows/s | From the disk, MB | Ours to that |\n| --- | --- | --- | --- |")
    for name, found in runs.items():
        rates, sizes = zip(*found, strict=True)
        spread = f"{median(rates):,.0f} ({min(rates):,.0f}–{max(rates):,.0f})"
        print(f"| {name} | {spread} | {median(sizes):,.0f} | {ours / median(rates):.2f}× |")


if __name__ == "__main__":
    _main()
