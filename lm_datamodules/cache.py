"""The cache folder, and safe ways to write in it."""

import errno
import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from filelock import BaseFileLock, FileLock, Timeout
from platformdirs import user_cache_path

from .errors import UserError
from .reporting import log
from .storage import Location, locate
from .storage import make_cache_folder as make_cache_folder

# Marks a folder as a cache, by the Cache Directory Tagging convention: backups can skip it, and a
# The field of a JSON file that is a digest of the rest. Earlier releases wrote none.
_SEAL = "digest"


def cache_root(cache_dir: str | os.PathLike[str] | None) -> Path:
    chosen = cache_dir or os.environ.get("LM_DATAMODULES_CACHE")
    # A Path has lost one of the two slashes.
    if chosen and re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(chosen)):
        name = "cache_dir=" if cache_dir else "LM_DATAMODULES_CACHE="
        scheme = os.fspath(chosen).partition(":")[0]
        raise UserError(
            f"{name} is a URL ({scheme}://...), but the cache is a folder on a disk. Pass a local "
            "folder. To keep tokens in a bucket, write them there with data.export(url) or "
            "`lm-datamodules export`, and train on TokenFilesDM(url)."
        )
    return Path(chosen or user_cache_path("lm-datamodules")).expanduser().absolute()


def digest_of(value: object) -> str:
    """A key for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def write_json(path: Path | Location, value: object) -> None:
    """Write an object, with the digest by which `read_json` tells that it is intact."""
    content = json.loads(json.dumps(value, default=msgspec.to_builtins))
    with locate(path).write() as file:
        file.write(json.dumps(content | {_SEAL: digest_of(content)}, indent=1).encode())


def read_json(path: Path | Location) -> Any:
    """The content of a cache file, or None if it is missing or damaged."""
    try:
        content = json.loads(locate(path).read())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    except PermissionError as error:
        raise UserError(
            f"{path} cannot be read. Have its owner allow that, or pass another cache_dir=."
        ) from error
    if not isinstance(content, dict):
        return None
    return content if _SEAL not in content or content.pop(_SEAL) == digest_of(content) else None


def lock_for(target: Path) -> BaseFileLock:
    return FileLock(target.with_name(f"{target.name}.lock"))


@contextmanager
def build_lock(target: Path) -> Iterator[None]:
    """Wait for any process that is building `target`. The system frees the lock of one that dies.

    It only saves work. On some file systems it does not reach other nodes, or does not exist.
    """
    lock = lock_for(target)
    try:
        make_cache_folder(target.parent)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            log.info("Waiting for another process that is building %s", target)
            lock.acquire()
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
    except OSError as error:
        raise UserError(
            f"This data is not in the cache yet, and {target.parent} cannot be written to "
            f"({error.strerror}). Pass cache_dir= a writable folder, or prepare the data as a "
            "user who can write there."
        ) from error
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS):
            raise
        raise UserError(
            f"Could not write the cache {target}: {error.strerror}. Make room or pass another "
            "cache_dir=, then run again: finished work is kept."
        ) from error
    finally:
        lock.release()
