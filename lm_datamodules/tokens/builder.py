"""Finding a store in the cache, or building it: once, atomically, and resuming after a crash."""

import os
import shutil
import tempfile
import weakref
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..cache import build_lock, write_json
from ..reporting import log
from ..sources.base import Part
from ..storage import Location, locate
from .checks import failing, note_as_intact
from .disk import announce_and_check_disk
from .manifest import MANIFEST, Manifest, ShardRecord
from .recipe import Recipe
from .task import ShardTask, share_encoding, unshared_cache
from .task_run import TaskRun
from .token_store import TokenStore
from .workspace import Workspace


def prepare_store(recipe: Recipe, cache: Path, executor: Executor | None = None) -> TokenStore:
    """Open the store for `recipe`, building it if need be. The cache may be read-only."""
    if (path := recipe.folder(cache)) is None:
        return _build_for_this_run(recipe)
    manifest = Manifest.read(folder := locate(path))
    if manifest is None or not manifest.is_intact(folder, cache):
        with build_lock(path):
            manifest = (
                _whole(folder, cache) or _Build(recipe, path, cache, executor, manifest).run()
            )
    return manifest.open(folder)


def _whole(folder: Location, cache: Path | None) -> Manifest | None:
    """The manifest, if another builder has finished the store."""
    # Listed first, since a network file system may remember that a name was missing.
    with suppress(OSError):
        folder.names()
    manifest = Manifest.read(folder)
    return manifest if manifest and manifest.is_intact(folder, cache) else None


def _build_for_this_run(recipe: Recipe) -> TokenStore:
    """In this process: such a source is one task, and other machines would not see the folder."""
    folder = Path(tempfile.mkdtemp(prefix="lm-datamodules-"))
    try:
        store = _Build(recipe, folder, None, None).run().open(locate(folder))
    except BaseException:
        shutil.rmtree(folder)
        raise
    # Views of the store share its shards, and workers' copies of them must not remove the folder.
    owner = store.shards[0] if store.shards else store
    maker, remove = os.getpid(), partial(shutil.rmtree, folder, ignore_errors=True)
    weakref.finalize(owner, lambda: remove() if os.getpid() == maker else None)
    store.is_temporary = True
    return store


class _Build(TaskRun):
    """Tasks write into a work folder. Their shards move up, and the manifest is written last.

    The lock only saves work: builders that run at once each move up the same bytes.
    """

    def __init__(
        self,
        recipe: Recipe,
        path: Path,
        cache: Path | None,
        executor: Executor | None,
        damaged: Manifest | None = None,
    ) -> None:
        super().__init__(recipe, executor)
        self._path, self._folder, self._cache = path, locate(path), cache
        self._workspace = Workspace(path)
        self._work = locate(self._workspace.path)
        self._earlier: dict[str, ShardRecord] = {}
        if damaged:
            log.info("The cache %s is damaged. Rebuilding what is missing.", path)
            lost = {file.name for file in failing(damaged.checks(self._folder), path, cache)}
            self._earlier = {one.file: one for one in damaged.shards if one.file not in lost}

    def run(self) -> Manifest:
        try:
            manifest = self._build()
        except Exception as error:
            # The first builder to finish clears the work of all.
            if (theirs := _whole(self._folder, self._cache)) is None:
                if isinstance(error, FileNotFoundError) and not self._work.exists():
                    raise unshared_cache(self._work) from error
                raise
            manifest = theirs
        finally:
            self._cancel()
        # A builder that is still running now stops, and opens the store.
        shutil.rmtree(self._workspace.path.parent, ignore_errors=True)
        if self._cache:
            note_as_intact(manifest.checks(self._folder), self._path, self._cache)
        return manifest

    def _build(self) -> Manifest:
        recipe, cache = self._recipe, self._cache
        self._workspace.open()
        if self._executor:
            self._encoding = share_encoding(recipe.encoding, self._encoding_file())
        records = self._run_tasks()
        if cache is not None and recipe.folder(cache) != self._path:
            self._workspace.discard()
            raise self._changed()
        # Shards that another node is already reading are better not replaced.
        if theirs := _whole(self._folder, cache):
            return theirs
        # Listed, since a network file system may remember that a name was missing.
        written = set(self._work.names())
        for record in records:
            if record.file in written:
                (self._workspace.path / record.file).replace(self._path / record.file)
            if not record.is_complete(self._folder, self._dtype):
                raise unshared_cache(self._work / record.file)
        manifest = Manifest.of(recipe.source.label, recipe.tokenizer.name, self._dtype, records)
        write_json(self._folder / MANIFEST, manifest)
        return manifest

    def _encoding_file(self) -> Location:
        return self._work / "encoding.json"

    def _announce(self, pending: list[Part]) -> None:
        announce_and_check_disk(self._recipe, pending, self._path)

    def _forget(self, task: ShardTask) -> None:
        Path(task.path.with_suffix(".json").address).unlink(missing_ok=True)

    def _task(self, index: int, room: int | None) -> ShardTask:
        return ShardTask(self._parts[index], self._encoding, self._work / _shard_name(index), room)

    def _found(self, index: int) -> ShardRecord | None:
        """What an earlier, interrupted or damaged build left of this task."""
        name = _shard_name(index)
        return self._workspace.adopt(name, self._dtype) or self._earlier.get(name)


def _shard_name(index: int) -> str:
    return f"{index:06}.bin"
