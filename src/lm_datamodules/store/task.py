"""One part of a source to one shard. A task needs nothing from any other, so it runs anywhere."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..cache import atomic_write, write_json
from ..sources.base import Part
from .checksum import checksum, combine
from .manifest import ShardRecord, size_and_tail
from .pieces import Pieces, in_batches
from .recipe import Encoding
from .shared_encoding import read_encoding, unshared_cache

# Two batches are encoded while a third is read, which keeps the encoder's threads fed.
_BATCHES_AT_ONCE = 2


class _Tokens(NamedTuple):
    ids: NDArray[Any]
    ends: NDArray[np.int64]
    # For each empty row, the position of the token after it.
    skipped: NDArray[np.int64]
    characters: int


@dataclass(frozen=True)
class ShardTask:
    part: Part
    # Or the file that `share_encoding` wrote.
    encoding: Encoding | Path
    path: Path
    limit: int | None

    def __call__(self, on_progress: Callable[[int], object] | None = None) -> ShardRecord:
        """Write the shard, then a note beside it that lets a later build skip this task."""
        if not self.path.parent.is_dir():
            raise unshared_cache(self.path.parent)
        count = skipped = total = 0
        all_ends = [np.empty(0, np.int64)]
        with atomic_write(self.path) as file, closing(self._encoded()) as batches:
            for ids, ends, skipped_at, characters in batches:
                if self.limit is not None and len(ids) >= (room := self.limit - count):
                    ids, ends = ids[:room], np.append(ends[ends < room], room)
                    skipped_at = skipped_at[skipped_at < room]
                file.write(ids.data)
                all_ends.append(ends + count)
                total = combine(total, checksum(ids, ends), count)
                count += len(ids)
                skipped += len(skipped_at)
                if on_progress:
                    on_progress(characters)
                if count == self.limit:
                    break
            file.write(bytes(-file.tell() % 8))
            for ends in all_ends:
                file.write(ends.astype("<i8").data)
        documents = sum(map(len, all_ends))
        record = ShardRecord(
            self.path.name,
            count,
            documents,
            skipped,
            checksum=f"{total:016x}",
            cut=count == self.limit,
            tail=size_and_tail(self.path)[1],
        )
        write_json(self.path.with_suffix(".json"), msgspec.to_builtins(record))
        return record

    def _encoded(self) -> Generator[_Tokens, None, None]:
        # With a limit, reading ahead could download a file, or trip on a row, that is not needed.
        ahead = _BATCHES_AT_ONCE if self.limit is None else 0
        running: deque[Future[_Tokens]] = deque()
        given = self.encoding
        encoding = read_encoding(given) if isinstance(given, Path) else given
        with ThreadPoolExecutor(_BATCHES_AT_ONCE) as threads:
            for pieces in in_batches(self.part.read(), encoding.tokenizer):
                running.append(threads.submit(_encode, pieces, encoding))
                if len(running) > ahead:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()


def _encode(pieces: Pieces, encoding: Encoding) -> _Tokens:
    ids, offsets = encoding.tokenizer.encode_batch(pieces.texts)
    ids = ids.astype(encoding.dtype)
    starts, stops = offsets[:-1], offsets[1:]
    opens, closes = np.ones((2, len(starts)), bool)
    opens[pieces.resumed] = closes[pieces.continued] = False
    # A whole document may have no tokens, if the tokenizer drops all of its characters.
    vanished = opens & closes & (starts == stops)
    needs_bos = opens & ~vanished & _lacks(ids, starts, starts < stops, encoding.bos)
    needs_eos = closes & ~vanished & _lacks(ids, stops - 1, starts < stops, encoding.eos)
    # Interleaved, so that one document's EOS comes before the next one's BOS.
    needed = np.column_stack([needs_bos, needs_eos])
    markers = np.broadcast_to([encoding.bos or 0, encoding.eos or 0], needed.shape)
    ids = np.insert(ids, np.column_stack([starts, stops])[needed], markers[needed])
    offsets = offsets + np.append(0, needed.sum(axis=1).cumsum())
    skipped = np.concatenate([offsets[pieces.skipped], offsets[:-1][vanished]])
    return _Tokens(ids, offsets[1:][closes & ~vanished], skipped, pieces.size)


def _lacks(
    ids: NDArray[Any], places: NDArray[np.int64], has_ids: NDArray[np.bool_], marker: int | None
) -> NDArray[np.bool_]:
    """Which texts need `marker` added: one that already spells it there does not get two."""
    lacks = np.full(len(places), marker is not None)
    if marker is not None:
        lacks[has_ids] = ids[places[has_ids]] != marker
    return lacks
