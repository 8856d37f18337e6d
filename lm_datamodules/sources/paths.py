"""From a file, folder, glob or list of them to files, in natural order."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, takewhile
from operator import eq
from typing import Any, TypeAlias

from ..cache import digest_of
from ..errors import MissingFileError, UserError
from ..storage import Location, is_url, locate, without_secrets

StorageOptions: TypeAlias = Mapping[str, Any] | None
Wanted: TypeAlias = Callable[[Location], bool]
# In this order, since a command line takes any value for a PathLike, and would make a list text.
PathsLike: TypeAlias = str | Sequence[str | os.PathLike[str]] | os.PathLike[str]


def entries_of(paths: PathsLike) -> Sequence[str | os.PathLike[str]]:
    return [paths] if isinstance(paths, str | os.PathLike) else paths


def is_paths(data: Any) -> bool:
    entries = data if isinstance(data, Sequence) and not isinstance(data, str) else [data]
    return bool(entries) and all(
        isinstance(entry, str | os.PathLike | Location) for entry in entries
    )


def absolute(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(path))


def location_of(entry: str | os.PathLike[str], options: StorageOptions = None) -> Location:
    if isinstance(entry, Location):
        return entry
    return locate(entry if is_url(entry) else absolute(entry), options)


def find_files(
    paths: PathsLike, argument: str, *wanted: Wanted, options: StorageOptions = None
) -> list[Location]:
    """The files at paths or URLs. A list keeps its order.

    A folder gives the files under it that pass the first of the `wanted` tests that any passes.
    """
    return [*chain(*find_each(paths, argument, *wanted, options=options))]


def find_each(
    paths: PathsLike, argument: str, *wanted: Wanted, options: StorageOptions = None
) -> list[list[Location]]:
    """The same files, in a list for each entry."""
    groups = [_find(entry, argument, wanted, options) for entry in entries_of(paths)]
    if not groups:
        raise UserError(f"{argument} is an empty list. Pass a file, folder or glob.")
    seen: set[Location] = set()
    for group in groups if len(groups) > 1 else ():
        real = {file.resolve() for file in group}
        if twice := real & seen:
            raise UserError(f"{argument} names {min(map(str, twice))} twice. Name each file once.")
        seen |= real
    return groups


def _find(
    entry: str | os.PathLike[str], argument: str, wanted: Sequence[Wanted], options: StorageOptions
) -> list[Location]:
    if isinstance(entry, Location):
        return [entry]
    if not isinstance(entry, str | os.PathLike) or entry == "":
        raise UserError(f"{argument}={entry!r} is not a path. Pass a file, folder or glob.")
    place, shown = location_of(entry, options), f"{argument}={without_secrets(os.fspath(entry))!r}"
    for is_wanted in wanted:
        try:
            found = place.find(is_wanted)
        except OSError as error:
            kind = MissingFileError if isinstance(error, FileNotFoundError) else UserError
            raise kind(f"{shown}: {error}") from error
        if found:
            return sorted(found, key=lambda file: natural_key(file.parts))
        if found is not None:
            continue
        # Not shown, since it may hold a secret. A Path has lost one of the two slashes.
        if not is_url(entry) and re.match(r"\s*[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(entry)):
            raise UserError(f"{argument}= got a URL as a Path. Pass it as a string.")
        raise MissingFileError(
            f"{shown}: no such file or folder (looked for {place}). Pass a file, a folder or a "
            "glob that matches something."
        )
    raise UserError(
        f"{shown} holds no files of a known kind. Name the files themselves, or a glob that "
        "matches them."
    )


def names_within(entry: str | os.PathLike[str], files: Sequence[Location]) -> list[str]:
    """Their paths from the folder that `entry` names, or from where it starts to be a glob."""
    given, names = location_of(entry).parts, []
    for file in files:
        shared = takewhile(lambda pair: eq(*pair), zip(given, file.parts, strict=False))
        names.append("/".join(file.parts[len([*shared]) :]))
    return names


@dataclass
class Names:
    """The paths of a source's files. `given` are the files, folders or globs that led to them."""

    paths: Sequence[str]
    given: Sequence[str] = ()

    @cached_property
    def short(self) -> list[str]:
        """From the last name that all share, or from further up if one would end another."""
        rows = [path.replace(os.sep, "/").split("/") for path in (*self.paths, *self.given)]
        levels = takewhile(lambda names: len({*names}) == 1, zip(*rows, strict=False))
        start = max(0, len([*levels]) - 1)
        while start and any(row[start] in row[start + 1 : -1] for row in rows):
            start -= 1
        return ["/".join(row[start:]) for row in rows[: len(self.paths)]]

    @cached_property
    def digest(self) -> str:
        return digest_of([self.paths, self.given])


def natural_key(parts: Sequence[str]) -> list[tuple[list[str | int], str]]:
    """Sorts 2 before 10, and ignores case except to break ties."""
    return [*map(_name_key, parts)]


@lru_cache(maxsize=64)
def _name_key(name: str) -> tuple[list[str | int], str]:
    """Cached, since every file repeats the names of its folders."""
    return [*map(_piece, re.split(r"([0-9]+)", name.casefold()))], name


def _piece(text: str) -> str | int:
    return int(text) if text.isascii() and text.isdigit() else text
