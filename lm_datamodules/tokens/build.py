"""Running a recipe's tasks: here, in worker processes, or on the user's executor."""

import multiprocessing
import os
import signal
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from ..cache import digest_of
from ..errors import UserError, whole_number
from ..reporting import log, progress_bar
from ..sources.base import Part, Source
from ..storage import Location
from ..tokenization import Tokenizer
from ..tokenization.loading import snapshot
from .encoder import Encoder, TextEncoder, dtype_for
from .manifest import ShardRecord
from .shard_writer import ShardTask, finished_shards, share_tokenizer

CORES_VARIABLE = "LM_DATAMODULES_CORES"
MIN_CORES = 8
# Less text than this does not repay a worker's start.
TEXT_PER_WORKER = 64 * 2**20
_CORES_PER_WORKER = 2
_MEMORY_PER_WORKER = 2**30
_BYTES_PER_TOKEN = 4
# So that the workers of a process that was killed end too.
_IDLE_SECONDS = 60


@dataclass(frozen=True)
class Recipe:
    """All that decides a store's tokens, and so its cache key."""

    source: Source
    tokenizer: Tokenizer
    encoder: Encoder = TextEncoder()
    # The store ends after exactly this many tokens.
    limit: int | None = None

    @cached_property
    def identity(self) -> object:
        """The source's, as it was when the key was first worked out."""
        return self.source.identity()

    def description(self) -> list[object] | None:
        """What the key is a digest of. None if nothing tells when the source has changed."""
        if self.identity is None:
            return None
        # Version 1 of the key. What is added later must be left out where it changes no token.
        return [self.identity, self.tokenizer.digest, *self.encoder.markers, self.limit]

    def folder(self, cache: Path) -> Path | None:
        """Where the store is built."""
        description = self.description()
        return None if description is None else cache / "tokens" / digest_of(description)


class Build:
    """Writes a shard for each part of a recipe's source, for the cache or for an export.

    A shard's name holds its number and its limit, so a name always has the same bytes. Builds may
    therefore share a folder with no lock, and each takes the shards that others have finished.

    Args:
        recipe: What to tokenize.
        folder: Where the shards go.
        suffix: What their names end in.
        executor: Runs the tasks. Without one, a large job starts worker processes of its own.
    """

    def __init__(
        self, recipe: Recipe, folder: Location, suffix: str, executor: Executor | None
    ) -> None:
        self._recipe, self._folder, self._suffix = recipe, folder, suffix
        self._executor, self._has_own_workers = executor, False
        self._tokenizer: Tokenizer | Location = recipe.tokenizer
        self._parts = recipe.source.parts(recipe.tokenizer.cut_points)
        # By the number of the part: its task, and the limit that it was given.
        self._running: dict[int, tuple[Future[ShardRecord], int | None]] = {}
        self.dtype = dtype_for(recipe.tokenizer).str
        # Lines are counted on from shard to shard, which those of earlier releases do not allow.
        found = finished_shards(folder, self.dtype)
        self.finished = {n: s for n, s in found.items() if s.origins or not s.tokens}

    @property
    def pending(self) -> list[Part]:
        return [part for index, part in enumerate(self._parts) if index not in self.finished]

    def run(self) -> list[ShardRecord]:
        recipe, pool = self._recipe, None
        if self._executor:
            self._tokenizer = share_tokenizer(recipe.tokenizer, self._folder / "encoding.json")
        elif pool := _worker_pool(recipe, self.pending):
            self._executor, self._has_own_workers = pool, True
        try:
            records = self._run_tasks()
        finally:
            if pool:
                pool.shutdown(kill_workers=True)
            else:
                for future, _ in self._running.values():
                    future.cancel()
        if recipe.source.identity() != recipe.identity:
            raise SourceChangedError(
                f"{recipe.source.label} changed while it was being read. Let whatever writes it "
                "finish, then run again."
            )
        return records

    def _run_tasks(self) -> list[ShardRecord]:
        recipe, parts = self._recipe, self._parts
        total = None if recipe.limit else sum(part.text_bytes for part in parts) or None
        records: list[ShardRecord] = []
        tokens = text_bytes = 0
        with progress_bar(f"Tokenizing {recipe.source.label}", total, "B") as bar:
            for index, part in enumerate(parts):
                room = recipe.limit and recipe.limit - tokens
                if room == 0:
                    break
                self._submit_from(index, room, tokens / max(text_bytes, 1))
                record = self.finished.get(index) or self._result(index, room)
                if record is None or not _fits(record, room):
                    # It may have run before its share of the limit was known. Running it again
                    # gives the same bytes as any other order of work would.
                    task = self._task(index, room)
                    executor = None if self._has_own_workers else self._executor
                    record = executor.submit(task).result() if executor else task(bar.update)
                records.append(record)
                tokens += record.tokens
                text_bytes += part.text_bytes
                if total:
                    bar.update(text_bytes - bar.n)
        return records

    def _task(self, index: int, room: int | None) -> ShardTask:
        name = f"{index:06}" if room is None else f"{index:06}-{room:015}"
        path = self._folder / (name + self._suffix)
        return ShardTask(self._parts[index], self._recipe.encoder, self._tokenizer, path, room)

    def _submit_from(self, first: int, room: int | None, tokens_per_byte: float) -> None:
        """Submit every task or, under a limit, as many as are likely to be needed."""
        if self._executor is None or (room is None and first > 0):
            return
        expected = 0.0
        for index in range(first, len(self._parts)):
            if index not in self.finished and index not in self._running:
                try:
                    self._running[index] = self._executor.submit(self._task(index, room)), room
                except BrokenExecutor:
                    if not self._has_own_workers:
                        raise
            expected += self._parts[index].text_bytes * tokens_per_byte
            if room is not None and (expected >= room or tokens_per_byte == 0):
                break

    def _result(self, index: int, room: int | None) -> ShardRecord | None:
        """None if the task is still to be run."""
        if index not in self._running:
            return None
        future, its_room = self._running.pop(index)
        try:
            return future.result()
        except Exception as error:
            if isinstance(error, BrokenExecutor) and self._has_own_workers and self._executor:
                log.info("A worker process failed (%r). Going on in this process.", error)
                self._executor = None
            # A bad row may lie beyond the limit.
            if self._has_own_workers or (isinstance(error, UserError) and its_room != room):
                return None
            raise


