"""One part of a source to one shard. A task needs nothing from any other, so it runs anywhere."""

import shutil
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..cache import read_json, write_json
from ..errors import UserError
from ..sources.base import Part
from ..storage import Location, locate
from ..tokenization import load_tokenizer
from ..tokenization.loading import snapshot
from .checksum import checksum, combine
from .labelled import Examples, LabelledPart
from .manifest import TAIL_BYTES, ShardRecord
from .pieces import Pieces, in_batches
from .recipe import Encoding
from .shard import TRAINED

# Two batches are encoded while a third is read, which keeps the encoder's threads fed.
_BATCHES_AT_ONCE = 2


class _Tokens(NamedTuple):
    ids: NDArray[Any]
    ends: NDArray[np.int64]
    # For each empty row, and each dropped record, the position of the token after it.
    skipped: NDArray[np.int64]
    filtered: NDArray[np.int64]
    characters: int
    mask: NDArray[np.bool_] | None = None
    notes: Mapping[str, int] | None = None


@dataclass(frozen=True)
class ShardTask:
    part: Part
    # Or the file that `share_encoding` wrote.
    encoding: Encoding | Location
    path: Location
    limit: int | None

    def __call__(self, on_progress: Callable[[int], object] | None = None) -> ShardRecord:
        """Write the shard, then a note beside it that lets a later build skip this task."""
        if not (path := locate(self.path)).is_remote and not path.parent.exists():
            raise unshared_cache(path.parent)
        count = skipped = filtered = total = mask_total = 0
        notes: Counter[str] = Counter()
        all_ends = [np.empty(0, np.int64)]
        masks = tempfile.SpooledTemporaryFile(2**24)  # noqa: SIM115
        with masks, path.write() as file, closing(self._encoded()) as batches:
            for ids, ends, skipped_at, filtered_at, characters, mask, noted in batches:
                if self.limit is not None and len(ids) >= (room := self.limit - count):
                    ids, ends = ids[:room], np.append(ends[ends < room], room)
                    skipped_at = skipped_at[skipped_at < room]
                    filtered_at = filtered_at[filtered_at < room]
                file.write(ids.data)
                if mask is not None:
                    masks.write((mask := mask[: len(ids)]).data)
                    mask_total = combine(mask_total, checksum(mask, ends[:0]), count)
                    notes.update({**(noted or {}), TRAINED: int(mask.sum())})
                all_ends.append(ends + count)
                total = combine(total, checksum(ids, ends), count)
                count += len(ids)
                skipped += len(skipped_at)
                filtered += len(filtered_at)
                if on_progress:
                    on_progress(characters)
                if count == self.limit:
                    break
            file.write(bytes(-file.tell() % 8))
            for ends in all_ends:
                file.write(ends.astype("<i8").data)
            masks.seek(0)
            shutil.copyfileobj(masks, file)
            size = file.tell()
        documents, cut = sum(map(len, all_ends)), count == self.limit
        tail = path.read(max(0, size - TAIL_BYTES)).hex()
        masked = (f"{mask_total:016x}", {**notes}) if isinstance(self.part, LabelledPart) else ()
        record = ShardRecord(
            path.name, count, documents, skipped, f"{total:016x}", cut, tail, filtered, *masked
        )
        write_json(path.with_suffix(".json"), record)
        return record

    def _encoded(self) -> Generator[_Tokens, None, None]:
        # With a limit, reading ahead could download a file, or trip on a row, that is not needed.
        ahead = _BATCHES_AT_ONCE if self.limit is None else 0
        running: deque[Future[_Tokens]] = deque()
        given = self.encoding
        encoding = given if isinstance(given, Encoding) else _read_encoding(given)
        if isinstance(self.part, LabelledPart):
            yield from (_joined(one, encoding) for one in self.part.examples(encoding.tokenizer))
            return
        with ThreadPoolExecutor(_BATCHES_AT_ONCE) as threads:
            for pieces in in_batches(self.part.read(), encoding.tokenizer):
                running.append(threads.submit(_encode, pieces, encoding))
                if len(running) > ahead:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()


def share_encoding(encoding: Encoding, file: Location) -> Encoding | Location:
    """One copy for all tasks, not one in each. Itself, if its tokenizer has no plain form."""
    if (tokenizer := snapshot(encoding.tokenizer)) is None:
        return encoding
    write_json(file, {"tokenizer": tokenizer, "bos": encoding.bos, "eos": encoding.eos})
    return file


@lru_cache(maxsize=4)
def _read_encoding(path: Location) -> Encoding:
    """Cached by path, which holds the store's key and so changes when the encoding does."""
    if (saved := read_json(path)) is None:
        raise unshared_cache(path)
    return Encoding(load_tokenizer(saved["tokenizer"]), saved["bos"], saved["eos"])


def unshared_cache(path: Location) -> UserError:
    return UserError(
        f"{path} is not there for all processes. Pass a cache_dir= that this machine and every "
        "worker see at the same path, and remove nothing from it during the build. An export needs "
        "such a folder, or a bucket, as its destination."
    )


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
    ends = offsets[1:][closes & ~vanished]
    return _Tokens(ids, ends, skipped, offsets[pieces.filtered], pieces.size)


def _joined(examples: Examples, encoding: Encoding) -> _Tokens:
    kept, skipped, filtered, notes = examples
    ids = np.concatenate([np.empty(0, np.uint32), *(one.ids for one in kept)])
    mask = np.concatenate([np.empty(0, bool), *(one.is_target for one in kept)])
    ends = np.cumsum([len(one.ids) for one in kept], dtype=np.int64)
    places = np.zeros(skipped, np.int64), np.zeros(filtered, np.int64)
    # For the progress bar, which counts text: about four characters a token.
    return _Tokens(ids.astype(encoding.dtype), ends, *places, 4 * len(ids), mask, notes)


def _lacks(
    ids: NDArray[Any], places: NDArray[np.int64], has_ids: NDArray[np.bool_], marker: int | None
) -> NDArray[np.bool_]:
    """Which texts need `marker` added: one that already spells it there does not get two."""
    lacks = np.full(len(places), marker is not None)
    if marker is not None:
        lacks[has_ids] = ids[places[has_ids]] != marker
    return lacks
