"""A contender's fork server, and what it can measure.

A loader's file defines `write(folder)` and `open_loader(url, cache, state)`, which returns batches
and a function that gives their state. A bare client's defines `open_client`.
"""

import asyncio
import os
import pickle
from importlib import import_module
from itertools import cycle
from pathlib import Path
from time import perf_counter, process_time
from typing import Any

from ..fork_server import serve
from ..job import BenchmarkError
from ..memory_watch import MemoryWatch
from .corpus import BATCH_SIZE, ROW_BYTES, checked_numbers

RESUME_STEP = 100
_CHECKPOINT = Path("checkpoint.pickle")


def write(contender: Any, folder: str) -> dict[str, float]:
    """The corpus in the contender's format."""
    contender.write(Path(folder))
    return {}


def steady(contender: Any, url: str, cache: str, seconds: float) -> dict[str, float]:
    """Rows a second after the first batch. It leaves the checkpoint for `first_batch`."""
    opened = perf_counter()
    batches, state_of = contender.open_loader(url, cache, None)
    next(batches)
    start, cpu = perf_counter(), process_time()
    for step, batch in enumerate(batches, 2):
        if step == RESUME_STEP:
            state = pickle.dumps(state_of())
        elif step == RESUME_STEP + 1:
            _CHECKPOINT.write_bytes(pickle.dumps((state, checked_numbers(batch))))
        elif step > RESUME_STEP and perf_counter() - start > seconds:
            break
    figures = _rates((step - 1) * BATCH_SIZE, start, cpu)
    figures |= {"rows": step * BATCH_SIZE, "seconds": perf_counter() - opened}
    checked_numbers(batch)
    return figures


def ranges_only(contender: Any, **arguments: Any) -> dict[str, float]:
    """`steady`, for tokens that do not fit on the disk."""
    os.environ["LM_DATAMODULES_COPY_GB"] = "0"
    return steady(contender, **arguments)


def first_batch(contender: Any, url: str, cache: str, resume: bool) -> dict[str, float]:
    """Seconds from making the loader, with nothing on the local disk."""
    state, expected = pickle.loads(_CHECKPOINT.read_bytes())
    start = perf_counter()
    batches, _ = contender.open_loader(url, cache, pickle.loads(state) if resume else None)
    batch = next(batches)
    seconds = perf_counter() - start
    if (checked_numbers(batch) == expected) != resume:
        raise BenchmarkError("The loader did not start where it should.")
    return {"seconds": seconds}


def memory(contender: Any, url: str, cache: str, seconds: float) -> dict[str, float]:
    """A run of its own, since watching takes time from the cores."""
    with MemoryWatch() as watch:
        batches, _ = contender.open_loader(url, cache, None)
        next(batches)
        stop = perf_counter() + seconds
        while perf_counter() < stop and next(batches, None):
            pass
    return {"megabytes": watch.added_bytes / 1e6}


def replay(contender: Any, ranges: list[Any], seconds: float, **client: Any) -> dict[str, float]:
    """Rows' worth of bytes a second, with a fixed number of requests in flight."""

    async def run() -> dict[str, float]:
        read, waiting, received = await contender.open_client(**client), cycle(ranges), 0

        async def keep_reading() -> None:
            nonlocal received
            while True:
                body = await read(*next(waiting))
                received += len(body)

        readers = [asyncio.create_task(keep_reading()) for _ in range(client["concurrency"])]
        await asyncio.sleep(0.5)  # for the connections to open
        before, start, cpu = received, perf_counter(), process_time()
        failed, _ = await asyncio.wait(readers, timeout=seconds)
        for reader in failed:
            reader.result()
        return _rates((received - before) / ROW_BYTES, start, cpu)

    return asyncio.new_event_loop().run_until_complete(run())


def _rates(rows: float, start: float, cpu: float) -> dict[str, float]:
    return {"rate": rows / (perf_counter() - start), "cpu": (process_time() - cpu) / rows}


_MEASURES = {
    each.__name__: each for each in (write, steady, ranges_only, first_batch, memory, replay)
}


if __name__ == "__main__":
    serve(
        lambda name: import_module(f"{__package__}.{name}"),
        lambda contender, request: _MEASURES[request[0]](contender, **request[1]),
    )
