"""The cache format: a folder of shards and the manifest that lists them (see docs/formats.md)."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..cache import read_json
from ..errors import UserError
from ..sources.paths import Names
from ..storage import Location, Region
from .checks import AT_ONCE, Check, failing
from .origins import SUFFIX, Recorded, content_of
from .store import Shard, TokenStore

# A store with no loss mask is still written in format 1, which older versions read.
FORMAT_VERSION = 2
MANIFEST = "manifest.json"
TAIL_BYTES = 16


class ShardRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """A shard file holds its tokens, zeros up to a multiple of 8 bytes, then its document ends.

    If it has a loss mask, a byte for each token follows.
    """

    file: str
    tokens: int
    documents: int
    skipped: int
    checksum: str
    # Whether it stopped at the limit on tokens.
    cut: bool
    # The file's last bytes, which show up a copy that was allocated but never finished.
    tail: str
    # Records that `transform` dropped. Written only if there are any.
    filtered: int = 0
    # The checksum of its loss mask, if it has one.
    mask: str | None = None
    # With a mask: its targets, and the records that were cut or left out, by the reason.
    notes: dict[str, int] | None = None
    # The checksum of the origins beside it, if it has any.
    origins: str | None = None
    # The lines or rows of its part, if the next shard goes on in the same file.
    lines: int | None = None

    def regions(self, folder: Location, dtype: str) -> tuple[Region, Region, Region]:
        """The tokens, the ends and the mask, which is empty if there is none."""
        tokens = Region(folder / self.file, dtype, self.tokens)
        ends = Region(tokens.path, "<i8", self.documents, tokens.stop + -tokens.stop % 8)
        return tokens, ends, Region(tokens.path, "u1", self.tokens if self.mask else 0, ends.stop)

    def open(self, folder: Location, dtype: str) -> Shard:
        tokens, ends, mask = self.regions(folder, dtype)
        masked = mask.view if self.mask else None
        return Shard(str(tokens.path), self.tokens, tokens.view, ends.whole, self.documents, masked)

    def checks(self, folder: Location, dtype: str) -> list[Check]:
        expected = [dtype, self.tokens, self.documents, self.checksum, self.mask]
        checks = [Check(folder / self.file, partial(self._matches, folder, dtype), expected)]
        if digest := self.origins:
            file = (folder / self.file).with_suffix(SUFFIX)
            checks.append(Check(file, lambda: bool(content_of(file, digest)), digest))
        return checks

    def is_intact(self, folder: Location, dtype: str) -> bool:
        """It reads all of a local file. At a URL, that is left to `lm-datamodules verify`."""
        if folder.is_remote:
            return self.is_complete(folder, dtype)
        return not any(check.fault() for check in self.checks(folder, dtype))

    def is_complete(self, folder: Location, dtype: str) -> bool:
        last = self.regions(folder, dtype)[-1]
        try:
            # Asking for a byte too many checks the size as well.
            return last.path.read(max(0, last.stop - TAIL_BYTES), TAIL_BYTES + 1).hex() == self.tail
        except FileNotFoundError:
            return False

    def _matches(self, folder: Location, dtype: str) -> bool:
        tokens, index, mask = self.regions(folder, dtype)
        if tokens.path.size() != mask.stop:
            return False
        between = tokens.path.read(tokens.stop, size) if (size := index.stop - tokens.stop) else b""
        padding = index.offset - tokens.stop
        ends = np.frombuffer(between[padding:], "<i8")
        return (
            not any(between[:padding])
            and bool(((ends >= 0) & (ends <= self.tokens)).all() and (np.diff(ends) >= 0).all())
            and _checksum_of(tokens, ends) == self.checksum
            and self.mask in (None, _checksum_of(mask, ends[:0]))
        )


def open_shards(
    records: list[ShardRecord], folder: Location, dtype: str, names: Names | None
) -> list[Shard]:
    """`names` are the files that their origins refer to by number."""
    shards, before = [], 0
    for record in records:
        shard = record.open(folder, dtype)
        if record.origins and shard.ends:
            file = (folder / record.file).with_suffix(SUFFIX)
            shard = replace(
                shard, origins=Recorded(file, record.origins, shard.ends, names, before)
            )
        shards.append(shard)
        before = 0 if record.lines is None else before + record.lines
    return shards


def _checksum_of(region: Region, ends: NDArray[np.int64]) -> str:
    total, size = 0, np.dtype(region.dtype).itemsize
    for start in range(0, region.length, AT_ONCE):
        count = min(AT_ONCE, region.length - start)
        content = region.path.read(region.offset + start * size, count * size)
        total = combine(total, checksum(np.frombuffer(content, region.dtype), ends - start), start)
    return f"{total:016x}"


class Manifest(msgspec.Struct, frozen=True):
    format: int
    source: str
    tokenizer: str
    dtype: str
    shards: list[ShardRecord]

    @classmethod
    def of(cls, source: str, tokenizer: str, dtype: str, shards: list[ShardRecord]) -> "Manifest":
        return cls(
            2 if any(shard.mask for shard in shards) else 1, source, tokenizer, dtype, shards
        )

    @staticmethod
    def read(folder: Location) -> "Manifest | None":
        """None if the store is unfinished or its manifest is damaged."""
        content = read_json(folder / MANIFEST)
        version = content.get("format") if isinstance(content, dict) else None
        if not isinstance(version, int) or version <= FORMAT_VERSION:
            with suppress(msgspec.ValidationError):
                return msgspec.convert(content, Manifest)
        if isinstance(version, int) and version > 1:
            raise UserError(
                f"{folder} has cache format {version}, in a form that this version of "
                "lm-datamodules does not read. Upgrade it, or pass another cache_dir=."
            )
        return None

    def checks(self, folder: Location) -> list[Check]:
        return [check for record in self.shards for check in record.checks(folder, self.dtype)]

    def is_intact(self, folder: Location, cache: Path | None = None) -> bool:
        """`cache` is where it is noted which shards have been checked."""
        if folder.is_remote:
            return all(record.is_intact(folder, self.dtype) for record in self.shards)
        return not failing(self.checks(folder), Path(folder.address), cache)

    def open(self, folder: Location, names: Names) -> TokenStore:
        shards = open_shards(self.shards, folder, self.dtype, names)
        total = masks = position = 0
        notes: Counter[str] = Counter()
        for record in self.shards:
            total = combine(total, int(record.checksum, 16), position)
            masks = combine(masks, int(record.mask or "0", 16), position)
            notes.update(record.notes)
            position += record.tokens
        skipped = sum(record.skipped for record in self.shards)
        filtered = sum(record.filtered for record in self.shards)
        checksum = f"{total:016x}" + f"{masks:016x}" * (self.format > 1)
        store = TokenStore(shards, self.source, checksum, skipped=skipped, filtered=filtered)
        store.notes = dict(notes)
        return store


_MODULUS = 2**64
_BASE = 0x9E3779B97F4A7C15
# What a document's end adds to the value of its last token.
_END = 0xD1B54A32D192ED03
_POWERS = np.cumprod(np.array([1] + [_BASE] * (2**14 - 1), np.uint64))


def checksum(tokens: NDArray[Any], ends: NDArray[np.int64]) -> int:
    """A checksum of tokens and document ends that does not depend on where shards are cut.

    It is the sum of `value * BASE**position` modulo 2**64, so pieces can be summed apart and
    combined. It guards against accidents, not against attacks.
    """
    total = 0
    for start in range(0, len(tokens), len(_POWERS)):
        values = tokens[start : start + len(_POWERS)].astype(np.uint64)
        first, last = ends.searchsorted([start + 1, start + len(values) + 1])
        values[ends[first:last] - start - 1] += np.uint64(_END)
        total = combine(total, int(values @ _POWERS[: len(values)]), start)
    return total


def combine(total: int, piece: int, position: int) -> int:
    """Add the checksum of a piece that starts at `position`."""
    return (total + piece * pow(_BASE, position, _MODULUS)) % _MODULUS
