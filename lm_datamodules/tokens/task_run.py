"""Running a recipe's tasks, here or on an executor, up to its limit on tokens."""

from abc import ABC, abstractmethod
from concurrent.futures import Executor, Future

from ..errors import UserError
from ..reporting import progress_bar
from ..sources.base import Part
from ..storage import Location
from .local_pool import LocalPool, WorkerFailedError
from .manifest import ShardRecord
from .recipe import Encoding, Recipe
from .task import ShardTask, share_encoding


class TaskRun(ABC):
    """A subclass says where the shards go."""

    def __init__(self, recipe: Recipe, executor: Executor | None) -> None:
        self._recipe = recipe
        self._executor = executor
        self._encoding: Encoding | Location = recipe.encoding
        self._dtype = recipe.encoding.dtype.str
        self._parts = recipe.source.parts(recipe.tokenizer.cut_points)
        self._running: dict[int, tuple[Future[ShardRecord], int | None]] = {}

    @abstractmethod
    def _task(self, index: int, room: int | None) -> ShardTask: ...

    @abstractmethod
    def _found(self, index: int) -> ShardRecord | None:
        """What an earlier run left of this task."""

    def _encoding_file(self) -> Location | None:
        """Where to leave the encoding for local workers, if there is no executor."""
        return None

    def _announce(self, pending: list[Part]) -> None:  # noqa: B027
        """Called before any task runs."""

    def _forget(self, task: ShardTask) -> None:  # noqa: B027
        """Called before a task runs that may have run with another limit."""

    def _cancel(self) -> None:
        for future, _ in self._running.values():
            future.cancel()

    def _changed(self) -> UserError:
        return UserError(
            f"{self._recipe.source.label} changed while it was being read. Let whatever writes "
            "it finish, then run again."
        )

    def _run_tasks(self) -> list[ShardRecord]:
        recipe, parts = self._recipe, self._parts
        finished = {index: record for index in range(len(parts)) if (record := self._found(index))}
        pending = [part for index, part in enumerate(parts) if index not in finished]
        self._announce(pending)
        if self._executor or not (pool := LocalPool.suited_to(recipe, pending)):
            return self._run_pending(finished)
        try:
            if file := self._encoding_file():
                self._encoding = share_encoding(recipe.encoding, file)
            self._executor = pool
            return self._run_pending(finished)
        finally:
            pool.stop()

    def _run_pending(self, finished: dict[int, ShardRecord]) -> list[ShardRecord]:
        recipe, parts = self._recipe, self._parts
        total = None if recipe.limit else sum(part.text_bytes for part in parts) or None
        records: list[ShardRecord] = []
        tokens = text_bytes = 0
        with progress_bar(f"Tokenizing {recipe.source.label}", total, "B") as bar:
            for index, part in enumerate(parts):
                room = recipe.limit and recipe.limit - tokens
                if room == 0:
                    break
                if self._executor:
                    self._submit_from(index, finished, room, tokens / max(text_bytes, 1))
                record = finished.get(index) or self._result(index, room)
                if record is None or not _fits(record, room):
                    # It ran before its share of the limit was known. Again gives the same bytes
                    # as any other order of work would.
                    task = self._task(index, room)
                    self._forget(task)
                    pool = None if isinstance(self._executor, LocalPool) else self._executor
                    record = pool.submit(task).result() if pool else task(bar.update)
                records.append(record)
                tokens += record.tokens
                text_bytes += part.text_bytes
                if total:
                    bar.update(text_bytes - bar.n)
        return records

    def _submit_from(
        self, first: int, finished: dict[int, ShardRecord], room: int | None, tokens_per_byte: float
    ) -> None:
        """Submit every task or, under a limit, as many as are likely to be needed."""
        assert self._executor is not None
        if room is None and first > 0:
            return
        expected = 0.0
        for index in range(first, len(self._parts)):
            if index not in finished and index not in self._running:
                self._running[index] = self._executor.submit(self._task(index, room)), room
            expected += self._parts[index].text_bytes * tokens_per_byte
            if room is not None and (expected >= room or tokens_per_byte == 0):
                break

    def _result(self, index: int, room: int | None) -> ShardRecord | None:
        if index not in self._running:
            return None
        future, its_room = self._running.pop(index)
        try:
            return future.result()
        except WorkerFailedError:
            return None
        except UserError:
            if its_room == room:
                raise
            return None  # the bad row may lie beyond the limit


def _fits(record: ShardRecord, room: int | None) -> bool:
    """Whether a task that was given `room` would have written just this shard."""
    return room is None or (record.tokens == room if record.cut else record.tokens < room)
