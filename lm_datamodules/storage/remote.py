"""The back end for URLs. An object must stay as it was first seen."""

import asyncio
import io
import re
import shutil
import tempfile
import uuid
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from glob import has_magic
from typing import Any, BinaryIO, ClassVar, Self, TypeVar, cast

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..errors import MissingFileError, UserError
from .clients import Access, DeniedError, OutageError, RemoteError, Version
from .location import Location, Region, is_hidden
from .server import ConflictError, runtime

T = TypeVar("T")

# A larger file is sent in parts.
_ONE_PUT = 2**24
_CLOCKS_DIFFER_BY = 2
# The tag of an object that has neither an ETag nor a date.
_NO_TAG = "0"
_PLAIN_PATH = re.compile(r"(/[\w.~-]+)+", re.ASCII)


@dataclass(frozen=True)
class RemoteFile(Location):
    access: Access = field(repr=False, compare=False)
    # `Access.variant`, so that URLs which differ in their queries are different files.
    variant: str = ""
    is_remote: ClassVar[bool] = True

    @property
    def parent(self) -> Self:
        return super().parent if self._key else self

    def read_ranges(self, ranges: Iterable[tuple[int, int]]) -> list[bytes]:
        self.connect()
        started = [runtime().start(self._clipped(*span)) for span in ranges]
        try:
            return [bytes(request.result()) for request in started]
        finally:
            for request in started:
                request.cancel()

    def stream(self) -> BinaryIO:
        return cast(BinaryIO, io.BufferedReader(RemoteStream(self), 2**16))

    def array(self, region: Region) -> Any:
        return RemoteArray(self, region)

    @contextmanager
    def write(self, *, overwrite: bool = True) -> Iterator[BinaryIO]:
        with tempfile.TemporaryFile() as draft:
            yield draft
            size = draft.seek(0, io.SEEK_END)
            draft.seek(0)
            self._upload(draft, size, overwrite)
        self.access.seen.pop(self.address, None)

    def exists(self) -> bool:
        try:
            return bool(self._key and self._version()) or self._holds_anything()
        except FileNotFoundError:
            return self._holds_anything()
        except DeniedError:
            if self._is_forbidden():
                raise
            return False

    def _is_forbidden(self) -> bool:
        """Whether a 403 is no mere "missing": it is listed, or a missing name gets a 404."""
        if names := _unless_refused(self.parent.names, list[str]()):
            return self.name in names
        try:
            self.with_name(f"{uuid.uuid4().hex}{self.suffix}")._version()
        except (MissingFileError, DeniedError) as error:
            return isinstance(error, MissingFileError)
        return False

    def size(self) -> int:
        return (self.access.seen.get(self.address) or self._version()).size

    def identity(self) -> list[str | int]:
        size, tag = self._version()
        if tag == _NO_TAG:
            tag = self.access.digests.get(self.address) or self._digest()
        return [self.address, size, f"{tag}?{self.variant}" if self.variant else str(tag)]

    def names(self) -> list[str]:
        found = self._list(runtime().obstore.list_with_delimiter_async)
        paths = [*found["common_prefixes"], *(file._key for file in self._listed(found["objects"]))]
        if not paths and self._key:
            raise MissingFileError(f"{self} does not exist, or is no folder. Check the URL.")
        return sorted({path.rpartition("/")[2] for path in paths})

    def find(self, wanted: Callable[[Location], bool]) -> list[Self] | None:
        if self.access.scheme.startswith("http") and "*" not in self.address:
            self.size()
            return [self]
        size = None
        with suppress(FileNotFoundError):
            size = self.size() if self._key else None
        # Some servers show a folder as an empty file. A name that looks like a glob may be no glob.
        files = [] if size else self.walk()
        if size is not None and not files:
            return [self]
        folder, pattern = self, list[str]()
        while not files and has_magic(folder.address) and folder._key:
            folder, pattern = folder.parent, [folder.name, *pattern]
        named, beneath = [], []
        for file in folder.walk() if pattern else files:
            rests = _after(pattern, file.parts[len(folder.parts) :])
            if () in rests and pattern:
                named.append(file)
            elif any(not any(map(is_hidden, rest)) for rest in rests):
                beneath.append(file)
        return [*named, *filter(wanted, beneath)] if named or beneath else None

    def walk(self) -> list[Self]:
        """Every file beneath this folder, in order."""
        return self._listed(self._list(lambda *at: runtime().obstore.list(*at).collect_async()))

    def pinned_version(self) -> Version:
        """The version that this run reads, by which a copy is told from that of another."""
        if (known := self.access.seen.get(self.address)) is None or known.tag is None:
            self.connect()
            runtime().wait(self.fetch(0, 1, predates_run=True))
        if (version := self.access.seen[self.address]).tag == _NO_TAG:
            raise RemoteError(f"{self} has no ETag and no date, so a copy could go stale unseen.")
        return version

    def connect(self) -> Any:
        with self.access.failures(self.address):
            return self.access.client()

    async def fetch(self, start: int, stop: int | None, *, predates_run: bool = False) -> Any:
        """The bytes in `[start, stop)`, of which the file must have at least the first."""
        options: dict[str, Any] = {}
        if start or stop is not None:
            options["range"] = {"offset": start} if stop is None else (start, stop)
        size = (stop or self._known_size() or 2**20) - start
        return await self.access.send(self.address, partial(self._get, options, predates_run), size)

    async def _get(self, options: dict[str, Any], predates_run: bool) -> Any:
        reply = await runtime().obstore.get_async(*self._target(), options=options)
        meta, (start, stop) = reply.meta, reply.range
        # With no earlier version to compare, the time of writing is all there is to go by.
        is_new = predates_run and self.access.is_bucket and self.address not in self.access.seen
        if is_new and meta["last_modified"].timestamp() > self.access.opened + _CLOCKS_DIFFER_BY:
            raise self._replaced()
        self._note(_version_of(meta))
        content = await reply.bytes_async()
        if len(content) != stop - start:
            raise RemoteError(
                f"{self}: {len(content):,} bytes of {stop - start:,}. Check the server."
            )
        return content

    async def _clipped(self, start: int, length: int) -> Any:
        size = self._known_size()
        if not length or (size is not None and start >= size):
            return b""
        try:
            return await self.fetch(start, None if length < 0 else start + length)
        except RemoteError as error:
            # Servers refuse a range that starts past the end.
            is_unsure = size is None and type(error) is RemoteError
            if is_unsure and start >= await asyncio.to_thread(self.size):
                return b""
            raise

    @property
    def _key(self) -> str:
        return self.address[len(self.access.root) :].strip("/")

    def _target(self) -> tuple[Any, str]:
        """A store and a key in it. obstore re-spells a key, but sends a store's URL as it is."""
        access = self.access
        url = access.given if access.given.rstrip("/") == self.address else self.address
        if access.scheme.startswith("http") and not _PLAIN_PATH.fullmatch(url, len(access.root)):
            return access.client(url), ""
        return access.client(), self._key

    def _send(self, ask: Callable[[], Awaitable[T]], size: int | None = None) -> T:
        self.connect()
        return runtime().wait(self.access.send(self.address, ask, size))

    def _known_size(self) -> int | None:
        version = self.access.seen.get(self.address)
        return None if version is None else version.size

    def _version(self) -> Version:
        known = self.access.seen.get(self.address)
        if known is None or known.tag is None:
            try:
                head = self._send(lambda: runtime().obstore.head_async(*self._target()), 0)
            except (RemoteError, MissingFileError) as error:
                is_missing = isinstance(error, MissingFileError) and not self.access.query
                if self.access.is_bucket or is_missing or isinstance(error, OutageError):
                    raise
                # Some servers refuse HEAD, as do URLs that are signed for GET.
                self._get_first_byte()
            else:
                self._note(_version_of(head))
        return self.access.seen[self.address]

    def _get_first_byte(self) -> None:
        try:
            runtime().wait(self.fetch(0, 1))
        except RemoteError as error:
            if "status code: 416" not in str(error):
                raise
            runtime().wait(self.fetch(0, None))  # it is empty

    def _digest(self) -> str:
        digest = xxhash.xxh3_128()
        with self.stream() as file:
            while block := file.read(2**23):
                digest.update(block)
        return self.access.digests.setdefault(self.address, digest.hexdigest())

    def _note(self, version: Version) -> None:
        known = self.access.seen.setdefault(self.address, version)
        if known == (version.size, None):
            self.access.seen[self.address] = version
        elif known != version:
            raise self._replaced()

    def _replaced(self) -> RemoteError:
        return RemoteError(
            f"{self} was replaced during the run. Put the original back, or start the run again."
        )

    def _holds_anything(self) -> bool:
        async def first(*at: Any) -> bool:
            return bool(await anext(runtime().obstore.list(*at, chunk_size=1), None))

        return _unless_refused(partial(self._list, first), False)

    def _list(self, ask: Callable[[Any, str | None], Awaitable[Any]]) -> Any:
        if not self.access.is_bucket:
            raise RemoteError(f"{self} cannot be listed over HTTP. Pass the URL of each file.")
        return self._send(lambda: ask(self.access.client(), self._key or None))

    def _listed(self, objects: Iterable[dict[str, Any]]) -> list[Self]:
        objects = sorted(objects, key=lambda meta: meta["path"])
        folders = {meta["path"].rpartition("/")[0] for meta in objects} | {self._key}
        files = []
        for meta in objects:
            # Some tools mark a folder with an empty object.
            if meta["size"] or meta["path"] not in folders:
                files.append(file := replace(self, address=f"{self.access.root}/{meta['path']}"))
                self.access.seen.setdefault(file.address, _version_of(meta))
        return files

    async def _put(self, content: bytes, overwrite: bool) -> None:
        obstore, mode = runtime().obstore, "overwrite" if overwrite else "create"
        try:
            await obstore.put_async(*self._target(), content, mode=mode, use_multipart=False)
        except Exception as error:
            if type(error).__name__ not in ("AlreadyExistsError", "PreconditionError"):
                raise
            # obstore says the same of a 409, which S3 sends while another write is under way.
            with suppress(FileNotFoundError):
                if not overwrite and await obstore.head_async(*self._target()):
                    raise FileExistsError(f"{self} exists already.") from None
            raise ConflictError("the write conflicts with another (409)") from None

    def _upload(self, draft: BinaryIO, size: int, overwrite: bool) -> None:
        put = runtime().obstore.put_async
        if size <= _ONE_PUT or not self.access.is_bucket:
            self._send(partial(self._put, draft.read(), overwrite))
            return
        # obstore cannot send parts on a condition, and S3 copies at most 5 GiB on one.
        if not overwrite and self.exists():
            raise FileExistsError(f"{self} exists already.")
        # So that a part that fails is sent again alone.
        with self.access.failures(self.address):
            client = self.access.client(retries_itself=True)

        async def send_parts() -> None:
            draft.seek(0)
            part = max(2**23, size // 9_000)
            await put(client, self._key, draft, chunk_size=part, max_concurrency=4)

        self._send(send_parts)


class HubFile(RemoteFile):
    """Ranges come from the Hub's download URLs. Its own client lists and writes."""

    def names(self) -> list[str]:
        paths = self._ask_hub(lambda hub: hub.ls(self.address, detail=False))
        return sorted(path.rpartition("/")[2] for path in paths)

    def walk(self) -> list[Self]:
        files, found = [], self._ask_hub(lambda hub: hub.find(self.address, detail=True))
        for path, about in sorted(found.items()):
            if (key := "/".join(path.split("/")[self.access.root.count("/") - 1 :])) != self._key:
                files.append(file := replace(self, address=f"{self.access.root}/{key}"))
                self.access.seen.setdefault(file.address, Version(about["size"], None))
        return files

    def _holds_anything(self) -> bool:
        return bool(_unless_refused(self.names, list[str]()))

    def _upload(self, draft: BinaryIO, size: int, overwrite: bool) -> None:
        def upload(hub: Any) -> None:
            draft.seek(0)
            with hub.open(self.address, "wb") as file:
                shutil.copyfileobj(draft, file)

        if not overwrite and self._ask_hub(lambda hub: hub.exists(self.address)):
            raise FileExistsError(f"{self} exists already.")
        self._ask_hub(upload)

    def _ask_hub(self, ask: Callable[[Any], T]) -> T:
        return self._send(lambda: asyncio.to_thread(ask, self.access.hub()))


def _unless_refused(listing: Callable[[], T], otherwise: T) -> T:
    """Those who may read need not be allowed to list."""
    try:
        return listing()
    except OutageError:
        raise
    except OSError:
        return otherwise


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


def _version_of(meta: dict[str, Any]) -> Version:
    tag = (meta["e_tag"] or "").removeprefix("W/").strip('"')
    return Version(meta["size"], tag or str(int(meta["last_modified"].timestamp())))


_LEAST_READ, _MOST_READ = 2**16, 2**23


class RemoteArray:
    """Slicing costs nothing. Once NumPy needs one slice, all of the thread's are sent for."""

    def __init__(self, file: "RemoteFile", region: Region) -> None:
        self.file, self.region, self.dtype = file, region, np.dtype(region.dtype)
        self._stop = region.stop

    def __len__(self) -> int:
        return self.region.length

    def __getitem__(self, index: slice | int) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, int):
            return np.asarray(self[chosen : chosen + 1])[0]
        if not chosen:
            return np.empty(0, self.dtype)
        if chosen.step != 1:
            return np.asarray(self[min(chosen) : max(chosen) + 1])[:: chosen.step]
        if held := self.held(chosen.start, chosen.stop):
            return np.frombuffer(held, self.dtype)
        return _Slice(self, chosen.start, chosen.stop)

    def held(self, start: int, stop: int) -> bytes | None:
        """The bytes of a slice, if the local copy has them intact."""
        pages = self.file.access.pages.get(self.file.address)
        # An object that is cut short is left to `fetch`, which says so.
        if pages is None or pages.size < self._stop:
            return None
        offset, size = self.region.offset, self.dtype.itemsize
        return pages.read(offset + start * size, offset + stop * size)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self[:], dtype, copy=copy)

    async def fetch(self, start: int, stop: int) -> NDArray[Any]:
        first, last = (self.region.offset + at * self.dtype.itemsize for at in (start, stop))
        content = await self.file.fetch(first, last, predates_run=True)
        if (size := self.file.size()) < self._stop:
            raise UserError(
                f"{self.file} is cut short: {size:,} bytes of {self.region.stop:,}. Restore it."
            )
        # A copy, since the client's buffer may be many times the size of its content.
        values = np.frombuffer(content, self.dtype, stop - start)
        return values.copy() if values.nbytes < 2**20 else values


