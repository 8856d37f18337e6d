"""Finding a store in the cache, or building it: once, atomically, and resuming after a crash."""

import os
import shutil
import tempfile
import uuid
import weakref
from collections import Counter
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from ..cache import build_lock, write_json
from ..errors import UserError
from ..reporting import format_bytes, log
from ..sources.base import Part
from ..sources.contents import Contents
from ..sources.files import bytes_behind
from ..storage import locate
from .build import Build, Recipe, SourceChangedError
from .checks import failing, note_as_intact
from .encoder import dtype_for
from .manifest import MANIFEST, Manifest, ShardRecord
from .origins import SUFFIX
from .shard_writer import names_in, not_shared
from .store import TokenStore

# Past both of these, hashing the file in which a limit fell costs more than tokenizing again.
_CHEAP_BYTES = 128 * 2**20
_HASHED_BYTES_PER_TOKEN = 100
# A build of this many bytes is announced, and checked against the free space.
_BIG = 2**30
# English takes about 4.3. Erring high keeps the check from refusing a build that would fit.
_BYTES_PER_TOKEN = 5


def prepare_store(recipe: Recipe, cache: Path, executor: Executor | None = None) -> TokenStore:
    """Open the store for `recipe`, or one of the same content, or else build it.

    The cache may be read-only if it holds the store.
    """
    if (description := recipe.description()) is None:
        return _build_for_this_run(recipe)
    contents = Contents(description, cache, executor)
    path = cache / "tokens" / contents.key
    if (manifest := _intact(path, cache)) is None:
        if (store := _of_same_content(recipe, contents, cache)) is not None:
            return store
        with build_lock(path):
            manifest = _finished_meanwhile(path, cache) or _build(recipe, path, cache, executor)
    contents.note(partial(_lengths, recipe, contents, manifest))
    return manifest.open(locate(path), recipe.source.names())


def cached_store(recipe: Recipe, cache: Path, executor: Executor | None) -> TokenStore | None:
    """The store for `recipe`, or one of the same content, if the cache holds it whole."""
    contents = Contents(recipe.description(), cache, executor)
    if manifest := _intact(path := cache / "tokens" / contents.key, cache):
        return manifest.open(locate(path), recipe.source.names())
    return _of_same_content(recipe, contents, cache)


def _intact(path: Path, cache: Path | None) -> Manifest | None:
    manifest = Manifest.read(folder := locate(path))
    return manifest if manifest and manifest.is_intact(folder, cache) else None


def _finished_meanwhile(path: Path, cache: Path | None) -> Manifest | None:
    # Listed first, since a network file system may remember that a name was missing.
    with suppress(OSError):
        os.listdir(path)
    return _intact(path, cache)


def _of_same_content(recipe: Recipe, contents: Contents, cache: Path) -> TokenStore | None:
    """Look a store up by content hash, for files that were copied, moved or touched."""
    key = contents.find(lambda key: bool(_intact(cache / "tokens" / key, cache)))
    if key is None or (manifest := _intact(path := cache / "tokens" / key, cache)) is None:
        return None
    store = manifest.open(locate(path), recipe.source.names())
    store.label = recipe.source.label
    return store


def _lengths(recipe: Recipe, contents: Contents, manifest: Manifest) -> dict[str, int] | None:
    """How much of each file the store rests on. None if that is not worth hashing."""
    if not manifest.shards:
        return None
    sizes = {stamp.path: stamp.size for stamp in contents.stamps}
    parts, last = recipe.source.parts(recipe.tokenizer.cut_points), manifest.shards[-1]
    # A part of unknown size may stop early, as one that joins the first rows does.
    if not last.cut and all(part.text_bytes for part in parts):
        return sizes
    count = len(manifest.shards) if last.cut else len(parts)
    lengths = bytes_behind(parts[:count], sizes)
    in_last = sum(lengths.values()) - sum(bytes_behind(parts[: count - 1], sizes).values())
    worth = max(_CHEAP_BYTES, _HASHED_BYTES_PER_TOKEN * last.tokens / recipe.source.share)
    return lengths if in_last <= worth else None


def _build_for_this_run(recipe: Recipe) -> TokenStore:
    """In this process: such a source is one task, and other machines would not see the folder."""
    folder = Path(tempfile.mkdtemp(prefix="lm-datamodules-"))
    try:
        store = _build(recipe, folder, None, None).open(locate(folder), recipe.source.names())
    except BaseException:
        shutil.rmtree(folder)
        raise
    # Views of the store share its shards, and workers' copies of them must not remove the folder.
    owner = store.shards[0] if store.shards else store
    maker, remove = os.getpid(), partial(shutil.rmtree, folder, ignore_errors=True)
    weakref.finalize(owner, lambda: remove() if os.getpid() == maker else None)
    store.is_temporary = True
    return store


