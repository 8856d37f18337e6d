"""Files at URLs: finding them, and showing one to the readers as they see a local file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from glob import has_magic
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple, Self, TypeAlias
from urllib.parse import quote

from ..errors import MissingFileError, UserError
from ..storage import Location, locate
from ..storage.urls import without_secrets

StorageOptions: TypeAlias = Mapping[str, Any] | None


class _Status(NamedTuple):
    st_size: int
    # For an object, its version tells of a change.
    st_ctime_ns: int | str


@dataclass(frozen=True)
class RemotePath:
    """As much of `Path` as the readers use. It is no `PathLike`, so none takes it for local."""

    location: Location

    def __str__(self) -> str:
        return str(self.location)

    @property
    def name(self) -> str:
        return self.location.name

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def suffixes(self) -> list[str]:
        return PurePosixPath(self.name).suffixes

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(str(self).split("/"))

    @property
    def parent(self) -> Self:
        return type(self)(self.location.parent)

    def with_name(self, name: str) -> Self:
        return type(self)(self.location.with_name(name))

    def match(self, pattern: str) -> bool:
        return fnmatchcase(self.name, pattern)

    def resolve(self) -> Self:
        return self

    def exists(self) -> bool:
        return self.location.exists()

    def stat(self) -> _Status:
        return _Status(self.location.size(), self.location.identity()[-1])

    def open(self, mode: str) -> BinaryIO:
        assert mode == "rb"
        return self.location.stream()


FilePath: TypeAlias = Path | RemotePath


def path_or_url(file: FilePath) -> str:
    """What finds the file again. A URL keeps its secrets, so this is not to be shown."""
    if (access := getattr(getattr(file, "location", None), "access", None)) is None:
        return str(file)
    login = access.login and f"{quote(access.login, safe=':')}@"
    return str(file).replace("://", f"://{login}", 1) + (access.query and f"?{access.query}")


def is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


def files_at_url(
    url: str, argument: str, options: StorageOptions, *wanted: Callable[[RemotePath], bool]
) -> list[RemotePath]:
    """Of a folder, the files that pass the first of the `wanted` tests that any file passes."""
    place, shown = locate(url, options), f"{argument}={without_secrets(url)!r}"
    try:
        named, beneath = _matches(place)
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else UserError
        raise kind(f"{shown}: {error}") from error
    if not named and not beneath:
        raise MissingFileError(
            f"{shown}: no such file or folder. Pass a file, a folder or a glob that matches "
            "something."
        )
    for is_wanted in wanted:
        if found := [*named, *filter(is_wanted, beneath)]:
            return found
    raise no_known_files(shown)


def no_known_files(shown: str) -> UserError:
    return UserError(
        f"{shown} holds no files of a known kind. Name the files themselves, or a glob that "
        "matches them."
    )


def _matches(place: Location) -> tuple[list[RemotePath], list[RemotePath]]:
    """The files that `place` names, and those in the folders that it names."""
    itself, pattern = [RemotePath(place)], list[str]()
    if str(place).startswith("http") and "*" not in str(place):
        place.size()
        return itself, []
    try:
        if place.parent != place and place.size():
            return itself, []
    except FileNotFoundError:
        itself = []
    # Some servers show a folder as an empty file. A name that looks like a glob may be no glob.
    if not (files := place.walk()):
        if itself and place.parent != place:
            return itself, []
        while has_magic(str(place)) and place.parent != place:
            place, pattern = place.parent, [place.name, *pattern]
        files = place.walk() if pattern else []
    named, beneath = [], []
    for file in files:
        rests = _after(pattern, str(file)[len(str(place)) :].strip("/").split("/"))
        if () in rests and pattern:
            named.append(RemotePath(file))
        elif any(not any(map(is_hidden, rest)) for rest in rests):
            beneath.append(RemotePath(file))
    return named, beneath


def _after(pattern: Sequence[str], names: Sequence[str]) -> set[tuple[str, ...]]:
    """What is left of `names` after each way in which `pattern` matches their start."""
    rests = {tuple(names)}
    for piece in filter(None, pattern):
        if piece == "**":
            rests = {
                rest[count:]
                for rest in rests
                for count in range(len(rest) + 1)
                if not any(name.startswith(".") for name in rest[:count])
            }
        else:
            rests = {
                rest[1:]
                for rest in rests
                if rest and fnmatchcase(rest[0], piece) and (rest[0][:1] != "." or piece[0] == ".")
            }
    return rests
