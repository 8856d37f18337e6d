"""The back end for URLs. An object must stay as it was first seen."""

import asyncio
import io
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, BinaryIO, ClassVar, Self, cast
from urllib.parse import unquote

from ..errors import MissingFileError
from .base import Location, Region
from .clients import Access, RemoteError, Version
from .remote_views import RemoteArray, RemoteStream
from .runtime import runtime

# A larger file is sent in parts.
_ONE_PUT = 2**24
_CLOCKS_DIFFER_BY = 2
_LISTINGS = 4
_RANGE_HINT = "Check the connection and storage_options=, and that the server honours Range."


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
        with suppress(FileNotFoundError):
            return bool(self._key and self._version()) or self._holds_anything()
        return self._holds_anything()

    def size(self) -> int:
        return (self.access.seen.get(self.address) or self._version()).size

    def identity(self) -> list[str | int]:
        size, tag = self._version()
        return [self.address, size, str(tag)]

    def names(self) -> list[str]:
        found = self._list(runtime().obstore.list_with_delimiter)
        paths = [*found["common_prefixes"], *(file._key for file in self._listed(found["objects"]))]
        if not paths and self._key:
            raise MissingFileError(f"{self} does not exist, or is no folder. Check the URL.")
        return sorted({path.rpartition("/")[2] for path in paths})

    def walk(self) -> list[Self]:
        return self._listed(self._list(lambda *at: runtime().obstore.list(*at).collect()))

    def connect(self) -> Any:
        with self.access.failures(self.address):
            return self.access.client()

    async def fetch(self, start: int, stop: int | None, *, predates_run: bool = False) -> Any:
        """The bytes in `[start, stop)`, of which the file must have at least the first."""
        options: dict[str, Any] = {}
        if start or stop is not None:
            options["range"] = {"offset": start} if stop is None else (start, stop)
        size = (stop or self._known_size() or 2**20) - start
        with self.access.failures(self.address, _RANGE_HINT if options else ""):
            return await runtime().first_answer(partial(self._get, options, predates_run), size)

    async def _get(self, options: dict[str, Any], predates_run: bool) -> Any:
        reply = await runtime().obstore.get_async(self.access.client(), self._key, options=options)
        meta, (start, stop) = reply.meta, reply.range
        # With no earlier version to compare, the time of writing is all there is to go by.
        is_new = predates_run and self.access.is_bucket and self.address not in self.access.seen
        if is_new and meta["last_modified"].timestamp() > self.access.opened + _CLOCKS_DIFFER_BY:
            raise self._replaced()
        self._note(_version_of(meta))
        content = await reply.bytes_async()
        if len(content) != stop - start:
            raise RemoteError(f"{self}: {len(content):,} bytes of {stop - start:,}. {_RANGE_HINT}")
        return content

    async def _clipped(self, start: int, length: int) -> Any:
        size = self._known_size()
        if not length or (size is not None and start >= size):
            return b""
        try:
            return await self.fetch(start, None if length < 0 else start + length)
        except RemoteError:
            # Servers refuse a range that starts past the end, and a "not found" may be cut short.
            if size is None:
                with suppress(RemoteError):
                    if start >= await asyncio.to_thread(self.size):
                        return b""
            raise

    @property
    def _key(self) -> str:
        key = self.address[len(self.access.root) :].strip("/")
        return unquote(key) if self.access.scheme.startswith("http") else key

    def _known_size(self) -> int | None:
        version = self.access.seen.get(self.address)
        return None if version is None else version.size

    def _version(self) -> Version:
        known = self.access.seen.get(self.address)
        if known is None or known.tag is None:
            if self.access.query and not self.access.is_bucket:
                # A URL that is signed for GET is refused for HEAD.
                with suppress(RemoteError):
                    self.connect()
                    runtime().start(self.fetch(0, 1)).result()
                    return self.access.seen[self.address]
            ask = partial(runtime().obstore.head_async, self.connect(), self._key)
            with self.access.failures(self.address):
                self._note(_version_of(runtime().start(runtime().first_answer(ask, 0)).result()))
        return self.access.seen[self.address]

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
        # Those who may read need not be allowed to list.
        with suppress(OSError):
            return bool(self._list(lambda *at: next(runtime().obstore.list(*at, chunk_size=1), [])))
        return False

    def _list(self, ask: Callable[[Any, str | None], Any]) -> Any:
        if not self.access.is_bucket:
            raise RemoteError(f"{self} cannot be listed over HTTP. Pass the URL of each file.")
        # obstore takes up a range that is cut short, but not a listing.
        for _ in range(_LISTINGS - 1):
            with suppress(RemoteError), self.access.failures(self.address):
                return ask(self.connect(), self._key or None)
        with self.access.failures(self.address):
            return ask(self.connect(), self._key or None)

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
        obstore, client = runtime().obstore, self.connect()
        parts = {"chunk_size": max(2**23, size // 9_000), "max_concurrency": 4}
        with self.access.failures(self.address):
            if size <= _ONE_PUT or not self.access.is_bucket:
                mode = "overwrite" if overwrite else "create"
                obstore.put(client, self._key, draft.read(), mode=mode, use_multipart=False)
            elif overwrite:
                obstore.put(client, self._key, draft, **parts)
            else:
                # obstore cannot send parts on a condition, but it can copy on one.
                obstore.put(client, spare := f"{self._key}.{uuid.uuid4().hex}.tmp", draft, **parts)
                try:
                    obstore.copy(client, spare, self._key, overwrite=False)
                finally:
                    obstore.delete(client, spare)


class HubFile(RemoteFile):
    """Ranges come from the Hub's download URLs. Its own client lists and writes."""

    def names(self) -> list[str]:
        with self.access.failures(self.address):
            paths = self.access.hub().ls(self.address, detail=False)
        return sorted(path.rpartition("/")[2] for path in paths)

    def walk(self) -> list[Self]:
        files = []
        with self.access.failures(self.address):
            hub = self.access.hub()
            for path, about in sorted(hub.find(self.address, detail=True).items()):
                if (
                    key := "/".join(path.split("/")[self.access.root.count("/") - 1 :])
                ) != self._key:
                    files.append(file := replace(self, address=f"{self.access.root}/{key}"))
                    self.access.seen.setdefault(file.address, Version(about["size"], None))
        return files

    def _holds_anything(self) -> bool:
        with suppress(OSError):
            return bool(self.names())
        return False

    def _upload(self, draft: BinaryIO, size: int, overwrite: bool) -> None:
        with self.access.failures(self.address):
            hub = self.access.hub()
            if overwrite or not hub.exists(self.address):
                with hub.open(self.address, "wb") as file:
                    shutil.copyfileobj(draft, file)
                return
        raise FileExistsError(f"{self} exists already.")


def _version_of(meta: dict[str, Any]) -> Version:
    tag = (meta["e_tag"] or "").removeprefix("W/").strip('"')
    return Version(meta["size"], tag or str(int(meta["last_modified"].timestamp())))
