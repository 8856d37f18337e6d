"""The cache folder, and safe ways to write in it."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from .errors import UserError
from .reporting import log


def cache_root(cache_dir: str | os.PathLike[str] | None) -> Path:
    chosen = cache_dir or os.environ.get("LM_DATAMODULES_CACHE")
    return Path(chosen or user_cache_path("lm-datamodules")).expanduser().absolute()


def digest_of(value: object) -> str:
    """A key for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that appears at `path` whole and on disk, or not at all."""
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(value, indent=1).encode())


def read_json(path: Path) -> Any:
    """The content of a cache file, or None if it is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


@contextmanager
def build_lock(target: Path) -> Iterator[None]:
    """Be the only process that builds `target`. The system frees the lock of one that dies."""
    lock = FileLock(target.with_name(f"{target.name}.lock"))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            log.info("Waiting for another process that is building %s", target)
            lock.acquire()
    except OSError as error:
        raise UserError(
            f"This data is not in the cache yet, and {target.parent} cannot be written to "
            f"({error.strerror}). Pass cache_dir= a writable folder, or prepare the data as a "
            "user who can write there."
        ) from error
    try:
        yield
    finally:
        lock.release()
