"""`lm-datamodules verify`: check every byte of exports and cache entries."""

import os
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..cache import cache_root
from ..errors import UserError
from ..reporting import counted, printable, progress_bar
from ..storage import Location, locate
from ..storage.urls import is_url
from ..store.export.manifest import folder_at
from ..store.manifest import MANIFEST
from ..store.verify import Check, checks_of
from .cache import add_cache_option
from .mistakes import PROGRAM

_FILES_AT_ONCE = 8


def main(argv: list[str]) -> None:
    """Run the command."""
    parser = ArgumentParser(
        f"{PROGRAM} verify", description="Check every byte of exports or cache entries."
    )
    parser.add_argument(
        "targets",
        nargs="*",
        metavar="TARGET",
        help="An export's folder or URL, or the start of a cache key. By default, the whole cache.",
    )
    add_cache_option(parser)
    args = parser.parse_args(argv)
    root = cache_root(args.cache_dir)
    entries = sorted(file.parent for file in root.glob(f"tokens/*/{MANIFEST}"))
    folders = [folder for target in args.targets for folder in _named(target, entries, root)]
    if not (folders := folders or [*map(locate, entries)]):
        print(printable(f"Nothing is cached in {root}."))
    if faults := sum(map(_verify, folders)):
        raise UserError(
            f"{counted(faults, 'file')} failed the check. In the cache, remove each such shard, "
            "and the next run rebuilds it. In an export, restore it from a copy, or export again "
            "to a new folder."
        )


def _named(target: str, entries: list[Path], root: Path) -> list[Location]:
    if is_url(target) or os.path.exists(os.path.expanduser(target)):
        return [folder_at(target)]
    if not (found := [locate(entry) for entry in entries if entry.name.startswith(target)]):
        raise UserError(
            f"{target!r} is neither a folder nor the start of a key in {root}. "
            f"`{PROGRAM} cache` lists the keys."
        )
    return found


def _verify(folder: Location) -> int:
    """The number of faults, each of which is printed."""
    try:
        checks = list(checks_of(folder))
    except UserError as error:
        print(error)
        return 1
    faults = 0
    bar = progress_bar(f"Checking {folder}", len(checks), " files")
    with bar, ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
        for check, fault in zip(checks, threads.map(Check.fault, checks), strict=True):
            bar.update()
            if fault:
                faults += 1
                print(printable(f"{check.file}: {fault}"))
    print(printable(f"{folder}: {len(checks) - faults} of {counted(len(checks), 'file')} intact"))
    return faults
