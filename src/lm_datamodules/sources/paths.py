"""From a file, folder, glob or list of them to files, in natural order."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TypeAlias

from ..cache import CACHE_TAG
from ..errors import MissingFileError, UserError
from ..storage import locate

# In this order, since a command line takes any value for a PathLike, and would make a list text.
PathsLike: TypeAlias = str | Sequence[str | os.PathLike[str]] | os.PathLike[str]


def entries_of(paths: PathsLike) -> Sequence[str | os.PathLike[str]]:
    return [paths] if isinstance(paths, str | os.PathLike) else paths


def absolute(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(path))


def is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


def find_files(
    paths: PathsLike,
    argument: str,
    wanted: Callable[[Path], bool],
    otherwise: Callable[[Path], bool] | None = None,
) -> list[Path]:
    """A list keeps its order. A folder gives the `wanted` files under it, hidden ones aside.

    If it has none, it gives those that are wanted `otherwise`.
    """
    groups: list[list[Path]] = []
    for given in entries_of(paths):
        if not isinstance(given, str | os.PathLike) or given == "":
            raise UserError(f"{argument}={given!r} is not a path. Pass a file, folder or glob.")
        pattern = absolute(given)
        matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
        if not matches:
            raise MissingFileError(
                f"{argument}={os.fspath(given)!r}: no such file or folder (looked for {pattern}). "
                "Pass a file, a folder or a glob that matches something."
            )
        try:
            found = {file for match in matches for file in _files_at(Path(match), wanted)}
            if otherwise and not found:
                found = {file for match in matches for file in _files_at(Path(match), otherwise)}
        except OSError as error:
            raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from error
        if not found:
            raise UserError(
                f"{argument}={os.fspath(given)!r} holds no files of a known kind. Name the files "
                "themselves, or a glob that matches them."
            )
        groups.append(sorted(found, key=natural_key))
    if not groups:
        raise UserError(f"{argument} is an empty list. Pass a file, folder or glob.")
    seen: set[Path] = set()
    for group in groups if len(groups) > 1 else ():
        real = {file.resolve() for file in group}
        if twice := real & seen:
            raise UserError(f"{argument} names {min(twice)} twice. Name each file once.")
        seen |= real
    return [file for group in groups for file in group]


def find_split_files(
    path: PathsLike,
    val_path: PathsLike | None,
    test_path: PathsLike | None,
    wanted: Callable[[Path], bool],
    otherwise: Callable[[Path], bool] | None = None,
) -> dict[str, list[Path]]:
    """The files of each split. One that is named for evaluation is never trained on."""
    held_out = {
        split: find_files(paths, f"{split}_path", wanted, otherwise)
        for split, paths in (("val", val_path), ("test", test_path))
        if paths is not None
    }
    found = find_files(path, "path", wanted, otherwise)
    taken = {file.resolve() for files in held_out.values() for file in files}
    # Unless that leaves nothing: evaluating on the training text is then what was asked for.
    return {
        "train": [file for file in found if not taken or file.resolve() not in taken] or found,
        **held_out,
    }


def natural_key(path: Path) -> list[tuple[list[str | int], str]]:
    """Sorts 2 before 10, and ignores case except to break ties."""
    return [*map(_name_key, path.parts)]


def file_identity(path: Path) -> list[str | int]:
    """Changes with any edit: tools can set a file's modification time back, but not its ctime."""
    return locate(path).identity()


@lru_cache(maxsize=64)
def _name_key(name: str) -> tuple[list[str | int], str]:
    """Cached, since every file repeats the names of its folders."""
    return [*map(_piece, re.split(r"([0-9]+)", name.casefold()))], name


def _piece(text: str) -> str | int:
    return int(text) if text.isascii() and text.isdigit() else text


def _files_at(path: Path, wanted: Callable[[Path], bool]) -> Iterator[Path]:
    if not path.is_dir():
        yield _regular(path, path.is_file())
        return
    with os.scandir(path) as entries:
        children = [entry for entry in entries if not is_hidden(entry.name)]
    if any(entry.name == CACHE_TAG for entry in children):
        return
    for entry in children:
        if entry.is_dir():
            yield from _files_at(Path(entry), wanted)
        elif wanted(child := Path(entry)):
            yield _regular(child, entry.is_file())


def _regular(path: Path, is_file: bool) -> Path:
    if not is_file:
        raise UserError(f"{path} is a broken link, a pipe or a device. Replace it with a file.")
    return path
