"""Where the documents of a shard came from, and the file beside it that says so."""

import json
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..errors import UserError
from ..sources.paths import Names
from ..storage import Location

SUFFIX = ".origins"
Ints = NDArray[np.int64]


class Found(NamedTuple):
    """The origins of some documents: the i-th is at `lines[i]` of `files[which[i]]`."""

    files: list[str | None]
    which: Ints
    lines: Ints

    @staticmethod
    def of(blocks: Sequence[tuple[str, Sequence[int]]]) -> "Found":
        """Of the rows of some blocks, from each one's file and lines."""
        files: dict[str | None, int] = {}
        numbers = np.array([files.setdefault(file, len(files)) for file, _ in blocks], np.int64)
        lines = [np.arange(n.start, n.stop) if isinstance(n, range) else n for _, n in blocks if n]
        which = numbers.repeat([len(n) for _, n in blocks])
        return Found([*files], which, np.concatenate([numbers[:0], *lines]))


class Origins(Protocol):
    """Those of a shard's documents. Nothing is read until they are asked for."""

    @property
    def key(self) -> object:
        """Plain values that differ whenever the origins do."""

    def at(self, positions: Ints, short: bool) -> Found:
        """Of the documents that hold these tokens of the shard."""


def write_origins(path: Location, found: Found) -> str:
    """Write them as runs of consecutive lines (see docs/formats.md), and give the checksum."""
    numbers = np.arange(len(found.lines))
    table = np.stack([numbers, found.which, found.lines - numbers])
    runs = table[:, np.diff(table[1:], prepend=-1).any(axis=0)]
    content = json.dumps(found.files).encode() + b"\n"
    content += np.diff(runs, prepend=0).astype("<i8").tobytes()
    with path.write() as file:
        file.write(zlib.compress(content, 1))
    return xxhash.xxh3_64_hexdigest(content)


def content_of(path: Location, checksum: str) -> bytes | None:
    """None if the file is damaged."""
    with suppress(zlib.error):
        content = (stream := zlib.decompressobj()).decompress(path.read())
        is_whole = stream.eof and not stream.unused_data
        return content if is_whole and xxhash.xxh3_64_hexdigest(content) == checksum else None
    return None


@dataclass(frozen=True, eq=False)
class Recorded:
    """The origins in a file. With no `names`, it spells out its files, and does not number them."""

    path: Location
    checksum: str
    ends: Callable[[], NDArray[Any]]
    names: Names | None
    # Those that earlier shards took, if this one starts part of the way through a file.
    lines_before: int

    @property
    def key(self) -> object:
        return [self.checksum, self.names and self.names.digest, self.lines_before]

    def at(self, positions: Ints, short: bool) -> Found:
        return self.of(_ends_of(self).searchsorted(positions, "right"), short)

    def of(self, documents: Ints, short: bool) -> Found:
        files, (firsts, which, offsets) = _runs_of(self)
        runs = firsts.searchsorted(documents, "right") - 1
        used, which = np.unique(which[runs], return_inverse=True)
        names = [self._name(files[index], short) for index in used]
        return Found(names, which, documents + offsets[runs] + self.lines_before)

    def _name(self, file: str | None, short: bool) -> str | None:
        if file is None or self.names is None:
            return file
        number, slash, member = file.partition("/")
        return (self.names.short if short else self.names.paths)[int(number)] + slash + member


@dataclass(frozen=True, eq=False)
class Numbered:
    """The documents of another tool's file, which is one of `names`, by their numbers in it."""

    names: Names
    number: int
    ends: Callable[[], NDArray[Any]]

    @property
    def key(self) -> object:
        return [self.names.digest, self.number]

    def at(self, positions: Ints, short: bool) -> Found:
        name = (self.names.short if short else self.names.paths)[self.number]
        lines = _ends_of(self).searchsorted(positions, "right") + 1
        return Found([name], np.zeros_like(lines), lines)


@dataclass(frozen=True)
class _Through:
    own: Origins
    source: Recorded

    @property
    def key(self) -> object:
        return [self.own.key, self.source.key]

    def at(self, positions: Ints, short: bool) -> Found:
        return self.source.of(self.own.at(positions, short).lines - 1, short)


def through(own: Origins | None, source: Origins | None) -> Origins | None:
    """For a shard whose rows are the documents of another, the origins of those."""
    return _Through(own, source) if own and isinstance(source, Recorded) else None


@lru_cache(maxsize=64)
def _ends_of(origins: Recorded | Numbered) -> Ints:
    return np.asarray(origins.ends()).astype(np.int64, copy=False)


@lru_cache(maxsize=64)
def _runs_of(origins: Recorded) -> tuple[list[str | None], Ints]:
    with suppress(FileNotFoundError):
        if content := content_of(origins.path, origins.checksum):
            files, _, runs = content.partition(b"\n")
            return json.loads(files), np.frombuffer(runs, "<i8").reshape(3, -1).cumsum(axis=1)
    raise UserError(f"{origins.path} is missing or damaged. Prepare, copy or export it again.")
