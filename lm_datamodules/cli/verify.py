"""`lm-datamodules verify`: check every byte of exports and cache entries."""

import hashlib
import os
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from ..cache import cache_root, read_json
from ..errors import UserError
from ..loading import cached_array as plans
from ..reporting import counted, printable, progress_bar
from ..storage import Location, is_url, locate
from ..tokens.checks import FILES_AT_ONCE, Check
from ..tokens.export_format import checks_of, folder_at
from ..tokens.manifest import MANIFEST
from . import PROGRAM
from .cache import add_cache_option

_JSON_FOLDERS = ("alphabets", "checked", "contents", "files", "listings", "overlap")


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
    others = [] if folders else _beside_the_stores(root)
    if not (folders := folders or [*map(locate, entries)]) and not others:
        print(printable(f"Nothing is cached in {root}."))
    if faults := sum(map(_verify, folders)) + (_run(others, locate(root)) if others else 0):
        raise UserError(
            f"{counted(faults, 'file')} failed the check. In the cache, remove each such file, "
            "and the next run rebuilds it. In an export, restore it from a copy, or export again "
            "to a new folder."
        )


def _beside_the_stores(root: Path) -> list[Check]:
    checks = []
    for plan in map(locate, sorted([*root.glob("plans/*.bin"), *root.glob("signatures/*.bin")])):
        if plans.is_outdated(plan):
            print(printable(f"{plan}: has no checksum, so its next use works it out again"))
        else:
            checks.append(plans.check_of(plan))
    for file in (file for name in _JSON_FOLDERS for file in sorted(root.glob(f"{name}/*.json"))):
        checks.append(Check(locate(file), partial(_is_readable, file)))
    for file in root.glob("downloads/tiny-shakespeare.txt"):
        checks.append(Check(locate(file), partial(_is_shakespeare, file)))
    return checks


def _is_readable(file: Path) -> bool:
    return read_json(file) is not None


def _is_shakespeare(file: Path) -> bool:
    from ..corpora.shakespeare import SHA256

    return hashlib.sha256(file.read_bytes()).hexdigest() == SHA256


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
        return _run(list(checks_of(folder)), folder)
    except UserError as error:
        print(error)
        return 1


def _run(checks: list[Check], folder: Location) -> int:
    faults = 0
    bar = progress_bar(f"Checking {folder}", len(checks), " files")
    with bar, ThreadPoolExecutor(FILES_AT_ONCE) as threads:
        for check, fault in zip(checks, threads.map(Check.fault, checks), strict=True):
            bar.update()
            if fault:
                faults += 1
                print(printable(f"{check.file}: {fault}"))
    print(printable(f"{folder}: {len(checks) - faults} of {counted(len(checks), 'file')} intact"))
    return faults
