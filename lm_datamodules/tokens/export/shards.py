"""The two ways that shards reach an export: tokenized straight into it, or copied."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...cache import read_json, write_json
from ...errors import UserError
from ...reporting import progress_bar
from ...storage import Location, without_secrets
from ..checksum import checksum
from ..manifest import MANIFEST, TAIL_BYTES, Manifest, ShardRecord
from ..recipe import Recipe
from ..task import ShardTask, share_encoding
from ..task_run import TaskRun
from ..token_store import TokenStore
from .destination import make_folder, names_in
from .manifest import StoreRecord

# Not ".bin", or a glob of them would pass for files with no header, document ends and all.
_SUFFIX = ".tokens"
_TOKENS_PER_COPY = 2**24


class DirectBuild(TaskRun):
    """Tasks write to their final place. A name always has the same bytes, so they need no lock."""

    def __init__(self, recipe: Recipe, folder: Location, executor: Executor | None) -> None:
        super().__init__(recipe, executor)
        self._folder = folder
        make_folder(folder)
        # Of those that a task left under several limits, the last had the least room.
        notes = sorted((name for name in names_in(folder) if name.endswith(".json")), reverse=True)
        self._notes = {name.removesuffix(".json").partition("-")[0]: name for name in notes}

    def run(self) -> Manifest:
        recipe = self._recipe
        identity = recipe.source.identity()
        if self._executor:
            self._encoding = share_encoding(recipe.encoding, self._folder / "encoding.json")
        try:
            records = self._run_tasks()
        finally:
            self._cancel()
        if recipe.source.identity() != identity:
            raise self._changed()
        written = set(names_in(self._folder))
        if lost := [record.file for record in records if record.file not in written]:
            raise UserError(
                f"A worker wrote {self._folder / lost[0]}, but this machine does not see it. "
                "Export to a bucket, or to a folder that all of them share."
            )
        source, tokenizer = map(without_secrets, (recipe.source.label, recipe.tokenizer.name))
        manifest = Manifest.of(source, tokenizer, self._dtype, records)
        write_json(self._folder / MANIFEST, manifest)
        return manifest

    def _task(self, index: int, room: int | None) -> ShardTask:
        name = f"{index:06}" if room is None else f"{index:06}-{room:015}"
        return ShardTask(self._parts[index], self._encoding, self._folder / (name + _SUFFIX), room)

    def _found(self, index: int) -> ShardRecord | None:
        note = self._notes.get(f"{index:06}")
        return _noted(self._folder / note, self._dtype) if note else None


def copy_store(store: TokenStore, folder: Location, dtype: np.dtype[Any]) -> StoreRecord:
    """Just the tokens of `store`, which may be a view or a sample, with their ends and mask."""
    make_folder(folder)
    names, records = set(names_in(folder)), []
    with progress_bar(f"Exporting {store.label}", len(store), " tokens") as bar:
        for index, (start, count, ends) in enumerate(_runs_of(store)):
            path = folder / f"{index:06}{_SUFFIX}"
            note = path.with_suffix(".json")
            if not (record := _noted(note, dtype.str) if note.name in names else None):
                tokens = store.gather([start], [count]).astype(dtype)
                mask = store.gather_loss_mask([start], [count]) if store.has_loss_mask else None
                write_json(note, record := _write(path, tokens, ends, mask))
            records.append(record)
            bar.update(count)
    return StoreRecord(without_secrets(store.label), dtype.str, store.has_documents, records)


def _runs_of(store: TokenStore) -> Iterator[tuple[int, int, NDArray[np.int64]]]:
    """The start, the length and the document ends of each shard to write."""
    coming = store.document_ends() if store.has_documents else iter(())
    ends = np.empty(0, np.int64)
    for start in range(0, len(store), _TOKENS_PER_COPY):
        stop = min(start + _TOKENS_PER_COPY, len(store))
        while (not len(ends) or ends[-1] <= stop) and (more := next(coming, None)) is not None:
            ends = np.append(ends, more)
        within, ends = np.split(ends, [ends.searchsorted(stop, "right")])
        yield start, stop - start, within - start


def _write(
    path: Location, tokens: NDArray[Any], ends: NDArray[np.int64], mask: NDArray[np.bool_] | None
) -> ShardRecord:
    pieces = [tokens.tobytes(), bytes(-tokens.nbytes % 8), ends.astype("<i8").tobytes()]
    content = b"".join(pieces if mask is None else [*pieces, mask.tobytes()])
    with path.write() as file:
        file.write(content)
    return ShardRecord(
        path.name,
        len(tokens),
        len(ends),
        skipped=0,
        checksum=f"{checksum(tokens, ends):016x}",
        cut=False,
        tail=content[-TAIL_BYTES:].hex(),
        mask=None if mask is None else f"{checksum(mask, ends[:0]):016x}",
    )


def _noted(note: Location, dtype: str) -> ShardRecord | None:
    """The shard that an interrupted export finished."""
    with suppress(msgspec.ValidationError):
        record = msgspec.convert(read_json(note), ShardRecord)
        if record.is_intact(note.parent, dtype):
            return record
    return None
