"""Where one builder writes. A lock may not reach other nodes, so builders share no folder."""

import os
import shutil
import time
import uuid
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import msgspec

from ..cache import read_json, write_json
from ..storage import locate
from .manifest import ShardRecord

# In seconds. A draft that has not grown for this long is a dead builder's.
_ABANDONED_AFTER = 24 * 3600


class Workspace:
    """A folder of its own under the store's `work`, which goes only once the store is whole."""

    def __init__(self, store: Path) -> None:
        self._all = store / "work"
        self.path = self._all / uuid.uuid4().hex
        self._notes: defaultdict[str, list[Path]] = defaultdict(list)

    def open(self) -> None:
        self.path.mkdir(parents=True)
        for folder, _, names in os.walk(self._all):
            for file in (Path(folder, name) for name in names):
                if file.suffix == ".json":
                    self._notes[file.stem].append(file)
                elif file.suffix == ".tmp":
                    with suppress(OSError):
                        if time.time() - file.stat().st_mtime > _ABANDONED_AFTER:
                            file.unlink()

    def adopt(self, name: str, dtype: str) -> ShardRecord | None:
        """A shard that another builder has finished. It keeps its own, as it may be running."""
        mine = self.path / name
        for note in self._notes[mine.stem]:
            with suppress(FileNotFoundError, msgspec.ValidationError):
                record = msgspec.convert(read_json(note), ShardRecord)
                try:
                    mine.hardlink_to(note.with_name(name))
                except OSError:  # another user's file, or a file system with no links
                    shutil.copyfile(note.with_name(name), mine)
                if record.is_intact(locate(self.path), dtype):
                    write_json(mine.with_suffix(".json"), record)
                    return record
            mine.unlink(missing_ok=True)
        return None

    def discard(self) -> None:
        """Remove this builder's work, and the store's folder if that leaves it empty."""
        shutil.rmtree(self.path, ignore_errors=True)
        with suppress(OSError):
            self._all.rmdir()
            self._all.parent.rmdir()
