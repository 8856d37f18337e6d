"""Checking a file in full before it is used, unless it is as it was when last checked.

A note in the cache holds the stamps, of size and times, under which files were found intact.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from ..cache import build_lock, cache_root, digest_of, make_cache_folder, read_json, write_json
from ..errors import UserError
from ..reporting import progress_bar
from ..storage import Location

FILES_AT_ONCE = 8
AT_ONCE = 2**21
# What this process has found, since it may have nowhere to write a note.
_found: dict[tuple[Location, str], bool] = {}


class Check(NamedTuple):
    file: Location
    # It reads the whole file.
    matches: Callable[[], bool]
    # What the file is compared with, if it does not hold that itself.
    expected: object = None

    def fault(self) -> str | None:
        try:
            return None if self.matches() else "damaged"
        except (FileNotFoundError, NotADirectoryError):
            return "missing"

    def stamp(self) -> str | None:
        """With no folder in it, since machines mount one disk at different paths."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return digest_of([self.file.name, self.expected, *self.file.identity()[1:]])
        return None


def failing(checks: Sequence[Check], subject: Path, cache: Path | None) -> list[Location]:
    """The missing and damaged ones among the local files that make up `subject`."""
    stamps = [check.stamp() for check in checks]
    notes = _notes_of(subject, cache)
    if _unnoted(stamps, notes):
        with ExitStack() as held:
            # One process reads the files, and the others its note.
            for note in notes:
                with suppress(UserError):
                    held.enter_context(build_lock(note))
                    break
            new = _unnoted(stamps, notes)
            bad = _damaged({s: c for s, c in zip(stamps, checks, strict=True) if s and s in new})
            _write(notes, [stamp for stamp in stamps if stamp and stamp not in bad])
            stamps = [None if stamp in bad else stamp for stamp in stamps]
    return [check.file for check, stamp in zip(checks, stamps, strict=True) if stamp is None]


def note_as_intact(checks: Sequence[Check], subject: Path, cache: Path) -> None:
    """For files that have just been written, which need not be read back."""
    _write(_notes_of(subject, cache), [*filter(None, map(Check.stamp, checks))])


def note_of(subject: Path, cache: Path) -> Path:
    name = subject.relative_to(cache) if subject.is_relative_to(cache) else subject
    return cache / "checked" / f"{digest_of(os.fspath(name))}.json"


def hash_of(file: Location, size: int) -> str:
    """The XXH3-64 of its first `size` bytes."""
    digest = xxhash.xxh3_64()
    for start in range(0, size, AT_ONCE):
        digest.update(file.read(start, min(AT_ONCE, size - start)))
    return digest.hexdigest()


def _notes_of(subject: Path, cache: Path | None) -> list[Path]:
    """The user's own cache stands in for one that cannot be written to."""
    roots = [cache] if cache else []
    with suppress(UserError):
        roots.append(cache_root(None))
    return [note_of(subject, root) for root in dict.fromkeys(roots)]


def _unnoted(stamps: list[str | None], notes: list[Path]) -> set[str]:
    new = set(filter(None, stamps))
    for note in notes:
        with suppress(UserError, OSError):
            if new and (known := read_json(note)):
                new.difference_update(known.get("intact", ()))
    return new


def _damaged(checks: dict[str, Check]) -> set[str]:
    """Of checks by their stamps."""
    if unread := {s: check for s, check in checks.items() if (check.file, s) not in _found}:
        bar = progress_bar("Checking new or changed files", len(unread), " files")
        with bar, ThreadPoolExecutor(FILES_AT_ONCE) as threads:
            for stamp, fault in zip(unread, threads.map(Check.fault, unread.values()), strict=True):
                _found[unread[stamp].file, stamp] = fault is None
                bar.update()
    return {stamp for stamp, check in checks.items() if not _found[check.file, stamp]}


def _write(notes: list[Path], stamps: list[str]) -> None:
    for note in notes:
        with suppress(OSError):
            make_cache_folder(note.parent)
            write_json(note, {"format": 1, "intact": stamps})
            return
