"""A contender's process. It imports once, then forks for each job, so each starts cold."""

import gc
import json
import multiprocessing
import os
import sys
import tempfile
import time
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from ..memory_watch import MemoryWatch

_SAMPLE = 500


def _cpu_seconds() -> float:
    return sum(os.times()[:4])  # with the children that have ended


def _time(contender: Any, *arguments: Any) -> dict[str, Any]:
    wall, cpu = time.perf_counter(), _cpu_seconds()
    rows = contender.prepare(*arguments)
    times = {"wall": time.perf_counter() - wall, "cpu": _cpu_seconds() - cpu}
    sample = []
    for index in range(min(_SAMPLE, len(rows))):
        row = rows[index]
        length = int(row["attention_mask"].sum()) if "attention_mask" in row else None
        sample.append([list(map(int, row[key][:length])) for key in ("input_ids", "labels")])
    return times | {"rows": len(rows), "sample": sample}


def _memory(contender: Any, *arguments: Any) -> dict[str, Any]:
    with MemoryWatch() as watch:
        contender.prepare(*arguments)
    return {"megabytes": watch.added_bytes / 1e6}


def _fill(contender: Any, *arguments: Any) -> dict[str, Any]:
    # Packed rows have no attention mask, so the tokens are counted a conversation at a time.
    alone, packed = contender.prepare(*arguments), contender.prepare(*arguments, packed=True)
    tokens = labels = 0
    for index in range(len(alone)):
        row = alone[index]
        tokens += int(row["attention_mask"].numpy().sum())
        labels += _labels_in(row)
    if labels != sum(_labels_in(packed[index]) for index in range(len(packed))):
        sys.exit("Packing changed the number of labels.")
    return {"rows": len(packed), "tokens": tokens}


def _labels_in(row: Any) -> int:
    return int((row["labels"].numpy() >= 0).sum())


_MEASURES = {"time": _time, "memory": _memory, "fill": _fill}


def _run(contender: Any, job: dict[str, Any], answer: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(answer.with_name("tokenizer"))
    with tempfile.TemporaryDirectory(dir=answer.parent) as output:
        measure = _MEASURES[job["measure"]]
        result = measure(contender, job["path"], tokenizer, job["seq_len"], Path(output))
    result["versions"] = {package: version(package) for package in contender.PACKAGES}
    with answer.open("a") as file:
        print(json.dumps(result), file=file)


def _main(name: str, jobs: str, answer: str) -> None:
    contender = import_module(f"{__package__}.{name}")
    gc.freeze()  # or a fork's first collection would copy every page of the imports
    for job in json.loads(jobs):
        child = multiprocessing.get_context("fork").Process(
            target=_run, args=(contender, job, Path(answer))
        )
        child.start()
        child.join()
        if child.exitcode:
            sys.exit(f"Failed: {job}")


if __name__ == "__main__":
    _main(*sys.argv[1:])
