"""Zip and tar archives: each member is read as a file of its own would be."""

import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

from ...errors import first_line
from ...reporting import counted, log
from ..base import BLOCK_BYTES
from ..paths import natural_key
from ..remote import is_hidden
from .compression import decompressed, suffixes_of
from .text_file import TextFile, unless_unreadable

# OpenWebText is a tar of tars. An archive can also be made to hold itself.
MAX_DEPTH = 3
_TRAIN = re.compile(r"(^|[-_/.])train($|[./]|[-_]\d)", re.IGNORECASE)
_HELD_OUT = re.compile(r"(^|[-_/.])(val|valid|validation|dev|test)($|[./]|[-_]\d)", re.IGNORECASE)
# zipfile raises RuntimeError for a password or a method that it lacks.
_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, RuntimeError, UnicodeError)


def members(file: TextFile, is_data: Callable[[Path], bool]) -> Iterator[TextFile]:
    """Each in turn as a temporary file, since readers seek, and look ahead, and read twice."""
    if len(file.within) >= MAX_DEPTH:
        raise file.error(None, f"archives are nested more than {MAX_DEPTH} deep. Unpack them.")
    left_out = []
    with tempfile.TemporaryDirectory(prefix="lm-datamodules-") as folder:
        for name, copy in _unpacked(file, Path(folder), is_data):
            if copy is None:
                left_out.append(name)
            else:
                yield replace(file, path=copy, within=(*file.within, f"{file.name}/{name}"))
                copy.unlink()
    if left_out:
        log.info(
            "%s: leaves out %s that may not be data: %s",
            file.name,
            counted(len(left_out), "file"),
            ", ".join(left_out[:3]),
        )


def zip_names(file: TextFile) -> list[str]:
    """Empty if the file is no zip, or a damaged one, which reading it will report."""
    with unless_unreadable(OSError, *_ERRORS), file.path.open("rb") as raw:
        return [entry.filename for entry in _zip_entries(zipfile.ZipFile(raw))]
    return []


def _unpacked(
    file: TextFile, folder: Path, is_data: Callable[[Path], bool]
) -> Iterator[tuple[str, Path | None]]:
    is_zip = suffixes_of(file.path).format == ".zip"
    splits = _Splits(file)
    # A limit on tokens may stop the reading before it meets a second split.
    for name in zip_names(file) if is_zip else ():
        splits.add(name)
    try:
        with file.explained():
            for name, stream in _zip(file) if is_zip else _tar(file):
                if not is_data(Path(name)):
                    yield name, None
                    continue
                splits.add(name)
                # Only the extensions are kept, so no name can lead out of the folder.
                copy = folder / f"member{''.join(Path(name).suffixes)[-40:]}"
                with copy.open("wb") as out:
                    shutil.copyfileobj(stream, out, BLOCK_BYTES)
                yield name, copy
    except _ERRORS as error:
        raise file.error(
            None,
            f"this cannot be unpacked ({first_line(error)}). Unpack it with another tool or, if "
            "it is cut off or damaged, download it again.",
        ) from error


def _zip(file: TextFile) -> Iterator[tuple[str, IO[bytes]]]:
    with decompressed(file.path) as raw, zipfile.ZipFile(raw) as archive:
        for entry in _zip_entries(archive):
            with archive.open(entry) as stream:
                yield entry.filename, stream


def _zip_entries(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    entries = [e for e in archive.infolist() if not e.is_dir() and _is_visible(e.filename)]
    return sorted(entries, key=lambda entry: natural_key(Path(entry.filename)))


def _tar(file: TextFile) -> Iterator[tuple[str, IO[bytes]]]:
    # With `ignore_zeros`, tars that were joined end to end are read whole, and so is the checksum.
    with (
        decompressed(file.path) as raw,
        tarfile.open(fileobj=raw, mode="r|", ignore_zeros=True, tarinfo=_CheckedEntry) as archive,
    ):
        while entry := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            if not _is_visible(entry.name) or entry.isdir():
                continue
            if not entry.isfile():
                raise tarfile.TarError(f"{entry.name} is a link or a device")
            stream = archive.extractfile(entry)
            assert stream is not None
            yield entry.name, stream
        if not getattr(archive, "is_at_end_mark", False):
            raise tarfile.TarError("it does not end as a tar file does")


class _CheckedEntry(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_CheckedEntry":
        try:
            entry = super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            vars(archive)["is_at_end_mark"] = True
            raise
        except tarfile.InvalidHeaderError as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(str(error)) from error
        vars(archive)["is_at_end_mark"] = False
        return entry


def _is_visible(name: str) -> bool:
    return not any(is_hidden(part) for part in Path(name).parts if part != "..")


class _Splits:
    """Refuses an archive that holds a data set's test text along with its training text."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._names: dict[bool, str] = {}

    def add(self, name: str) -> None:
        if (is_held_out := bool(_HELD_OUT.search(name))) or _TRAIN.search(name):
            self._names.setdefault(is_held_out, name)
        if len(self._names) > 1:
            raise self._file.error(
                None,
                f"this holds both {self._names[False]} and {self._names[True]}, which would be "
                "read as one split. Unpack it, and pass each split's files on their own.",
            )