class SourceChangedError(UserError):
    """The shards that were written may hold either version of the text."""


def _fits(record: ShardRecord, room: int | None) -> bool:
    """Whether a task that was given `room` would have written just this shard."""
    return room is None or (record.tokens == room if record.cut else record.tokens < room)


def _worker_pool(recipe: Recipe, pending: list[Part]) -> Any:
    """A loky executor, or None if the job is better done in this process, or has to be."""
    if multiprocessing.current_process().daemon or not all(p.reads_only_files for p in pending):
        return None
    sizes = [part.text_bytes for part in pending]
    if recipe.limit:
        wanted = recipe.limit * _BYTES_PER_TOKEN / recipe.source.share
        sizes = sizes[: 1 + sum(total < wanted for total in accumulate(sizes))]
    # The first, so that a task far larger than the rest still gets its share of the threads.
    workers = min(round(sum(sizes) / max([1, *sizes])), sum(sizes) // TEXT_PER_WORKER)
    # A tokenizer with no snapshot is Python code, which may be the user's.
    if workers < 2 or snapshot(recipe.tokenizer) is None or os.name != "posix":
        return None
    import loky

    cores = _usable_cores(loky.cpu_count())
    workers = min(workers, cores // _CORES_PER_WORKER, _usable_memory() // _MEMORY_PER_WORKER)
    if cores < MIN_CORES or workers < 2:
        return None
    threads = str(-(-cores // workers))
    return loky.ProcessPoolExecutor(
        workers,
        # By its name, it may be that of the copy of loky that joblib brings.
        context=loky.backend.context.LokyContext(),
        timeout=_IDLE_SECONDS,
        # Ctrl-C is for the caller, which then stops its workers.
        initializer=signal.signal,
        initargs=(signal.SIGINT, signal.SIG_IGN),
        env={
            "RAYON_NUM_THREADS": threads,
            "FASTOKENS_BPE_THREADS": threads,
            "OPENBLAS_NUM_THREADS": "1",
        },
    )


def _usable_cores(available: int) -> int:
    if given := os.environ.get(CORES_VARIABLE):
        return whole_number(CORES_VARIABLE, int(given) if given.isdecimal() else given)
    threads = os.environ.get("RAYON_NUM_THREADS", "")
    return min(available, int(threads) or available) if threads.isdecimal() else available


def _usable_memory() -> int:
    """In bytes: what is free on the machine, or the limit of the container or job if less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError, IndexError):
        free = Path("/proc/meminfo").read_text().partition("MemAvailable:")[2]
        limits.append(int(free.split()[0]) * 1024)
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for level in (own := Path(group.lstrip("/")), *own.parents):
                with suppress(OSError, ValueError):
                    limits.append(int(Path("/sys/fs/cgroup", controllers, level, name).read_text()))
    return min(limits)
