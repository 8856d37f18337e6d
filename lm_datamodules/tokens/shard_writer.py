"""Writing a shard, and the task that makes one from a part of a source on any machine."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import lru_cache

import msgspec
import numpy as np

from ..cache import read_json, write_json
from ..errors import UserError
from ..sources.base import Part
from ..storage import Location, locate
from ..tokenization import Tokenizer, load_tokenizer
from ..tokenization.loading import snapshot
from .encoder import Encoder, Tokens
from .manifest import TAIL_BYTES, ShardRecord, checksum, combine
from .origins import SUFFIX, Found, write_origins
from .store import TRAINED, Ints


def write_shard(
    path: Location,
    batches: Iterable[Tokens],
    limit: int | None = None,
    on_progress: Callable[[int], object] | None = None,
    origins: Found | Part | None = None,
) -> ShardRecord:
    """Write up to `limit` tokens, then a note beside them that lets a later run skip the work.

    `origins` are those of the documents, or the part that the batches are read from.
    """
    count = skipped = filtered = total = 0
    mask_total: int | None = None
    notes: Counter[str] = Counter()
    all_ends, gaps = [], [np.empty(0, np.int64)]
    blocks: list[tuple[str, Sequence[int]]] = []
    with tempfile.SpooledTemporaryFile(2**24) as masks, path.write() as file:
        for batch in batches:
            ids, ends, _, skipped_at, filtered_at, *_ = batch
            if limit is not None and len(ids) >= (room := limit - count):
                ids, ends = ids[:room], np.append(ends[ends < room], room)
                skipped_at = skipped_at[skipped_at < room]
                filtered_at = filtered_at[filtered_at < room]
            file.write(ids.data)
            if batch.mask is not None:
                masks.write((mask := batch.mask[: len(ids)]).data)
                mask_total = combine(mask_total or 0, checksum(mask, ends[:0]), count)
                if batch.notes is not None:
                    notes.update({**batch.notes, TRAINED: int(mask.sum())})
            else:
                gaps += [skipped_at + count, filtered_at + count]
            blocks += batch.origins
            all_ends.append(ends + count)
            total = combine(total, checksum(ids, ends), count)
            count += len(ids)
            skipped += len(skipped_at)
            filtered += len(filtered_at)
            if on_progress:
                on_progress(batch.characters)
            if count == limit:
                break
        file.write(bytes(-file.tell() % 8))
        for ends in all_ends:
            file.write(ends.astype("<i8").data)
        masks.seek(0)
        shutil.copyfileobj(masks, file)
        size = file.tell()
    lines = None
    if isinstance(origins, Part):
        starts = np.concatenate([[0], *all_ends])
        lines, origins = (
            origins.lines_read,
            _of_documents(Found.of(blocks), starts[starts < count], gaps),
        )
    record = ShardRecord(
        path.name,
        tokens=count,
        documents=sum(map(len, all_ends)),
        skipped=skipped,
        checksum=f"{total:016x}",
        cut=count == limit,
        tail=path.read(max(0, size - TAIL_BYTES)).hex(),
        filtered=filtered,
        mask=None if mask_total is None else f"{mask_total:016x}",
        notes=dict(notes) or None,
        origins=write_origins(path.with_suffix(SUFFIX), origins) if origins and count else None,
        lines=lines,
    )
    write_json(path.with_suffix(".json"), record)
    return record


def _of_documents(rows: Found, starts: Ints, gaps: list[Ints]) -> Found:
    """`gaps` have, for each row that gave no document, the position of the token after it."""
    kept = np.arange(len(starts)) + np.sort(np.concatenate(gaps)).searchsorted(starts, "right")
    # How far the reader had run ahead of a limit must not show.
    files = rows.files[: rows.which[kept].max(initial=0) + 1]
    return Found(files, rows.which[kept], rows.lines[kept])


def finished_shards(folder: Location, dtype: str) -> dict[int, ShardRecord]:
    """The intact shards that other runs have written in `folder`, by the number in their names."""
    found: dict[int, ShardRecord] = {}
    # In order: of those that a task left under several limits, the last had the least room.
    for name in sorted(name for name in names_in(folder) if name.endswith(".json")):
        number = name.partition(".")[0].partition("-")[0]
        if number.isdecimal() and int(number) not in found:
            with suppress(msgspec.ValidationError):
                record = msgspec.convert(read_json(folder / name), ShardRecord)
                if record.is_intact(folder, dtype):
                    found[int(number)] = record
    return found


def names_in(folder: Location) -> list[str]:
    try:
        return folder.names()
    except FileNotFoundError:
        return []


@dataclass(frozen=True)
class ShardTask:
    """Encodes one part into one shard. It needs nothing from any other task."""

    part: Part
    encoder: Encoder
    # Or the file that `share_tokenizer` wrote.
    tokenizer: Tokenizer | Location
    path: Location
    limit: int | None

    def __call__(self, on_progress: Callable[[int], object] | None = None) -> ShardRecord:
        if not (path := locate(self.path)).is_remote and not path.parent.exists():
            raise not_shared(path.parent)
        given = self.tokenizer
        tokenizer = given if isinstance(given, Tokenizer) else _read_tokenizer(given)
        # With a limit, reading ahead could download a file, or trip on a row, that is not needed.
        with closing(self.encoder.batches(self.part, tokenizer, self.limit is None)) as batches:
            return write_shard(path, batches, self.limit, on_progress, self.part)


def share_tokenizer(tokenizer: Tokenizer, file: Location) -> Tokenizer | Location:
    """Write one copy for all tasks. A tokenizer that is code goes with each task instead."""
    if (values := snapshot(tokenizer)) is None:
        return tokenizer
    write_json(file, {"tokenizer": values})
    return file


@lru_cache(maxsize=4)
def _read_tokenizer(path: Location) -> Tokenizer:
    """Cached by path, which holds the store's key and so changes when the tokenizer does."""
    if (saved := read_json(path)) is None:
        raise not_shared(path)
    return load_tokenizer(saved["tokenizer"])


def not_shared(path: Location) -> UserError:
    return UserError(
        f"{path} is not there for all processes. Pass a cache_dir= that this machine and every "
        "worker see at the same path, and remove nothing from it during the build. An export needs "
        "such a folder, or a bucket, as its destination."
    )
