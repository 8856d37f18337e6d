"""Copying remote arrays to the cache in the background, once for all of a node's processes."""

import math
import os
import shutil
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from ..errors import UserError
from ..reporting import format_bytes, log
from .location import make_cache_folder
from .pages import CHUNK, PAGE, Pages
from .prefetch import ReadAhead
from .remote import RemoteArray, RemoteFile
from .server import runtime

# In the cache. It holds a folder for each remote one, and that a file with its URL.
COPIES, SOURCE = "copies", "source.txt"
_LIMIT_VARIABLE = "LM_DATAMODULES_COPY_GB"
# A request costs about as much as so many bytes do. A copy starts once rows have cost as much
# as it will, so a short look never starts one.
_BYTES_A_ROW, _LEAST_ROWS = 2**22, 512
_LEAST_FREE = 2**30
_AT_ONCE, _LOCKS = 8, 256
# Each is a map, of which Linux allows a process 65,530.
_MOST_FILES = 20_000

Chunk = tuple[RemoteFile, range]


class LocalCopy:
    """The copy of some arrays. It only saves time: what it lacks is read from the URL."""

    def __init__(self, arrays: Callable[[], Iterable[RemoteArray]], cache: Path) -> None:
        self._arrays, self._root, self._limit = arrays, cache / COPIES, _limit()
        # The rows read so far, and the count at which to look at the copy again.
        self._rows, self._due = 0, 0 if self._limit else math.inf
        # `Pages.damage` when the copy was last found whole.
        self._whole_at: int | None = None
        self._thread = threading.Thread()
        self._is_stopped = self._has_warned = False

    @property
    def is_whole(self) -> bool:
        return self._whole_at == Pages.damage

    @property
    def is_busy(self) -> bool:
        return self._thread.is_alive()

    def count(self, rows: int) -> None:
        """So many more rows were read."""
        self._rows += rows
        if self._rows >= self._due and not (self.is_whole or self.is_busy):
            self._thread = threading.Thread(target=self._update, name="local copy", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        self._is_stopped = True

    def _update(self) -> None:
        damage = Pages.damage
        try:
            chunks = _chunks_of(self._arrays())
            self._open_kept({file for file, _ in chunks})
            if size := _missing_bytes(chunks):
                self._due = max(_LEAST_ROWS, size // _BYTES_A_ROW)
                if self._rows < self._due:
                    return
                with runtime().copying:
                    self._fill(chunks)
                if _missing_bytes(chunks) and damage == Pages.damage:
                    raise OSError("the copy was changed while it was written.")
            self._whole_at = damage
        except CancelledError:
            self._due = math.inf
        except (OSError, UserError) as error:
            self._due = max(_LEAST_ROWS, 2 * self._rows)
            if not self._has_warned and self._rows >= _LEAST_ROWS:
                self._has_warned = True
                log.warning(f"Rows are read from their URL, not copied to {self._root}: {error}")

    def _open_kept(self, files: set[RemoteFile]) -> None:
        """Only the objects that have a copy are asked for their versions."""
        if len(files) > _MOST_FILES:
            raise OSError(f"they are in over {_MOST_FILES:,} files. Export them to fewer.")
        folders = {self._stem(file).parent for file in files}
        stems = {path.with_suffix("") for folder in folders for path in folder.glob("*")}
        kept = [file for file in files if self._stem(file) in stems]
        deque(ReadAhead(self._open, kept, 8 * _AT_ONCE), 0)

    def _stem(self, file: RemoteFile) -> Path:
        return self._root / _key(file.parent.address) / _key(file.name, file.variant)

    def _open(self, file: RemoteFile) -> Pages:
        """The copy of the version that this run reads. Those of other versions are removed."""
        if file.address not in (opened := file.access.pages):
            stem, version = self._stem(file), file.pinned_version()
            path = stem.with_suffix(f".{_key(*version)}")
            if not path.exists():
                make_cache_folder(self._root)
                stem.parent.mkdir(exist_ok=True)
                (stem.parent / SOURCE).write_text(file.parent.address, "utf-8")
                for stale in set(stem.parent.glob(f"{stem.name}.*")) - {path}:
                    stale.unlink(missing_ok=True)
            opened.setdefault(file.address, Pages(path, version.size))
        return opened[file.address]

    def _fill(self, chunks: list[Chunk]) -> None:
        make_cache_folder(self._root)
        # Measured first, since what other ranks add meanwhile must not count twice.
        used = sum(map(size_on_disk, self._root.glob("*/*"))) if self._limit < math.inf else 0
        free, size = shutil.disk_usage(self._root).free, _missing_bytes(chunks)
        spare = max(size, _LEAST_FREE)
        if size > (room := max(0, min(free - spare, self._limit - used))):
            raise OSError(
                f"they need {format_bytes(size)}, and there is room for {format_bytes(int(room))}. "
                f"Pass a cache_dir= with more, remove copies with `lm-datamodules cache`, or see "
                f"{_LIMIT_VARIABLE}."
            )
        log.info(f"Copying {format_bytes(size)} of {chunks[0][0].parent} to {self._root}")
        deque(ReadAhead(lambda chunk: self._fetch(*chunk, spare), chunks, _AT_ONCE), 0)

    def _fetch(self, file: RemoteFile, wanted: range, spare: int) -> None:
        if self._is_stopped:
            raise CancelledError
        if not (pages := self._open(file)).missing(wanted):
            return
        number = (xxh3_64_intdigest(pages.path.name.encode()) + wanted.start // CHUNK) % _LOCKS
        with FileLock(self._root / "locks" / f"{number}.lock"):
            if gap := pages.missing(wanted):
                if shutil.disk_usage(self._root).free < spare:
                    raise OSError("the disk is filling up.")
                stop = min(gap.stop * PAGE, pages.size)
                content = runtime().wait(file.fetch(gap.start * PAGE, stop))
                pages.write(gap.start, content)


def size_on_disk(path: Path) -> int:
    """A copy's file has its full length from the start, with holes."""
    with suppress(FileNotFoundError):
        status = path.stat()
        return min(status.st_size, 512 * getattr(status, "st_blocks", status.st_size))
    return 0


def _limit() -> float:
    """In bytes, for all the copies in a cache."""
    given = os.environ.get(_LIMIT_VARIABLE) or "inf"
    with suppress(ValueError):
        if (gigabytes := float(given)) >= 0:
            return gigabytes * 1e9
    raise UserError(
        f"{_LIMIT_VARIABLE}={given} is not valid. Set a number of GB, or 0 for no copy."
    )


def _key(*parts: object) -> str:
    return xxh3_128_hexdigest(repr(parts).encode())[:24]


def _chunks_of(arrays: Iterable[RemoteArray]) -> list[Chunk]:
    """The pages that hold these arrays, each once, and cut at the same places in any process."""
    runs: dict[RemoteFile, list[list[int]]] = defaultdict(list)
    for array in sorted(arrays, key=lambda one: (one.file.address, one.region.offset)):
        first, stop = array.region.offset // PAGE, -(-array.region.stop // PAGE)
        if (own := runs[array.file]) and first <= own[-1][1]:
            own[-1][1] = max(own[-1][1], stop)
        else:
            own.append([first, stop])
    return [
        (file, range(max(first, at), min(stop, at + CHUNK)))
        for file, own in runs.items()
        for first, stop in own
        for at in range(first - first % CHUNK, stop, CHUNK)
    ]


def _missing_bytes(chunks: list[Chunk]) -> int:
    copies = ((file.access.pages.get(file.address), wanted) for file, wanted in chunks)
    return PAGE * sum(len(pages.missing(wanted) if pages else wanted) for pages, wanted in copies)
