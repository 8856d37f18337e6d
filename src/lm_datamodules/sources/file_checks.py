"""What only a look inside files can tell. It is told whether or not their tokens are cached."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..cache import digest_of, make_cache_folder, read_json, write_json
from ..errors import UserError
from .formats import TextFile, delimited, has_rows
from .formats.kinds import ARCHIVES, ROW_FORMATS, kind_of, leaves_of, starts_as_json_lines
from .formats.text_file import unless_unreadable
from .paths import file_identity

# Of a corpus of many files, so many are opened to see what they hold.
_SAMPLED_FILES = 8


def is_delimited(file: TextFile) -> bool:
    return kind_of(file) in (".csv", ".tsv")


def is_read_anew(file: TextFile, cache: Path | None) -> bool:
    """Whether version 0.1.0 got other documents from the file, whose tokens must not serve."""
    if not has_rows(file.path):
        return kind_of(file) != ".txt"
    return is_delimited(file) and (file.quoting is False or _survey(file, cache).is_read_anew)


def doubts_about(files: Sequence[TextFile], cache: Path | None) -> Iterator[str]:
    for file in filter(is_delimited, files):
        yield from _survey(file, cache).doubts
    for file in files[:: -(-len(files) // _SAMPLED_FILES)]:
        if kind_of(file) in ARCHIVES:
            yield from _kept("members", [file], cache, partial(_look_into, file))["doubts"]
        if kind_of(file) != ".txt":
            continue
        if starts_as_json_lines(file):
            yield (
                f"reads {file.name} as plain text, braces and all, though it starts as JSON Lines "
                "does. To read its records, end its name in .jsonl."
            )
        elif file.head().startswith(b"<mediawiki"):
            yield (
                f"reads {file.name} as plain text, with all its XML and wiki markup. To train on "
                "the articles, extract them first, as `wikiextractor --json` does."
            )


def _look_into(archive: TextFile) -> dict[str, Any]:
    doubts: list[str] = []
    # A fault is for the reading to report, if it gets that far.
    with unless_unreadable(UserError):
        for member, _ in islice(leaves_of(archive), _SAMPLED_FILES):
            doubts += doubts_about([member], None)
    return {"doubts": doubts}


def check_separator(files: Sequence[TextFile], cache: Path | None) -> None:
    """Reads only as far as the first separator. A file may lack it, as long as another has it."""
    if (separator := files[0].options.separator) is None:
        return
    # A look into an archive unpacks a whole member, which is too slow for every start.
    is_slow = any(kind_of(file) in ARCHIVES for file in files)
    _kept("separator", files, cache if is_slow else None, lambda: _find(files, separator))


def _find(files: Sequence[TextFile], separator: str) -> dict[str, Any]:
    mark = separator.replace("\r\n", "\n").replace("\r", "\n")
    lacking = None
    for file, kind in chain.from_iterable(map(leaves_of, files)):
        if kind not in ROW_FORMATS:
            if _holds(file, mark):
                return {}
            lacking = lacking or file
    if lacking:
        hint = " In YAML, write \"\\n\" in double quotes; in a shell, $'\\n'." * ("\\" in mark)
        raise lacking.error(
            None,
            f"separator={separator!r} never occurs, here or in any other file. Pass the exact "
            f"text between documents, or leave separator= out to make each file one.{hint}",
        )
    return {}


def _holds(file: TextFile, mark: str) -> bool:
    overlap = ""
    for text in file.text_blocks():
        if mark in overlap + text:
            return True
        overlap = (overlap + text)[-len(mark) :]
    # A closing separator may lack the file's final newline.
    return mark != "\n" and mark in overlap + "\n" * (not overlap.endswith("\n"))


def _survey(file: TextFile, cache: Path | None) -> delimited.Survey:
    found = _kept("survey", [file], cache, lambda: delimited.survey(file).as_json())
    return delimited.Survey(found["is_read_anew"], found["doubts"])


def _kept(
    what: str, files: Sequence[TextFile], cache: Path | None, look: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """What `look` finds, from the cache until one of the files changes."""
    if cache is None:
        return look()
    key = [[file_identity(file.path), file.options.key, file.quoting] for file in files]
    path = cache / "listings" / f"{digest_of([what, key])}.json"
    with suppress(UserError):
        if known := read_json(path):
            return dict(known["found"])
    found = look()
    # A read-only cache only means looking again next time.
    with suppress(OSError):
        make_cache_folder(path.parent)
        write_json(path, {"format": 1, "found": found})
    return found
