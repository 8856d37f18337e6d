"""Other tools' token files: from the user's paths to the files of each split, and to a store."""

import glob
import os
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..cache import digest_of
from ..errors import UserError
from ..reporting import counted
from ..sources.paths import Names, PathsLike, absolute, entries_of, find_files, location_of
from ..split_names import SPLIT_OF_WORD
from ..storage import Location, is_url, part_of, without_secrets
from .foreign_formats import Head, TokenFile, at_once, is_token_file, open_token_file
from .origins import Numbered
from .splits import SplitRange
from .store import Shard, TokenStore


def open_splits(
    path: PathsLike,
    val_path: PathsLike | None,
    test_path: PathsLike | None,
    dtype: np.dtype[Any] | None,
    *,
    must_train: bool,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, list[TokenFile]]:
    """A file that is named for evaluation is trained on only if no other is, and one must be."""
    given = {
        split: _open_all(paths, f"{split}_path", dtype, storage_options)
        for split, paths in (("val", val_path), ("test", test_path))
        if paths is not None
    }
    taken = {os.path.realpath(file.shard.name) for files in given.values() for file in files}
    found = _open_all(path, "path", dtype, storage_options)
    if taken:
        found = [file for file in found if os.path.realpath(file.shard.name) not in taken] or found
    folders = [*filter(None, (_folder_at(entry, found) for entry in entries_of(path)))]
    if val_path is not None and {os.path.basename(folder) for folder in folders} == {"train"}:
        return {"train": found} | given
    # What all the paths have in common says nothing: the data may well be kept under /home/dev.
    names = [_as_path(file.shard.name) for file in found]
    root = os.path.commonpath({*map(os.path.dirname, names), *folders})
    named: dict[str, list[TokenFile]] = {}
    for name, file in zip(names, found, strict=True):
        named.setdefault(_split_in(name[len(root) :]), []).append(file)
    return ({"train": found} if must_train and "train" not in named else named) | given


def _as_path(name: str) -> str:
    return os.path.normpath(f"/{without_secrets(name)}") if is_url(name) else name


def _folder_at(entry: str | os.PathLike[str], found: list[TokenFile]) -> str | None:
    if not is_url(entry):
        return absolute(entry) if os.path.isdir(absolute(entry)) else None
    folder = _as_path(str(entry))
    return folder if any(_as_path(f.shard.name).startswith(f"{folder}/") for f in found) else None


def _split_in(name: str) -> str:
    folders, _, _ = name.casefold().rpartition(os.sep)
    # A folder that is named for a split outranks any word in the names beneath it.
    words = [*reversed(folders.split(os.sep)), *reversed(re.findall(r"[^\W\d_]+", name.casefold()))]
    return next((SPLIT_OF_WORD[word] for word in words if word in SPLIT_OF_WORD), "train")


def store_of(files: Sequence[TokenFile], vocab_size: int | None) -> TokenStore:
    label = str(files[0].head.path)
    if len(files) > 1:
        label += f" (with {counted(len(files) - 1, 'more file')})"
    names = Names([str(file.head.path) for file in files])
    shards = [
        replace(shard, origins=Numbered(names, number, shard.ends) if shard.ends else None)
        for number, shard in enumerate(file.shard for file in files)
    ]
    store = TokenStore(shards, label, fingerprint(files), vocab_size=vocab_size)
    store.index_files = [head.path for file in files for head in file.sidecars]
    return store


def _open_all(
    paths: PathsLike, argument: str, dtype: np.dtype[Any] | None, options: Mapping[str, Any] | None
) -> list[TokenFile]:
    files = []
    for entry in entries_of(paths):
        found = _find(entry, argument, options)
        opened = [*filter(None, at_once(partial(open_token_file, dtype=dtype), found, found[0]))]
        _check_one_corpus(opened, argument)
        files += opened
    if not files:
        raise UserError(f"{argument}={paths!r} holds no tokens. Pass files that are not empty.")
    return files