def _build(recipe: Recipe, path: Path, cache: Path | None, executor: Executor | None) -> Manifest:
    """Tasks write into a work folder. Their shards move up, and the manifest is written last.

    The lock only saves work. Where it does not reach, all open the store of the first to finish.
    """
    work, folder = path / "work", locate(path)
    try:
        work.mkdir(parents=True, exist_ok=True)
        # Names of its own, so that no other builder's shard can come to lie under its note.
        build = Build(recipe, locate(work), f".{uuid.uuid4().hex}.bin", executor)
        if damaged := Manifest.read(folder):
            log.info("The cache %s is damaged. Rebuilding what is missing.", path)
            lost = {
                file.with_suffix(".bin").name
                for file in failing(damaged.checks(folder), path, cache)
            }
            build.finished |= {n: s for n, s in enumerate(damaged.shards) if s.file not in lost}
        _check_disk(recipe, build.pending, path)
        records = build.run()
        # Shards that another node is already reading are better not replaced.
        if (manifest := _finished_meanwhile(path, cache)) is None:
            if any(record.tokens and not record.origins for record in records):
                # Some are of an earlier release, and have no count of lines to go on from.
                records = [msgspec.structs.replace(record, origins=None) for record in records]
            records = _move_up(records, work, build.dtype)
            manifest = Manifest.of(recipe.source.label, recipe.tokenizer.name, build.dtype, records)
            write_json(folder / MANIFEST, manifest)
    except SourceChangedError:
        shutil.rmtree(work, ignore_errors=True)
        with suppress(OSError):
            path.rmdir()
        raise
    except Exception as error:
        # The first builder to finish clears the work of all, which stops the others.
        if (manifest := _finished_meanwhile(path, cache)) is None:
            if isinstance(error, FileNotFoundError) and not work.exists():
                raise not_shared(locate(work)) from error
            raise
    shutil.rmtree(work, ignore_errors=True)
    if cache:
        note_as_intact(manifest.checks(folder), path, cache)
    return manifest


def _move_up(records: list[ShardRecord], work: Path, dtype: str) -> list[ShardRecord]:
    """Give the shards their final names. Some may have them from another builder already."""
    # Listed, since a network file system may remember that a name was missing.
    written, moved = set(names_in(locate(work))), []
    for index, record in enumerate(records):
        moved.append(final := msgspec.structs.replace(record, file=f"{index:06}.bin"))
        if record.file in written:
            with suppress(FileNotFoundError):
                origins = (work / record.file).with_suffix(SUFFIX)
                origins.replace((work.parent / final.file).with_suffix(SUFFIX))
            with suppress(FileNotFoundError):
                (work / record.file).replace(work.parent / final.file)
        if not final.is_complete(locate(work.parent), dtype):
            raise not_shared(locate(work / record.file))
    return moved


def _check_disk(recipe: Recipe, parts: list[Part], folder: Path) -> None:
    """Say how big a build will be, and refuse one that cannot fit."""
    tokens = download = 0.0
    for part in parts:
        if recipe.limit is not None and tokens >= recipe.limit:
            break
        tokens += part.text_bytes * recipe.source.share / _BYTES_PER_TOKEN
        download += part.download_bytes
    tokens = min(tokens, recipe.limit or tokens)
    stored = tokens * dtype_for(recipe.tokenizer).itemsize
    if stored + download < _BIG:
        return
    size = f"at least {format_bytes(stored)} of tokens"
    needs = [(folder, stored)]
    if download:
        from huggingface_hub.constants import HF_HUB_CACHE

        size += f" from {format_bytes(download)} of downloads"
        needs.append((Path(HF_HUB_CACHE), download))
    log.info("Preparing %s: %s. Pass max_train_tokens= for less.", recipe.source.label, size)
    per_disk: Counter[int] = Counter()
    for place, need in needs:
        existing = next(path for path in (place, *place.parents) if path.exists())
        per_disk[disk := existing.stat().st_dev] += int(need)
        if per_disk[disk] > (free := shutil.disk_usage(existing).free):
            raise UserError(
                f"{recipe.source.label} needs {size}, but the disk of {place} has only "
                f"{format_bytes(free)} free. Pass max_train_tokens=, or use a larger disk for "
                "cache_dir= (tokens) and HF_HOME (downloads)."
            )
