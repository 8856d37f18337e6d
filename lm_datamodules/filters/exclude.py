"""Dropping documents by where they came from."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

import numpy as np

from ..errors import UserError
from ..loading.filtering import Documents, Filter
from ..tokens.store import Ints

_PLACE = re.compile(r"(.+?)(?::(\d+)(?:-(\d+))?)?")
_AT_ONCE = 2**20


@dataclass(frozen=True)
class Exclude(Filter):
    """Drops the documents at these places. One that matches no training document is an error.

    Args:
        places: Each is the end of a file's path, such as "spk/b.jsonl" or "spam/*.jsonl", and then
            perhaps a line or row, ":38", or a range of them, ":38-40". `inspect` prints them.
    """

    places: Sequence[str]

    def __post_init__(self) -> None:
        given = [self.places] if isinstance(self.places, str | os.PathLike) else self.places
        if not isinstance(given, Sequence) or not all(
            isinstance(p, str | os.PathLike) and p for p in given
        ):
            raise UserError(f'places={given!r} is not valid. Pass a list like ["spk/b.jsonl:38"].')
        object.__setattr__(self, "places", tuple(os.fspath(place).strip() for place in given))

    def key(self, documents: Documents) -> object:
        for store in (store for store in documents.stores.values() if not store.has_origins):
            raise UserError(
                f"Exclude needs to know where documents came from, and the tokens of {store.label} "
                "are from a release that did not record it. Remove them with `lm-datamodules "
                "cache`, or pass a new cache_dir=, and prepare again. Export again to a new folder "
                "if they are an export."
            )
        # The same tokens may come from other files.
        return [self.places, [store.origins_key for store in documents.stores.values()]]

    def drops(self, documents: Documents) -> tuple[Ints, Ints]:
        by_file: dict[str, list[tuple[int, int, int]]] = {}
        for entry, place in enumerate(self.places):
            path, first, last = _PLACE.fullmatch(place).groups()  # type: ignore[union-attr]
            by_file.setdefault(path, []).append(
                (entry, int(first or 0), int(last or first or 2**62))
            )
        entries_for = cache(lambda file: [e for p in by_file if _ends(file, p) for e in by_file[p]])
        numbers, entries = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        named: dict[int, str] = {}
        for source, store in documents.stores.items():
            starts = documents.bounds(source)[:-1]
            for at in range(0, len(starts), _AT_ONCE):
                files, which, lines = store.origins_at(starts[at : at + _AT_ONCE])
                for index, file in enumerate(files):
                    if not (file and entries_for(file)):
                        continue
                    own = np.flatnonzero(which == index)
                    for entry, first, last in entries_for(file):
                        found = own[(first <= lines[own]) & (lines[own] <= last)]
                        if first and len(found) and named.setdefault(entry, file) != file:
                            self._refuse_two_files(entry, named[entry], file)
                        numbers.append(found + at + documents.numbers[source].start)
                        entries.append(np.full(len(found), entry))
        matched = np.concatenate(entries)
        for entry in np.setdiff1d(range(len(self.places)), matched)[:1]:
            raise UserError(
                f'Exclude has "{self.places[entry]}", where no training document came from (the '
                f"first is at {documents.place(0)}). It may be held out, or past a limit. For all "
                'the files in a folder, write "folder/*".'
            )
        return np.concatenate(numbers), matched

    def _refuse_two_files(self, entry: int, *files: str) -> None:
        """A line of one file was meant, unless the place is a pattern."""
        if not set(self.places[entry]) & set("*?["):
            raise UserError(
                f'Exclude has "{self.places[entry]}", which fits both {" and ".join(files)}. Give '
                "more of the path, or give the filter to one source of a mixture."
            )

    def explain(self, documents: Documents, matches: Ints) -> Iterator[str]:
        return (self.places[entry] for entry in matches)


def _ends(file: str, pattern: str) -> bool:
    """Whether the path ends in the pattern, name by name."""
    names, wanted = (re.split(r"[/\\]+", path) for path in (file, pattern.removeprefix("./")))
    pairs = zip(reversed(names), reversed(wanted), strict=False)
    # An export records only the end of each path.
    is_shortened = not (os.path.isabs(file) or "://" in file) and os.path.isabs(pattern)
    return (is_shortened or len(names) >= len(wanted)) and all(
        a == b or fnmatchcase(a, b) for a, b in pairs
    )
