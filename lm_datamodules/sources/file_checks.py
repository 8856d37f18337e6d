"""What only a look inside files can tell. It is told whether or not their tokens are cached."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..cache import digest_of, make_cache_folder, read_json, write_json
from ..errors import UserError
from ..reporting import printable
from .formats import TextFile, TextOptions, delimited, has_rows
from .formats.delimited import Survey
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


def doubts_about(files: Sequence[TextFile], cache: Path | None, edition: int = 2) -> list[str]:
    """Facts for the summary. It refuses a file that could be meant in two ways."""
    surveys = list(_surveys(files, cache))
    for survey in surveys:
        if survey.ambiguity and edition > 1:
            raise UserError(printable(survey.ambiguity))
    return [doubt for survey in surveys for doubt in survey.doubts]


def _surveys(files: Sequence[TextFile], cache: Path | None) -> Iterator[Survey]:
    yield from (_survey(file, cache) for file in filter(is_delimited, files))
    for file in files[:: -(-len(files) // _SAMPLED_FILES) or 1]:
        if kind_of(file) in ARCHIVES:
            yield Survey(**_kept("members 2", [file], cache, partial(_look_into, file)))
        elif kind_of(file) == ".txt":
            yield _survey_of_plain(file)


def _survey_of_plain(file: TextFile) -> Survey:
    # A separator says that it is plain text, and the reader refuses a column of its own accord.
    if file.options == TextOptions(encoding=file.options.encoding) and starts_as_json_lines(file):
        return Survey(
            ambiguity=f"{file.name} is named as plain text, but starts as JSON Lines does. To read "
            'its records, end its name in .jsonl. To train on its lines, pass separator="\\n".'
        )
    if file.head().startswith(b"<mediawiki"):
        return Survey(doubts=[f"reads {file.name} as plain text, with its XML and wiki markup."])
    return Survey()


def _look_into(archive: TextFile) -> dict[str, Any]:
    found = Survey()
    # A fault is for the reading to report, if it gets that far.
    with unless_unreadable(UserError):
        for member, _ in islice(leaves_of(archive), _SAMPLED_FILES):
            for survey in _surveys([member], None):
                found.doubts += survey.doubts
                found.ambiguity = found.ambiguity or survey.ambiguity
    return asdict(found)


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


def _survey(file: TextFile, cache: Path | None) -> Survey:
    return Survey(**_kept("survey 2", [file], cache, lambda: asdict(delimited.survey(file))))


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