def place_of(array: Any) -> tuple[int, int]:
    """Where in memory an array or its local copy is mapped, and an item's size. Else zeros."""
    if isinstance(array, np.ndarray) and array.flags.c_contiguous:
        return array.ctypes.data, array.itemsize
    if isinstance(array, RemoteArray) and (
        pages := array.file.access.pages.get(array.file.address)
    ):
        return pages.address + array.region.offset, array.dtype.itemsize
    return 0, 0


def part_of(array: Any, start: int, stop: int) -> Any:
    """A view of a view, which reads nothing yet."""
    if not isinstance(array, RemoteArray):
        return array[start:stop]
    offset = array.region.offset + start * array.dtype.itemsize
    return RemoteArray(array.file, array.region._replace(length=stop - start, offset=offset))


class _Slice:
    def __init__(self, array: RemoteArray, start: int, stop: int) -> None:
        self.array, self.start, self.stop, self.dtype = array, start, stop, array.dtype
        self.sent: tuple[Future[list[NDArray[Any]]], int, int] | None = None
        _unsent().append(self)

    def __len__(self) -> int:
        return self.stop - self.start

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if self.sent is None:
            slices = {self, *_unsent()}
            _unsent().clear()
            _send(slices)
        assert self.sent is not None
        request, number, at = self.sent
        return np.array(request.result()[number][at : at + len(self)], dtype, copy=copy)


