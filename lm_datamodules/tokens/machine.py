"""How many cores and how much memory this process may use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..errors import whole_number

CORES_VARIABLE = "LM_DATAMODULES_CORES"
_CGROUPS = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    if given := os.environ.get(CORES_VARIABLE):
        return whole_number(CORES_VARIABLE, int(given) if given.isdecimal() else given)
    affinity = getattr(os, "sched_getaffinity", None)
    limits = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    if (threads := os.environ.get("RAYON_NUM_THREADS", "")).isdecimal() and int(threads):
        limits.append(int(threads))
    for numbers in _limits("cpu", "cpu.max"), _limits("cpu", "cpu.cfs_quota_us cpu.cfs_period_us"):
        limits += [-(-quota // period) for quota, period in numbers]
    return min(limits)


def usable_memory() -> int:
    """In bytes: what is free on the machine, or the limit of the container or job if less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError, IndexError):
        free = Path("/proc/meminfo").read_text().partition("MemAvailable:")[2]
        limits.append(int(free.split()[0]) * 1024)
    for name in "memory.max", "memory.limit_in_bytes":
        limits += [limit for (limit,) in _limits("memory", name)]
    return min(limits)


def _limits(controller: str, files: str) -> Iterator[list[int]]:
    """The numbers in `files`, for each control group that holds this process and sets a limit."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            own = Path(group.lstrip("/"))
            for folder in (_CGROUPS / controllers / level for level in (own, *own.parents)):
                with suppress(OSError):
                    words = " ".join((folder / n).read_text() for n in files.split()).split()
                    if words and all(word.isdecimal() for word in words):
                        yield [*map(int, words)]
