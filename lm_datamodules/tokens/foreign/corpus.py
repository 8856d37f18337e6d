"""From the paths that a user gives to the token files of each split, and on to a store."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...errors import UserError
from ...reporting import counted
from ...sources.paths import PathsLike, absolute, entries_of, find_files, location_of
from ...split_names import SPLIT_OF_WORD
from ...storage import Location, is_url, without_secrets
from ..token_store import TokenStore
from .detection import is_token_file, open_token_file
from .fingerprint import fingerprint
from .token_file import TokenFile, at_once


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
    shards = [file.shard for file in files]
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
