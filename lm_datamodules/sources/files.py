"""Files, local or at URLs, as a source."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from .base import BLOCK_BYTES, Block, CutPoints, Part, PartOfParts, Records, Source
from .contents import Stamp
from .file_checks import is_read_anew
from .formats import TextFile, TextOptions, format_of, read_file
from .formats.compression import suffixes_of
from .formats.kinds import kind_of
from .paths import file_identity
from .remote import FilePath

# A task, and so a shard, holds about this much text; more, where that would make too many.
TASK_BYTES = 32 * 2**20
MAX_TASKS = 2048
_RATIOS = {".gz": 2.6, ".zst": 2.8, ".parquet": 1.7, ".zip": 2.6, ".bz2": 3.5, ".xz": 3.5}


@dataclass
class FileSource(Source):
    paths: Sequence[FilePath]
    options: TextOptions
    quoting: bool | None = None
    # Where to keep what a pass over a CSV file found.
    cache: Path | None = None

    def __post_init__(self) -> None:
        # `commonpath` would take a slash out of a URL.
        levels = map(set, zip(*(str(path).split(os.sep) for path in self.paths), strict=False))
        shared = takewhile(lambda names: len(names) == 1, levels)
        common = os.sep.join(names.pop() for names in shared) or os.sep
        self.label = common if len(self.paths) == 1 else f"{common} ({len(self.paths):,} files)"

    @property
    def files(self) -> list[TextFile]:
        return [TextFile(path, self.options, self.quoting, is_own=True) for path in self.paths]

    def identity(self) -> object:
        # An object is known by its version alone: hashing it would mean downloading it.
        stamps = [
            Stamp(path, suffixes_of(path)) if isinstance(path, Path) else file_identity(path)
            for path in self.paths
        ]
        identity: dict[str, object] = {"files": stamps, **self.options.key}
        if any(is_read_anew(file, self.cache) for file in self.files):
            identity |= {"reader": 2, "quoting": self.quoting}
        return identity

    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        """Small files share a task, and a large one is divided where its format allows."""
        sizes = [estimate_text_bytes(path, path.stat().st_size) for path in self.paths]
        target = max(TASK_BYTES, sum(sizes) // MAX_TASKS)
        tasks: list[list[Part]] = []
        room = 0
        for file, size in zip(self.files, sizes, strict=True):
            wanted = round(size / target)
            divisions = format_of(file).divide(file, wanted, cut_points) if wanted > 1 else []
            for start, stop in zip([0, *divisions], [*divisions, None], strict=True):
                part = _FilePart(file, start, stop, size // (len(divisions) + 1))
                if divisions or part.text_bytes >= room:
                    tasks.append([])
                    room = 0 if divisions else target
                tasks[-1].append(part)
                room -= max(part.text_bytes, 1)
        return [_Task(task) for task in tasks]


def estimate_text_bytes(path: FilePath, file_bytes: int) -> int:
    """Typical ratios for prose. They size the tasks, so changing them changes the shards."""
    return int(file_bytes * _RATIOS.get(path.suffix.lower(), 1))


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

    def read(self) -> Iterator[Block]:
        return read_file(self.file, self.start, self.stop)

    def records(self) -> Records:
        return format_of(self.file).records(self.file, self.start, self.stop)


class _Task(PartOfParts):
    def records(self) -> Records:
        return (record for part in self.parts for record in part.records())
