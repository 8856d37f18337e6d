"""The peak memory of a process and its descendants, sampled from outside so no GIL delays it.

It counts anonymous pages, and one that forked processes share counts once. Mapped files are left
out, since the kernel takes those pages back whenever it needs them.
"""

import os
import re
import select
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Self

_SAMPLE_SECONDS = 0.005


class MemoryWatch:
    """After the `with` block, `added_bytes` is its peak above the use at its start."""

    added_bytes: int

    def __enter__(self) -> Self:
        self._watcher = subprocess.Popen(
            [sys.executable, "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._watcher.stdout is not None
        self._start = int(self._watcher.stdout.readline())
        return self

    def __exit__(self, *error: object) -> None:
        self.added_bytes = int(self._watcher.communicate(b"stop\n")[0]) - self._start


def _sizes(pid: int) -> Iterator[int]:
    if pid == os.getpid():
        return
    process = Path(f"/proc/{pid}")
    try:
        usage = (process / "smaps_rollup").read_text()
        children = " ".join(path.read_text() for path in process.glob("task/*/children"))
    except (FileNotFoundError, ProcessLookupError):
        return  # it, or one of its threads, has just ended
    yield from (int(size) * 1024 for size in re.findall(r"Pss_Anon: +(\d+)", usage))
    for child in children.split():
        yield from _sizes(int(child))


def _watch(pid: int) -> None:
    peak = sum(_sizes(pid))
    if not peak or not Path("/proc/thread-self/children").exists():
        sys.exit("This kernel does not report processes' memory. Leave memory out of --measures.")
    print(peak, flush=True)
    while not select.select([sys.stdin], [], [], _SAMPLE_SECONDS)[0]:
        peak = max(peak, sum(_sizes(pid)))
    print(peak)


if __name__ == "__main__":
    _watch(os.getppid())
