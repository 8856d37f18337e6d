"""Finding a store in the cache, or building it: once, atomically, and resuming after a crash."""

import os
import shutil
import tempfile
import weakref
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..cache import build_lock, write_json
from ..errors import UserError
from ..reporting import log, progress_bar
from ..storage import Location, locate
from .disk import announce_and_check_disk
from .manifest import FORMAT_VERSION, MANIFEST, Manifest, ShardRecord
from .recipe import Encoding, Recipe
from .task import ShardTask, share_encoding, unshared_cache
from .token_store import TokenStore
from .workspace import Workspace


def prepare_store(recipe: Recipe, cache: Path, executor: Executor | None = None) -> TokenStore:
    """Open the store for `recipe`, building it if need be. Opening one writes nothing."""
    if (path := recipe.folder(cache)) is None:
        return _build_for_this_run(recipe)
    manifest = Manifest.read(folder := locate(path))
    if manifest is None or not manifest.is_intact(folder):
        with build_lock(path):
            manifest = _whole(folder) or _Build(recipe, path, executor, manifest).run(cache)
    return manifest.open(folder)


def _whole(folder: Location) -> Manifest | None:
    """The manifest, if another builder has finished the store."""
    # Listed first, since a network file system may remember that a name was missing.
    with suppress(OSError):
        folder.names()
    manifest = Manifest.read(folder)
    return manifest if manifest and manifest.is_intact(folder) else None


def _build_for_this_run(recipe: Recipe) -> TokenStore:
    """In this process: such a source is one task, and other machines would not see the folder."""
    folder = Path(tempfile.mkdtemp(prefix="lm-datamodules-"))
    try:
        store = _Build(recipe, folder, None).run(None).open(locate(folder))
    except BaseException:
        shutil.rmtree(folder)
        raise
    # Views of the store share its shards, and workers' copies of them must not remove the folder.
    owner = store.shards[0] if store.shards else store
    maker, remove = os.getpid(), partial(shutil.rmtree, folder, ignore_errors=True)
    weakref.finalize(owner, lambda: remove() if os.getpid() == maker else None)
    store.is_temporary = True
    return store


class _Build:
    """Tasks write into a work folder. Their shards move up, and the manifest is written last.

    The lock only saves work: builders that run at once each move up the same bytes.
    """

    def __init__(
        self, recipe: Recipe, path: Path, executor: Executor | None, damaged: Manifest | None = None
    ) -> None:
        self._recipe = recipe
        self._path, self._folder = path, locate(path)
        self._workspace = Workspace(path)
        self._work = locate(self._workspace.path)
        self._executor = executor
        self._encoding: Encoding | Location = recipe.encoding
        self._dtype = recipe.encoding.dtype.str
        self._parts = recipe.source.parts(recipe.tokenizer.cut_points)
        self._running: dict[int, tuple[Future[ShardRecord], int | None]] = {}
        self._earlier = {record.file: record for record in damaged.shards} if damaged else {}
        if damaged:
            log.warning("The cache %s is damaged. Rebuilding what is missing.", path)

    def run(self, cache: Path | None) -> Manifest:
        try:
            manifest = self._build(cache)
        except Exception as error:
            # The first builder to finish clears the work of all.
            if (theirs := _whole(self._folder)) is None:
                if isinstance(error, FileNotFoundError) and not self._work.exists():
                    raise unshared_cache(self._work) from error
                raise
            manifest = theirs
        finally:
            for future, _ in self._running.values():
                future.cancel()
        # A builder that is still running now stops, and opens the store.
        shutil.rmtree(self._workspace.path.parent, ignore_errors=True)
        return manifest

    def _build(self, cache: Path | None) -> Manifest:
        recipe = self._recipe
        self._workspace.open()
        if self._executor:
            self._encoding = share_encoding(recipe.encoding, self._work / "encoding.json")
        records = self._run_tasks()
        if cache is not None and recipe.folder(cache) != self._path:
            self._workspace.discard()
            raise UserError(
                f"{recipe.source.label} changed while it was being read. Let whatever writes "
                "it finish, then run again."
            )
        # Shards that another node is already reading are better not replaced.
        if theirs := _whole(self._folder):
            return theirs
        # Listed, since a network file system may remember that a name was missing.
        written = set(self._work.names())
        for record in records:
            if record.file in written:
                (self._workspace.path / record.file).replace(self._path / record.file)
            if not record.is_intact(self._folder, self._dtype):
                raise unshared_cache(self._work / record.file)
        manifest = Manifest(
            FORMAT_VERSION, recipe.source.label, recipe.tokenizer.name, self._dtype, records
        )
        write_json(self._folder / MANIFEST, manifest)
        return manifest

    def _run_tasks(self) -> list[ShardRecord]:
        recipe, parts = self._recipe, self._parts
        finished = {index: record for index in range(len(parts)) if (record := self._found(index))}
        pending = [part for index, part in enumerate(parts) if index not in finished]
        announce_and_check_disk(recipe, pending, self._path)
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
                    Path(task.path.with_suffix(".json").address).unlink(missing_ok=True)
                    pool = self._executor
                    record = pool.submit(task).result() if pool else task(bar.update)
                records.append(record)
                tokens += record.tokens
                text_bytes += part.text_bytes
                if total:
                    bar.update(text_bytes - bar.n)
        return records

    def _task(self, index: int, room: int | None) -> ShardTask:
        return ShardTask(self._parts[index], self._encoding, self._work / _shard_name(index), room)

    def _found(self, index: int) -> ShardRecord | None:
        """What an earlier, interrupted or damaged build left of this task."""
        name = _shard_name(index)
        if record := self._workspace.adopt(name, self._dtype):
            return record
        record = self._earlier.get(name)
        return record if record and record.is_intact(self._folder, self._dtype) else None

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
        except UserError:
            if its_room == room:
                raise
            return None  # the bad row may lie beyond the limit


def _shard_name(index: int) -> str:
    return f"{index:06}.bin"


def _fits(record: ShardRecord, room: int | None) -> bool:
    """Whether a task that was given `room` would have written just this shard."""
    return room is None or (record.tokens == room if record.cut else record.tokens < room)
