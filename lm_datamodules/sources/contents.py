"""Recognising local files by their content, after their paths or times have changed.

Cache keys hold files' stamps, which cost no reading. A note beside each key holds hashes of the
bytes behind it, so that other stamps for the same bytes can lead to the same entry.
"""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import xxhash

from ..cache import build_lock, digest_of, read_json, write_json
from ..errors import UserError
from ..reporting import progress_bar
from ..storage import Location, locate
from .base import BLOCK_BYTES, LongText, Source

# A file is hashed in spans of this size, so that many workers can share it. Notes rest on it.
_SPAN_BYTES = 64 * 2**20


class Stamp(list[str | int]):
    """A local file's path, size and times, in an identity. `reading` is what its name says."""

    def __init__(self, path: Location, reading: object) -> None:
        super().__init__(path.identity())
        self.path, self.size, self.reading = str(path), int(self[1]), reading

    def is_current(self) -> bool:
        return os.path.exists(self.path) and locate(self.path).identity() == self


class _Hashed(msgspec.Struct, array_like=True):
    stamp: str
    # Of the file's first bytes. A limit on tokens leaves the rest unread, so it cannot matter.
    length: int
    hash: str


class _Note(msgspec.Struct):
    format: int
    entry: str
    files: list[_Hashed]


class _Span(NamedTuple):
    path: str
    start: int
    stop: int


class Contents:
    """What is known of the files in `description`, whose digest is the key of a cache entry."""

    def __init__(self, description: object, cache: Path, executor: Executor | None = None) -> None:
        self.key = digest_of(description)
        self.stamps: list[Stamp] = []
        self._shape = digest_of(self._without_stamps(description))
        self._path = cache / "contents" / f"{self._shape}-{self.key}.json"
        self._executor = executor
        self._hashes: dict[tuple[str, int], str] = {}

    def find(self, is_usable: Callable[[str], bool]) -> str | None:
        """The key of an entry that was made of the same bytes under other stamps."""
        if not self.stamps:
            return None
        if (own := _read(self._path)) and is_usable(own.entry):
            return own.entry
        if not (paths := sorted(self._path.parent.glob(f"{self._shape}-*.json"))):
            return None
        with ExitStack() as held:
            # One process reads the files. With a read-only cache, each must.
            with suppress(UserError):
                held.enter_context(build_lock(self._path))
            notes = [*filter(None, map(_read, {*paths, self._path}))]
            self._hashes |= {(f.stamp, f.length): f.hash for note in notes for f in note.files}
            for entry, note in sorted({note.entry: note for note in notes}.items()):
                if not is_usable(entry):
                    continue
                files = self._hashed([file.length for file in note.files])
                if files and [f.hash for f in files] == [f.hash for f in note.files]:
                    self._write(entry, files)
                    return entry
        return None

    def note(self, lengths: Callable[[], Mapping[str, int] | None] | None = None) -> None:
        """Once, for the entry under `key`. `lengths` gives how much of each path went into it.

        If that gives None, nothing is hashed, and other stamps will not lead here.
        """
        if not self.stamps or self._is_noted():
            return
        # A cache that cannot be written to still serves.
        with suppress(UserError), build_lock(self._path):
            if self._is_noted():
                return
            read = lengths() if lengths else {stamp.path: stamp.size for stamp in self.stamps}
            if read is None:
                self._write(self.key, [])
            elif files := self._hashed([read.get(stamp.path, 0) for stamp in self.stamps]):
                self._write(self.key, files)

    def _is_noted(self) -> bool:
        return (note := _read(self._path)) is not None and note.entry == self.key

    def _without_stamps(self, value: Any) -> object:
        if isinstance(value, Stamp):
            self.stamps.append(value)
            return [value.size, value.reading]
        if isinstance(value, dict):
            return {name: self._without_stamps(value[name]) for name in sorted(value)}
        return [*map(self._without_stamps, value)] if isinstance(value, list | tuple) else value

    def _hashed(self, lengths: list[int]) -> list[_Hashed] | None:
        """None if a file cannot be read, or is no longer what its stamp stands for."""
        if len(lengths) != len(self.stamps):
            return None
        keys = [(digest_of(s), length) for s, length in zip(self.stamps, lengths, strict=True)]
        new = {k: s for k, s in zip(keys, self.stamps, strict=True) if k not in self._hashes}
        spans = {key: _spans(stamp.path, key[1]) for key, stamp in new.items()}
        try:
            found = _hash_all([span for some in spans.values() for span in some], self._executor)
        except OSError:
            return None
        if not all(stamp.is_current() for stamp in new.values()):
            return None
        self._hashes |= {key: digest_of([found[s] for s in some]) for key, some in spans.items()}
        return [_Hashed(*key, self._hashes[key]) for key in keys]

    def _write(self, entry: str, files: list[_Hashed]) -> None:
        with suppress(OSError):
            write_json(self._path, _Note(1, entry, files))


