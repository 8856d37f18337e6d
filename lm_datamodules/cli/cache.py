"""`cache`: list what the cache holds, and remove parts of it."""

import os
import re
import shutil
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from filelock import Timeout
from tabulate import tabulate

from ..cache import cache_root, lock_for
from ..errors import UserError
from ..reporting import format_bytes, printable
from ..sources.contents import forget
from ..storage import CACHE_TAG, COPIES, SOURCE, locate, size_on_disk
from ..tokens.checks import note_of
from ..tokens.manifest import MANIFEST, Manifest
from . import PROGRAM

_KEY = re.compile("[0-9a-f]{24}")
_SMALL_FOLDERS = {
    "alphabets": 'the characters of corpora, for "char"',
    "downloads": "files from outside the Hub",
    "listings": "file lists of Hub repositories, which offline runs need, and checks of files",
    "overlap": "figures of PerplexityCallback's check_overlap",
    "plans": "row plans of BestFit and PerDocument",
    "signatures": "the MinHash signatures of Deduplicate",
    "tasks": "the questions of benchmark tasks, and their tokens",
}
# Locks, and files that another process may still be writing.
_NOT_CONTENT = (".lock", ".tmp", ".partial")


@dataclass(frozen=True)
class Entry:
    """A store of tokens, a copy of remote ones, or one of the small folders beside the stores."""

    path: Path
    size: int
    last_use: float

    @property
    def key(self) -> str:
        """What `--remove` knows it by."""
        return self.path.name

    def describe(self) -> tuple[str, str]:
        """Its tokenizer and its source. No shard is opened, which would count as a use."""
        if self.key in _SMALL_FOLDERS:
            return "-", f"({_SMALL_FOLDERS[self.key]})"
        if self.path.parent.name == COPIES:
            url = "".join(file.read_text("utf-8", "replace") for file in self.path.glob(SOURCE))
            return "-", f"(a local copy of {url or 'remote tokens'})"
        try:
            manifest = Manifest.read(locate(self.path))
        except UserError:
            return "-", "(not readable by this user, or by this version)"
        if manifest is not None:
            return manifest.tokenizer, manifest.source
        try:
            with lock_for(self.path).acquire(blocking=False):
                return "-", "(unfinished)"
        except OSError as error:
            # Any other error is from a cache that this user may only read.
            return "-", "(being built)" if isinstance(error, Timeout) else "(unfinished)"

    def remove(self) -> None:
        """Refuses what is being built. Of a link, only the link goes."""
        if self.path.is_symlink():
            self.path.unlink()
        elif self.path.parent.name == COPIES:
            shutil.rmtree(self.path)
        elif self.key in _SMALL_FOLDERS:
            for file in (files := _content(self.path)):
                with _holding(file):
                    file.unlink(missing_ok=True)
                note_of(file, self.path.parent).unlink(missing_ok=True)
            forget(self.path.parent, {file.stem for file in files})
        else:
            with _holding(self.path):
                # First, so that an interrupted removal leaves an unfinished store.
                (self.path / MANIFEST).unlink(missing_ok=True)
                shutil.rmtree(self.path)
            note_of(self.path, self.path.parent.parent).unlink(missing_ok=True)
            forget(self.path.parent.parent, {self.key})


def find_entries(root: Path) -> list[Entry]:
    """The stores, the last used first, then the small folders. Nothing else in `root` is ours."""
    stores = [
        _measure(folder, list(folder.rglob("*")))
        for folder in [*root.glob("tokens/*"), *root.glob(f"{COPIES}/*")]
        if _KEY.fullmatch(folder.name) and folder.is_dir()
    ]
    small = [
        _measure(root / name, files)
        for name in _SMALL_FOLDERS
        if (root / name / CACHE_TAG).exists() and (files := _content(root / name))
    ]
    return sorted(stores, key=lambda entry: -entry.last_use) + small


def _content(folder: Path) -> list[Path]:
    return [
        file
        for file in folder.iterdir()
        if file.is_file() and file.name != CACHE_TAG and file.suffix not in _NOT_CONTENT
    ]


def _measure(folder: Path, paths: list[Path]) -> Entry:
    size, times = 0, []
    for file in filter(os.path.isfile, paths):
        # A running build moves its files.
        with suppress(FileNotFoundError):
            status = file.lstat()
            size += size_on_disk(file) if folder.parent.name == COPIES else status.st_size
            # Listing the cache reads the manifest. Only using it reads the shards.
            times.append(status.st_mtime if file.name in (MANIFEST, SOURCE) else status.st_atime)
    return Entry(folder, size, max(times, default=folder.stat().st_mtime))


@contextmanager
def _holding(target: Path) -> Iterator[None]:
    try:
        with lock_for(target).acquire(blocking=False):
            yield
    except Timeout:
        raise UserError(
            f"{target} is being built, so it was not removed. Let that finish, or stop it."
        ) from None
    except OSError as error:
        raise UserError(
            f"{target} cannot be removed ({error.strerror}). Stop the runs that use it, and run "
            "this as a user who can write there."
        ) from error


_HEADER = ("key", "size", "last use", "tokenizer", "source")
_LAST_USE = (
    "Last use is the files' access time: up to a day behind on most Linux mounts, and the time of "
    "the build on those with noatime."
)


def main(argv: list[str]) -> None:
    """Run the command."""
    parser = ArgumentParser(
        f"{PROGRAM} cache", description="List the caches, or remove chosen ones."
    )
    parser.add_argument(
        "--remove",
        nargs="+",
        metavar="KEY",
        help="Keys from the list, or the start of each. Stop any run that reads them first.",
    )
    add_cache_option(parser)
    args = parser.parse_args(argv)
    root = cache_root(args.cache_dir)
    try:
        entries = find_entries(root)
        if not args.remove:
            return _list(entries, root)
        for entry in dict.fromkeys(_named(key, entries, root) for key in args.remove):
            _, source = entry.describe()
            entry.remove()
            print(printable(f"Removed {entry.key} ({format_bytes(entry.size)}): {source}"))
    except PermissionError as error:
        raise UserError(
            f"{error.filename}: {error.strerror}. Run this as the owner of that cache."
        ) from error


def add_cache_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--cache_dir", help="By default $LM_DATAMODULES_CACHE, or else the user's cache folder."
    )


def _list(entries: list[Entry], root: Path) -> None:
    if not entries:
        print(printable(f"Nothing is cached in {root}."))
        return
    rows = []
    for entry in entries:
        used = f"{datetime.fromtimestamp(entry.last_use):%Y-%m-%d %H:%M}"
        rows.append((entry.key, format_bytes(entry.size), used, *map(printable, entry.describe())))
    print(tabulate(rows, _HEADER, "plain", disable_numparse=True))
    print(printable(f"{format_bytes(sum(entry.size for entry in entries))} in {root}"))
    print(_LAST_USE)


def _named(key: str, entries: list[Entry], root: Path) -> Entry:
    found = [entry for entry in entries if key and entry.key.startswith(key)]
    if not found:
        raise UserError(
            f"No key in {root} starts with {key!r}, so nothing was removed. "
            f"`{PROGRAM} cache` lists the keys."
        )
    if len(found) > 1:
        keys = ", ".join(entry.key for entry in found)
        raise UserError(f"{key!r} starts several keys ({keys}). Pass more of the one to remove.")
    return found[0]
