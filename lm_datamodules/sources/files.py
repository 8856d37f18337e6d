"""Files, local or at URLs, as a source."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, takewhile
from pathlib import PurePosixPath

from ..storage import Location
from .base import BLOCK_BYTES, Block, CutPoints, Part, PartOfParts, Records, Source
from .contents import Stamp
from .formats import files_in, format_of, has_rows, kind_of, read_file
from .paths import Names
from .text_file import TextFile, TextOptions, suffixes_of

# A task, and so a shard, holds about this much text; more, where that would make too many.
TASK_BYTES = 32 * 2**20
MAX_TASKS = 2048
_RATIOS = {".gz": 2.6, ".zst": 2.8, ".parquet": 1.7, ".zip": 2.6, ".bz2": 3.5, ".xz": 3.5}


@dataclass
class FileSource(Source):
    paths: Sequence[Location]
    options: TextOptions
    quoting: bool | None = None
    # The files, folders or globs that the user named.
    given: Sequence[Location] = ()

    def __post_init__(self) -> None:
        # `commonpath` would take a slash out of a URL.
        levels = map(set, zip(*(str(path).split(os.sep) for path in self.paths), strict=False))
        shared = takewhile(lambda names: len(names) == 1, levels)
        common = os.sep.join(names.pop() for names in shared) or os.sep
        self.label = common if len(self.paths) == 1 else f"{common} ({len(self.paths):,} files)"

    @property
    def files(self) -> list[TextFile]:
        return [
            TextFile(path, self.options, self.quoting, is_own=True, origin=str(number))
            for number, path in enumerate(self.paths)
        ]

    def names(self) -> Names:
        return Names([*map(str, self.paths)], [*map(str, self.given)])

    def identity(self) -> object:
        # An object is known by its version alone: hashing it would mean downloading it.
        stamps = [
            path.identity() if path.is_remote else Stamp(path, suffixes_of(path.name))
            for path in self.paths
        ]
        identity: dict[str, object] = {"files": stamps, **self.options.key}
        if any(map(_has_reader_in_key, self.files)):
            identity |= {"reader": 2, "quoting": self.quoting}
        return identity

    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        """Small files share a task, and a large one is divided where its format allows."""
        sizes = [estimate_text_bytes(path.name, path.size()) for path in self.paths]
        target = max(TASK_BYTES, sum(sizes) // MAX_TASKS)
        tasks: list[list[Part]] = []
        room = 0
        for file, size in zip(self.files, sizes, strict=True):
            wanted = round(size / target)
            divide = format_of(file).divide
            divisions = divide(file, wanted, cut_points) if divide and wanted > 1 else []
            for start, stop in zip([0, *divisions], [*divisions, None], strict=True):
                part = _FilePart(
                    replace(file) if start else file, start, stop, size // (len(divisions) + 1)
                )
                if divisions or part.text_bytes >= room:
                    tasks.append([])
                    room = 0 if divisions else target
                tasks[-1].append(part)
                room -= max(part.text_bytes, 1)
        return [_Task(task) for task in tasks]


def _has_reader_in_key(file: TextFile) -> bool:
    """Stored keys have two more entries for archives, rare extensions and unquoted CSV."""
    kind = kind_of(file)
    return (kind == ".csv" and file.quoting is False) if has_rows(file.path) else kind != ".txt"


def check_separator(files: Sequence[TextFile]) -> None:
    """Reads only as far as the first separator. A file may lack it, as long as another has it."""
    if (separator := files[0].options.separator) is None:
        return
    mark = separator.replace("\r\n", "\n").replace("\r", "\n")
    lacking = None
    for file in chain.from_iterable(map(files_in, files)):
        if kind_of(file) == ".txt":
            if _holds(file, mark):
                return
            lacking = lacking or file
    if lacking:
        hint = " In YAML, write \"\\n\" in double quotes; in a shell, $'\\n'." * ("\\" in mark)
        raise lacking.error(
            None,
            f"separator={separator!r} never occurs, here or in any other file. Pass the exact "
            f"text between documents, or leave separator= out to make each file one.{hint}",
        )


def _holds(file: TextFile, mark: str) -> bool:
    overlap = ""
    for text in file.text_blocks():
        if mark in overlap + text:
            return True
        overlap = (overlap + text)[-len(mark) :]
    # A closing separator may lack the file's final newline.
    return mark != "\n" and mark in overlap + "\n" * (not overlap.endswith("\n"))


def estimate_text_bytes(name: str, file_bytes: int) -> int:
    """Typical ratios for prose. They size the tasks, so changing them changes the shards."""
    return int(file_bytes * _RATIOS.get(PurePosixPath(name).suffix.lower(), 1))


def bytes_behind(parts: Iterable[Part], sizes: Mapping[str, int]) -> dict[str, int]:
    """How many bytes from the start of each file in `sizes` decide these first parts."""
    lengths: dict[str, int] = {}
    for part in parts:
        if isinstance(part, PartOfParts):
            lengths |= bytes_behind(part.parts, sizes)
        elif not isinstance(part, _FilePart):
            return dict(sizes)
        elif size := sizes.get(path := str(part.file.path)):
            stop = part.stop if kind_of(part.file) in (".txt", ".jsonl") else None
            # Whether a document may be cut at `stop` depends on what follows.
            lengths[path] = size if stop is None else min(size, stop + BLOCK_BYTES)
    return lengths


@dataclass
class _FilePart(Part):
    file: TextFile
    start: int
    stop: int | None
    text_bytes: int
    reads_only_files = True

    @property
    def lines_read(self) -> int | None:
        return None if self.stop is None else self.file.progress.lines

    def read(self) -> Iterator[Block]:
        return read_file(self.file, self.start, self.stop)

    def records(self) -> Records:
        return format_of(self.file).records(self.file, self.start, self.stop)


class _Task(PartOfParts):
    def records(self) -> Records:
        return (record for part in self.parts for record in part.records())