def _find(
    entry: str | os.PathLike[str], argument: str, options: Mapping[str, Any] | None
) -> list[Location]:
    if isinstance(entry, str | os.PathLike):
        given = location_of(entry, options)
        if given.parent != given and not is_token_file(given) and not glob.has_magic(given.name):
            # Megatron's pair goes by its stem, or by either file.
            tokens = given.with_name(f"{given.name.removesuffix('.idx')}.bin")
            if tokens.exists() and not os.path.isdir(given.address):
                return [tokens]
    found = find_files([entry], argument, is_token_file, options=options)
    # A glob may match sidecars too.
    return [path for path in found if is_token_file(path)] or found


def _check_one_corpus(files: list[TokenFile], argument: str) -> None:
    """Ids from two tokenizers would train without complaint."""
    for examples in (
        {file.kind: file for file in files},
        {f"tokenizer {file.tokenizer}": file for file in files if file.tokenizer},
    ):
        if len(examples) > 1:
            both = " and ".join(f"{f.head.path} ({what})" for what, f in [*examples.items()][:2])
            raise UserError(
                f"{argument} mixes different corpora: {both}. Name one or, if they do share a "
                "tokenizer, pass a list with an entry for each."
            )


_BLOCKS = 256
_BLOCK_BYTES = 4096


def fingerprint(files: Sequence[TokenFile]) -> str:
    """Of each file's dtype, size and start, and of a fixed number of blocks from them all."""
    digest = xxhash.xxh3_64()
    for file in files:
        digest.update(f"{file.dtype} {file.checksum.hex()};".encode())
        for head in (file.head, *file.sidecars):
            digest.update(f"{head.size}:".encode() + head.content)
    # Sampled apart, or the indexes would be too small to be hit.
    for heads in ([f.head for f in files], [head for f in files for head in f.sidecars]):
        for block in _blocks(heads):
            digest.update(block)
    return digest.hexdigest()


def _blocks(heads: Sequence[Head]) -> Iterator[bytes]:
    """Evenly spaced over the files end to end, or all there is if that is no more."""
    bounds = [0, *accumulate(head.size for head in heads)]
    wanted = [(head, [(0, head.size)]) for head in heads if head.size > len(head.content)]
    if bounds[-1] > _BLOCKS * _BLOCK_BYTES:
        starts = (block * (bounds[-1] - _BLOCK_BYTES) // (_BLOCKS - 1) for block in range(_BLOCKS))
        wanted = [
            (heads[at], [(start - bounds[at], _BLOCK_BYTES) for start in some])
            for at, some in groupby(starts, lambda start: bisect_right(bounds, start) - 1)
        ]
    if wanted:
        for blocks in at_once(lambda one: one[0].path.read_ranges(one[1]), wanted, heads[0].path):
            yield from blocks


def share_of_each(store: TokenStore, split_range: SplitRange, vocab_size: int | None) -> TokenStore:
    """Unlike `TokenStore.select`, this reads no document ends until they are needed."""
    shards = [_between(shard, *split_range.bounds(shard.count)) for shard in store.shards]
    checksum = digest_of([store.fingerprint, str(split_range.low), str(split_range.high)])
    share = TokenStore(shards, store.label, checksum, vocab_size=vocab_size)
    share.index_files = store.index_files
    return share


def _between(shard: Shard, start: int, stop: int) -> Shard:
    return replace(
        shard,
        count=stop - start,
        tokens=partial(_slice, shard.tokens, start, stop),
        ends=partial(_ends, shard.ends, start, stop) if shard.ends else None,
        documents=None,
        offset=shard.offset + start,
        loss_mask=partial(_slice, shard.loss_mask, start, stop) if shard.loss_mask else None,
    )


def _slice(array: Callable[[], Any], start: int, stop: int) -> Any:
    return part_of(array(), start, stop)


def _ends(all_ends: Callable[[], Any], start: int, stop: int) -> NDArray[np.int64]:
    ends = np.asarray(all_ends()).astype(np.int64, copy=False)
    return np.asarray(np.append(ends[(start < ends) & (ends < stop)], stop) - start)
