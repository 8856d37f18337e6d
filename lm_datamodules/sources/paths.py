"""From a file, folder, glob or list of them to files, in natural order."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, takewhile
from operator import eq
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from ..cache import CACHE_TAG
from ..errors import MissingFileError, UserError
from ..storage import Location, locate
from ..storage.urls import is_url, without_secrets
from .remote import FilePath, RemotePath, StorageOptions, files_at_url, is_hidden, no_known_files

File = TypeVar("File", bound=FilePath)

# In this order, since a command line takes any value for a PathLike, and would make a list text.
PathsLike: TypeAlias = str | Sequence[str | os.PathLike[str]] | os.PathLike[str]


def entries_of(paths: PathsLike) -> Sequence[str | os.PathLike[str]]:
    return [paths] if isinstance(paths, str | os.PathLike) else paths


def is_paths(data: Any) -> bool:
    entries = data if isinstance(data, Sequence) and not isinstance(data, str) else [data]
    return bool(entries) and all(isinstance(entry, str | os.PathLike) for entry in entries)


def absolute(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(path))


def find_files(
    paths: PathsLike,
    argument: str,
    wanted: Callable[[Path], bool],
    otherwise: Callable[[Path], bool] | None = None,
) -> list[Path]:
    """A list keeps its order. A folder gives the `wanted` files under it, hidden ones aside.

    If it has none, it gives those that are wanted `otherwise`.
    """
    groups = [_local_files(given, argument, wanted, otherwise) for given in entries_of(paths)]
    return [*chain(*_in_order(groups, argument))]


def find_anywhere(
    paths: PathsLike,
    argument: str,
    wanted: Callable[[FilePath], bool],
    otherwise: Callable[[FilePath], bool],
    options: StorageOptions = None,
) -> list[FilePath]:
    """As `find_files`, where an entry may also be a URL."""
    return [*chain(*find_each(paths, argument, wanted, otherwise, options))]


def find_each(
    paths: PathsLike,
    argument: str,
    wanted: Callable[[FilePath], bool],
    otherwise: Callable[[FilePath], bool],
    options: StorageOptions = None,
) -> list[list[FilePath]]:
    """The same files, in a list for each entry."""
    groups: list[Sequence[FilePath]] = [
        files_at_url(str(given), argument, options, wanted, otherwise)
        if is_url(given)
        else _local_files(given, argument, wanted, otherwise)
        for given in entries_of(paths)
    ]
    return _in_order(groups, argument)


def find_remote(
    url: str, argument: str, wanted: Callable[[Path], bool], options: StorageOptions = None
) -> list[Location]:
    """A file, folder or glob at a URL, in natural order. `wanted` gets a Path of the name."""
    found = files_at_url(url, argument, options, lambda file: wanted(Path(file.name)))
    return [file.location for file in sorted(found, key=natural_key)]


def _local_files(
    given: str | os.PathLike[str],
    argument: str,
    wanted: Callable[[Path], bool],
    otherwise: Callable[[Path], bool] | None,
) -> list[Path]:
    if not isinstance(given, str | os.PathLike) or given == "":
        raise UserError(f"{argument}={given!r} is not a path. Pass a file, folder or glob.")
    pattern = absolute(given)
    matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    # Not shown, since it may hold a secret. A Path has lost one of the two slashes.
    if not matches and re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(given)):
        if is_url(given):
            raise UserError(f"{argument}= takes no URL here. Pass a local copy.")
        raise UserError(f"{argument}= got a URL as a Path. Pass it as a string.")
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
        raise no_known_files(f"{argument}={os.fspath(given)!r}")
    return list(found)


def _in_order(groups: Sequence[Sequence[File]], argument: str) -> list[list[File]]:
    if not groups:
        raise UserError(f"{argument} is an empty list. Pass a file, folder or glob.")
    seen: set[FilePath] = set()
    for group in groups if len(groups) > 1 else ():
        real = {file.resolve() for file in group}
        if twice := real & seen:
            raise UserError(f"{argument} names {min(map(str, twice))} twice. Name each file once.")
        seen |= real
    return [sorted(group, key=natural_key) for group in groups]


def names_within(entry: str | os.PathLike[str], files: Sequence[FilePath]) -> list[str]:
    """Their paths from the folder that `entry` names, or from where it starts to be a glob."""
    given = without_secrets(str(entry)).split("/") if is_url(entry) else Path(absolute(entry)).parts
    names = []
    for file in files:
        shared = takewhile(lambda pair: eq(*pair), zip(given, file.parts, strict=False))
        names.append("/".join(file.parts[len([*shared]) :]))
    return names


def natural_key(path: FilePath) -> list[tuple[list[str | int], str]]:
    """Sorts 2 before 10, and ignores case except to break ties."""
    return [*map(_name_key, path.parts)]


def file_identity(path: FilePath) -> list[str | int]:
    """Changes with any edit: tools can set a file's modification time back, but not its ctime."""
    return locate(path.location if isinstance(path, RemotePath) else path).identity()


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
