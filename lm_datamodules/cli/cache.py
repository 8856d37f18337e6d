"""`lm-datamodules cache`: list what the cache holds, and remove parts of it."""

from argparse import ArgumentParser
from datetime import datetime
from pathlib import Path

from ..cache import cache_root
from ..errors import UserError
from ..reporting import format_bytes, printable
from .cache_entries import Entry, find_entries
from .mistakes import PROGRAM

_HEADER = ("key", "size", "last use", "tokenizer", "source")
_LAST_USE = (
    "Last use is the files' access time: up to a day behind on most Linux mounts, and the time of "
    "the build on those with noatime."
)


def main(argv: list[str]) -> None:
    """Run the command."""
    parser = ArgumentParser(
        f"{PROGRAM} cache", description="List the caches, or remove chosen ones."
    )
    parser.add_argument(
        "--remove",
        nargs="+",
        metavar="KEY",
        help="Keys from the list, or the start of each. Stop any run that reads them first.",
    )
    add_cache_option(parser)
    args = parser.parse_args(argv)
    root = cache_root(args.cache_dir)
    try:
        entries = find_entries(root)
        if not args.remove:
            return _list(entries, root)
        for entry in dict.fromkeys(_named(key, entries, root) for key in args.remove):
            _, source = entry.describe()
            entry.remove()
            print(printable(f"Removed {entry.key} ({format_bytes(entry.size)}): {source}"))
    except PermissionError as error:
        raise UserError(
            f"{error.filename}: {error.strerror}. Run this as the owner of that cache."
        ) from error


def add_cache_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--cache_dir", help="By default $LM_DATAMODULES_CACHE, or else the user's cache folder."
    )


def _list(entries: list[Entry], root: Path) -> None:
    if not entries:
        print(printable(f"Nothing is cached in {root}."))
        return
    table: list[tuple[str, ...]] = [_HEADER]
    for entry in entries:
        used = f"{datetime.fromtimestamp(entry.last_use):%Y-%m-%d %H:%M}"
        table.append((entry.key, format_bytes(entry.size), used, *map(printable, entry.describe())))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print(printable(f"{format_bytes(sum(entry.size for entry in entries))} in {root}"))
    print(_LAST_USE)


def _named(key: str, entries: list[Entry], root: Path) -> Entry:
    found = [entry for entry in entries if key and entry.key.startswith(key)]
    if not found:
        raise UserError(
            f"No key in {root} starts with {key!r}, so nothing was removed. "
            f"`{PROGRAM} cache` lists the keys."
        )
    if len(found) > 1:
        keys = ", ".join(entry.key for entry in found)
        raise UserError(f"{key!r} starts several keys ({keys}). Pass more of the one to remove.")
    return found[0]
