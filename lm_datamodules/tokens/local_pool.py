"""Worker processes on this machine, for a job in which one process's parsing would idle cores.

They are fresh interpreters. `multiprocessing` would fork a process that has threads, or run the
user's script again, and refuses to start from a daemonic process.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate
from typing import Any

from ..reporting import log
from ..sources.base import Part
from ..tokenization.loading import snapshot
from .labelled import LabelledPart
from .machine import usable_cores, usable_memory
from .recipe import Recipe

MIN_CORES = 8
# Less text than this does not repay a worker's start.
TEXT_PER_WORKER = 64 * 2**20
_CORES_PER_WORKER = 2
_MEMORY_PER_WORKER = 2**30
_BYTES_PER_TOKEN = 4
_SECONDS_TO_STOP = 3
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve()"


class WorkerFailedError(Exception):
    """The caller runs the task itself, and so meets any error just as it would with no workers."""


class LocalPool(ThreadPoolExecutor):
    """Each thread hands its tasks to a process of its own."""

    def __init__(self, workers: int, threads_each: int) -> None:
        super().__init__(workers)
        encoders = dict.fromkeys(("RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS"), str(threads_each))
        self._environment = {**os.environ, **encoders, "OPENBLAS_NUM_THREADS": "1"}
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._starting = threading.Lock()
        self._is_stopped = False

    @staticmethod
    def suited_to(recipe: Recipe, pending: list[Part]) -> "LocalPool | None":
        """None if the job is better done in this process, or has to be."""
        can_start = os.name == "posix" and sys.executable and not getattr(sys, "frozen", False)
        if not can_start or (cores := usable_cores()) < MIN_CORES:
            return None
        if not all(p.reads_only_files and not isinstance(p, LabelledPart) for p in pending):
            return None
        sizes = [part.text_bytes for part in pending]
        if recipe.limit:
            wanted = recipe.limit * _BYTES_PER_TOKEN / recipe.source.share
            sizes = sizes[: 1 + sum(total < wanted for total in accumulate(sizes))]
        workers = min(
            # So that a task far larger than the rest still gets its share of the threads.
            round(sum(sizes) / max([1, *sizes])),
            sum(sizes) // TEXT_PER_WORKER,
            cores // _CORES_PER_WORKER,
            usable_memory() // _MEMORY_PER_WORKER,
        )
        # A tokenizer with no plain form is Python code, which may be the user's.
        if workers < 2 or snapshot(recipe.tokenizer) is None:
            return None
        return LocalPool(workers, -(-cores // workers))

    def submit(self, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(self._run, (task, args, kwargs))

    def stop(self) -> None:
        """Abandon what is running. Nothing is written once this has returned."""
        with self._starting:
            self._is_stopped = True
        self.shutdown(wait=False, cancel_futures=True)
        for process in self._processes.values():
            process.terminate()
        deadline = time.monotonic() + _SECONDS_TO_STOP
        try:
            for process in self._processes.values():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(0, deadline - time.monotonic()))
        finally:
            for process in self._processes.values():
                process.kill()
        self.shutdown()
        for process in self._processes.values():
            with suppress(BrokenPipeError), process:  # closes its pipes, and reaps it
                pass

    def _run(self, call: object) -> Any:
        try:
            message = pickle.dumps(call)
            process = self._own_process()
            assert process.stdin is not None
            assert process.stdout is not None
            pickle.dump(message, process.stdin)
            process.stdin.flush()
            results = pickle.load(process.stdout)
        except Exception as error:
            with self._starting:
                if not self._is_stopped:
                    log.info("A worker process failed (%r). Going on in this process.", error)
                self._is_stopped = True
            raise WorkerFailedError from error
        if not results:
            raise WorkerFailedError
        return results[0]

    def _own_process(self) -> "subprocess.Popen[bytes]":
        with self._starting:
            if self._is_stopped:
                raise WorkerFailedError
            if (thread := threading.get_ident()) not in self._processes:
                self._processes[thread] = subprocess.Popen(
                    [sys.executable, "-c", _START, str(os.getpid()), *map(str, sys.path)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=self._environment,
                    # Ctrl-C reaches the caller alone, which then stops its workers.
                    start_new_session=True,
                )
            return self._processes[thread]


def serve() -> None:
    """A worker's life. It answers each task with a list of its result, or an empty one."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not land among the answers
    # As an exception, so that the task removes its draft.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    threading.Thread(target=_end_with, args=(int(sys.argv[1]),), daemon=True).start()
    with suppress(EOFError, BrokenPipeError), answers:
        while True:
            message, results = pickle.load(sys.stdin.buffer), []
            with suppress(Exception):
                task, args, kwargs = pickle.loads(message)
                results.append(task(*args, **kwargs))
            pickle.dump(results, answers)
            answers.flush()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_SECONDS_TO_STOP)
    os._exit(1)
