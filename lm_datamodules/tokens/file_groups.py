"""A run's files in groups: those of its start, then each lot that was added at a resume."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..cache import build_lock, digest_of, read_json, write_json
from ..errors import UserError
from ..reporting import counted, printable
from ..storage import Location

# The state itself lists the files of so many groups, where that takes so few characters.
_LISTED_GROUPS, _LISTED_LENGTH = 4, 400


class File(NamedTuple):
    """`item` is what its corpus reads it by. `time` is 0 where it is not known."""

    path: str
    size: int
    time: int = 0
    item: Any = None

    @classmethod
    def of(cls, item: Any, path: Location) -> "File":
        time = 0 if path.is_remote else os.stat(path.address).st_mtime_ns
        return cls(str(path).replace(os.sep, "/"), path.size(), time, item)


Group = dict[str, list[File]]


class FileGroups:
    """The files that are there now, in the groups of the `saved` records (see docs/formats.md).

    Names and sizes only suggest the groups. Whether they are right is for their tokens to say.
    """

    def __init__(self, found: Group, saved: Sequence[Any], cache: Path) -> None:
        self.found, self._folder = found, cache / "files"
        self.groups: list[Group] = []
        # How the files differ from the saved ones: in name or size, and only in their times.
        self.changes: list[str] = []
        self.touched: list[str] = []
        self.notes: list[str] = []
        self.is_complete = True
        rest = found.get("train", [])
        for record in saved:
            self.groups.append({"train": (files := self._find(record["train"], rest))})
            taken = {file.path for file in files}
            rest = [file for file in rest if file.path not in taken]
        if saved and self.is_complete:
            self.groups[0] |= self._held_out(saved[0])
            self.groups += [{"train": rest}] * bool(rest)
        else:
            self.groups = [found]

    def records(self, fingerprints: Sequence[str]) -> list[Any]:
        """Plain values for the state. The lists that they stand for go to the cache."""
        records = []
        for number, (group, tokens) in enumerate(zip(self.groups, fingerprints, strict=True)):
            record: dict[str, Any] = {"tokens": digest_of(tokens)}
            for split, files in group.items():
                digest = digest_of(listed := _listed(files))
                is_small = number < _LISTED_GROUPS and len(str(listed)) <= _LISTED_LENGTH
                record[split] = [len(files), digest, *[listed] * is_small]
                content = {"format": 1, "files": listed, "times": [file.time for file in files]}
                with suppress(OSError, UserError):  # a read-only cache still serves
                    if read_json(path := self._folder / f"{digest}.json") != content:
                        with build_lock(path):
                            write_json(path, content)
            records.append(record)
        return records

    def _held_out(self, record: Mapping[str, Any]) -> Group:
        """Those of the run's start. A split of which no file is left was replaced on purpose."""
        group: Group = {}
        for split in (split for split in self.found if split != "train"):
            now, own = self.found[split], FileGroups({}, [], self._folder.parent)
            files = own._find(record[split], now) if split in record else []
            if own.changes:
                self.notes.append(f"{split} is not that of the run's start: {_some(own.changes)}.")
            if files := files if own.is_complete else now:
                group[split] = files
            if new := sorted({file.path for file in now} - {file.path for file in files}):
                self.notes.append(f"keeps {split} as at the run's start, without {_some(new)}.")
        return group

    def _find(self, record: Sequence[Any], files: list[File]) -> list[File]:
        count, digest, *listed = record
        if cached := read_json(self._folder / f"{digest}.json"):
            pairs = zip(cached["files"], cached["times"], strict=True)
            return self._by_name([File(name, size, time) for (name, size), time in pairs], files)
        if listed:
            return self._by_name([File(*one) for one in listed[0]], files)
        oldest = {file.path for file in sorted(files, key=lambda file: file.time)[:count]}
        for some in (files[:count], [f for f in files if f.path in oldest], files[-count:]):
            if digest_of(_listed(some)) == digest:
                return some
        self.is_complete &= len(files) == count
        self.changes.append(
            f"{counted(count, 'file')} cannot be told from the rest, since their list, "
            f"{self._folder / digest}.json, is missing (copy it from the run's cache, or take "
            "the new files away for one start)"
        )
        return files[:count]

    def _by_name(self, saved: list[File], files: list[File]) -> list[File]:
        """From the folder that has most of them. Others may have been renamed or recompressed."""
        sizes, votes = {old.path: old.size for old in saved}, Counter[str]()
        times = {old.path: old.time for old in saved}
        for depth in {name.count("/") + 1 for name in sizes}:
            for file in files:
                if (name := "/".join(file.path.split("/")[-depth:])) in sizes:
                    likeness = 1 + 2 * (file.size == sizes[name]) + (file.time == times[name])
                    votes[file.path.removesuffix(name)] += likeness
        root = max(votes, key=votes.__getitem__, default="")
        rest = {file.path: file for file in files}
        found = {old: rest.pop(root + old.path) for old in saved if root + old.path in rest}
        keys: list[Callable[[File], object]] = [lambda f: (_stem(f), f.size), _stem]
        for key in keys if len(found) < len(saved) else ():
            alike: dict[object, list[str]] = {}
            for file in reversed(rest.values()):
                alike.setdefault(key(file), []).append(file.path)
            for old in saved:
                if old not in found and (paths := alike.get(key(old))):
                    found[old] = rest.pop(paths.pop())
        touched = []
        for old in saved:
            if (now := found.get(old)) is None or now.path != root + old.path:
                self.changes.append(f"{root}{old.path} is gone")
            elif now.size != old.size:
                self.changes.append(f"{now.path} has changed")
            elif old.time and now.time != old.time:
                touched.append(f"{now.path} was written to")
        # If all were, they are a copy.
        self.touched += touched * (len(touched) < len(saved) or len(saved) == 1)
        self.is_complete &= len(found) == len(saved)
        return [found[old] for old in saved if old in found]

    def error(self) -> UserError:
        what = _some(self.changes or self.touched) or "those of the files that were added differ"
        return UserError(
            f"The training tokens are not those of the checkpoint: {what}. Put the files back as "
            "they were, with the same tokenizer, split and limit, and take documents out with "
            'filters=[Exclude([...])]. Or pass on_data_change="restart" to start the data afresh.'
        )


def _listed(files: list[File]) -> list[list[Any]]:
    """Names from the folder that all are in, which may move, and sizes."""
    paths = [file.path for file in files]
    root = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 (some are URLs)
    return [[file.path[root:], file.size] for file in files]


def _stem(file: File) -> str:
    return file.path.rpartition("/")[2].partition(".")[0]


def _some(names: list[str]) -> str:
    return printable(", ".join(names[:5])) + f" and {len(names) - 5:,} more" * (len(names) > 5)