def forget(cache: Path, entries: Collection[str]) -> None:
    """Remove the notes that lead to `entries`. One that stays does no harm."""
    for path in cache.glob("contents/*.json"):
        if (note := _read(path)) and note.entry in entries:
            with suppress(OSError):
                path.unlink()


def _read(path: Path) -> _Note | None:
    with suppress(UserError, msgspec.ValidationError):
        note = msgspec.convert(read_json(path), _Note)
        return note if note.format == 1 and note.entry.isalnum() else None
    return None


def _spans(path: str, length: int) -> list[_Span]:
    return [_Span(path, at, min(at + _SPAN_BYTES, length)) for at in range(0, length, _SPAN_BYTES)]


def _hash_all(spans: list[_Span], executor: Executor | None) -> dict[_Span, str]:
    tasks: dict[int, list[_Span]] = {}
    total = 0
    for span in spans:
        tasks.setdefault(total // _SPAN_BYTES, []).append(span)
        total += span.stop - span.start
    if len(tasks) < 2:
        return _hash(spans)
    futures = [executor.submit(_hash, task) for task in tasks.values()] if executor else []
    found: dict[_Span, str] = {}
    with progress_bar("Hashing the files", total, "B") as bar, ThreadPoolExecutor() as threads:
        for some in (
            (f.result() for f in futures) if futures else threads.map(_hash, tasks.values())
        ):
            found |= some
            bar.update(sum(span.stop - span.start for span in some))
    return found


def _hash(spans: Iterable[_Span]) -> dict[_Span, str]:
    found = {}
    for span in spans:
        hasher = xxhash.xxh3_128()
        with open(span.path, "rb") as file:
            file.seek(span.start)
            for at in range(span.start, span.stop, BLOCK_BYTES):
                hasher.update(file.read(min(BLOCK_BYTES, span.stop - at)))
        found[span] = hasher.hexdigest()
    return found


def alphabet_of(sources: list[Source], cache: Path) -> str:
    """Every character in `sources`, sorted. It is cached, so that a warm start reads no text."""
    identities = [source.identity() for source in sources]
    if None in identities:
        return _scan(sources)
    contents, folder = Contents(identities, cache), cache / "alphabets"
    if (known := read_json(path := folder / f"{contents.key}.json")) is None:
        if key := contents.find(lambda key: read_json(folder / f"{key}.json") is not None):
            return str(read_json(folder / f"{key}.json")["characters"])
        with build_lock(path):
            known = {"format": 1, "characters": _scan(sources)}
            write_json(path, known)
    contents.note()
    return str(known["characters"])


def _scan(sources: Iterable[Source]) -> str:
    seen: set[str] = set()
    for part in (part for source in sources for part in source.parts()):
        for block in part.read():
            for text in block.chunks() if isinstance(block, LongText) else block:
                seen.update(text or "")
    return "".join(sorted(seen))