def _unsent() -> list[_Slice]:
    slices: list[_Slice] = vars(runtime().local).setdefault("unsent", [])
    return slices


def _send(slices: set[_Slice]) -> None:
    """One request for each run of slices that touch or overlap."""
    runs: list[tuple[RemoteArray, int, int]] = []
    places = []
    for piece in sorted(slices, key=lambda piece: (id(piece.array), piece.start)):
        if runs and runs[-1][0] is piece.array and piece.start <= runs[-1][2]:
            runs[-1] = (piece.array, runs[-1][1], max(runs[-1][2], piece.stop))
        else:
            runs.append((piece.array, piece.start, piece.stop))
        places.append((piece, len(runs) - 1, piece.start - runs[-1][1]))
    for file in {array.file.access: array.file for array, _, _ in runs}.values():
        file.connect()
    request = runtime().start(_fetch_all(runs))
    for piece, number, at in places:
        piece.sent = request, number, at


async def _fetch_all(runs: list[tuple[RemoteArray, int, int]]) -> list[NDArray[Any]]:
    tasks = [asyncio.create_task(array.fetch(start, stop)) for array, start, stop in runs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class RemoteStream(io.RawIOBase):
    """Its requests grow for as long as it is read in order."""

    def __init__(self, file: "RemoteFile") -> None:
        self._file, self._size, self.name = file, file.size(), file.address
        self._position = self._held_from = 0
        self._held = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(f"{self._file} has no position {position}.")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        target, at = memoryview(buffer).cast("B"), self._position - self._held_from
        if not 0 <= at < len(self._held):
            ahead = 4 * at if at == len(self._held) else 0
            length = min(max(len(target), ahead, _LEAST_READ), _MOST_READ)
            self._held = memoryview(self._file.read(self._position, length))
            self._held_from, at = self._position, 0
        piece = self._held[at : at + len(target)]
        target[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)
