"""Reading every byte of a cache entry or an export, to compare it with its manifest."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..errors import UserError
from ..storage import Location, Region
from .checksum import checksum, combine
from .export.manifest import STARTED, Export
from .manifest import Manifest, ShardRecord

_AT_ONCE = 2**23


class Check(NamedTuple):
    file: Location
    matches: Callable[[], bool]

    def fault(self) -> str | None:
        if not self.file.exists():
            return "missing"
        return None if self.matches() else "damaged"


def checks_of(folder: Location) -> Iterator[Check]:
    """One for each file that the manifest in `folder` lists."""
    if export := Export.at(folder):
        for name, store in export.manifest.stores.items():
            yield from _shard_checks(export.folder_of(name), store.dtype, store.shards)
        for name, digest in export.manifest.files.items():
            yield Check(folder / name, partial(_file_matches, folder / name, digest))
        for name in export.manifest.sources:
            yield from checks_of(folder / name)
    elif manifest := Manifest.read(folder):
        yield from _shard_checks(folder, manifest.dtype, manifest.shards)
    elif (folder / STARTED).exists():
        raise UserError(f"The export {folder} is unfinished. Run the export again to finish it.")
    else:
        raise UserError(
            f"{folder} has no manifest that can be read. Pass the folder of an export, or the key "
            "of a finished cache entry."
        )


def _shard_checks(folder: Location, dtype: str, records: list[ShardRecord]) -> Iterator[Check]:
    for record in records:
        yield Check(folder / record.file, partial(_shard_matches, record, folder, dtype))


def _file_matches(file: Location, expected: str) -> bool:
    digest, size = xxhash.xxh3_64(), file.size()
    for start in range(0, size, _AT_ONCE):
        digest.update(file.read(start, min(_AT_ONCE, size - start)))
    return digest.hexdigest() == expected


def _shard_matches(record: ShardRecord, folder: Location, dtype: str) -> bool:
    tokens, index, mask = record.regions(folder, dtype)
    if tokens.path.size() != mask.stop:
        return False
    between = tokens.path.read(tokens.stop, size) if (size := index.stop - tokens.stop) else b""
    padding = index.offset - tokens.stop
    ends = np.frombuffer(between[padding:], "<i8")
    return (
        not any(between[:padding])
        and bool(((ends >= 0) & (ends <= record.tokens)).all() and (np.diff(ends) >= 0).all())
        and _checksum_of(tokens, ends) == record.checksum
        and record.mask in (None, _checksum_of(mask, ends[:0]))
    )


def _checksum_of(region: Region, ends: NDArray[np.int64]) -> str:
    total, size = 0, np.dtype(region.dtype).itemsize
    for start in range(0, region.length, _AT_ONCE):
        count = min(_AT_ONCE, region.length - start)
        content = region.path.read(region.offset + start * size, count * size)
        total = combine(total, checksum(np.frombuffer(content, region.dtype), ends - start), start)
    return f"{total:016x}"
