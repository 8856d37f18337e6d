"""The back end for URLs. An object must stay as it was first seen."""

import asyncio
import io
import re
import shutil
import tempfile
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, BinaryIO, ClassVar, Self, TypeVar, cast

import xxhash

from ..errors import MissingFileError
from .base import Location, Region
from .clients import Access, DeniedError, OutageError, RemoteError, Version
from .remote_views import RemoteArray, RemoteStream
from .runtime import runtime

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
            # Only a listing tells a missing key from a forbidden one.
            if self.name in _unless_refused(self.parent.names, list[str]()):
                raise
            return False

    def size(self) -> int:
        return (self.access.seen.get(self.address) or self._version()).size

    def identity(self) -> list[str | int]:
        size, tag = self._version()
        if tag == _NO_TAG:
            tag = self.access.digests.get(self.address) or self._digest()
        return [self.address, size, str(tag)]

    def names(self) -> list[str]:
        found = self._list(runtime().obstore.list_with_delimiter_async)
        paths = [*found["common_prefixes"], *(file._key for file in self._listed(found["objects"]))]
        if not paths and self._key:
            raise MissingFileError(f"{self} does not exist, or is no folder. Check the URL.")
        return sorted({path.rpartition("/")[2] for path in paths})

    def walk(self) -> list[Self]:
        return self._listed(self._list(lambda *at: runtime().obstore.list(*at).collect_async()))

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

    def _upload(self, draft: BinaryIO, size: int, overwrite: bool) -> None:
        put = runtime().obstore.put_async
        if size <= _ONE_PUT or not self.access.is_bucket:
            content, mode = draft.read(), "overwrite" if overwrite else "create"
            self._send(lambda: put(*self._target(), content, mode=mode, use_multipart=False))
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


def _version_of(meta: dict[str, Any]) -> Version:
    tag = (meta["e_tag"] or "").removeprefix("W/").strip('"')
    return Version(meta["size"], tag or str(int(meta["last_modified"].timestamp())))
