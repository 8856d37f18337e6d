"""The splits that the names of files and folders give."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    "test": "test",
}


def named_splits(files: list[Path], folders: Iterable[str]) -> list[str]:
    """Each file's split, by its folder, or the last such word of its path, or else "train".

    What all the files and the given `folders` have in common says nothing: the data may well be
    kept under /home/dev.
    """
    root = os.path.commonpath({*map(os.path.dirname, files), *folders})
    return [_split_in(os.fspath(file)[len(root) :]) for file in files]


def _split_in(name: str) -> str:
    folders, _, _ = name.casefold().rpartition(os.sep)
    # A folder that is named for a split outranks any word in the names beneath it.
    words = [*reversed(folders.split(os.sep)), *reversed(re.findall(r"[^\W\d_]+", name.casefold()))]
    return next((_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD), "train")
