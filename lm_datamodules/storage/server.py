"""Sending requests: each process's event loop, hedging slow requests, and riding out outages."""

import asyncio
import atexit
import importlib
import importlib.util
import itertools
import os
import random
import re
import shutil
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any, TypeVar
from urllib.error import HTTPError
from urllib.parse import urlsplit

from ..reporting import log

T = TypeVar("T")

_IN_FLIGHT = 128
_ONE_BYTE = {"Range": "bytes=0-0"}
# A request straggles once it has taken this many seconds, and this many times the usual.
_LEAST_PATIENCE, _TIMES_USUAL = 0.25, 4
_SLOWEST_BYTES_A_SECOND = 2**20
# An address that never took a connection is more likely wrong than down.
_RETRIES_IF_UNREACHED = 3
# An outage is logged once it has lasted this many times the first pause.
_PAUSES_UNTIL_LOGGED = 15


class ConflictError(OSError):
    """A write that was refused for another, which has left no object. It is tried again."""


class Server:
    """After a failure, all of a process's requests take turns, ever slower, until one succeeds.

    obstore's own retries are each request's alone, log nothing and ignore `Retry-After`.
    """

    def __init__(self, name: str, retries: Mapping[str, Any]) -> None:
        self.is_reached = False
        self._name, self._retries = name, retries
        self._slots, self._is_up = asyncio.Semaphore(_IN_FLIGHT), asyncio.Event()
        self._usual, self._is_logged = _LEAST_PATIENCE, False
        # When a request first failed, in the latest outage.
        self._noticed = 0.0
        self._resume()

    def _resume(self) -> None:
        """Forget the outage."""
        self._since, self._next_turn, self._turns = time.monotonic(), 0.0, 0
        # The server's `Retry-After`, in seconds.
        self._asked, self._has_asked = 0.0, False
        self._is_up.set()

    async def send(
        self,
        ask: Callable[[], Awaitable[T]],
        describe: Callable[[Exception], str],
        retry_after: Callable[[Exception], float],
        size: int | None,
    ) -> T:
        """What `ask` gives, or its last error. With the `size` of a reply, it may be hedged."""
        deadline = time.monotonic() + self._retries["retry_timeout"].total_seconds()
        async with self._slots:
            for tries in itertools.count():
                await self._take_turn(deadline)
                sent = time.monotonic()
                try:
                    if size is None or tries or not self._is_up.is_set():
                        answer = await ask()
                    else:
                        answer = await self._hedged(ask, size, deadline)
                    break
                except Exception as error:
                    if not is_passing(error):
                        if status_of(error):
                            self._answered(sent)
                        raise
                    if tries >= self._retries["max_retries"] or time.monotonic() >= deadline:
                        raise
                    if self.is_reached or not re.search(r"\bConnect(Error)?\b", _details(error)):
                        await self._failed(error, describe(error), retry_after, sent)
                    elif tries >= _RETRIES_IF_UNREACHED:
                        raise
                await asyncio.sleep(min(self._pause(tries), deadline - time.monotonic()))
            self._answered(sent)
            return answer

    async def _take_turn(self, deadline: float) -> None:
        while not self._is_up.is_set() and (now := time.monotonic()) < deadline:
            if now >= self._next_turn:
                self._turns += 1
                self._next_turn = now + self._pause(self._turns)
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_up.wait(), min(self._next_turn, deadline) - now)

    def _pause(self, failures: int) -> float:
        backoff = self._retries["backoff"]
        grown = backoff["init_backoff"].total_seconds() * backoff["base"] ** min(failures, 64)
        # By chance, so that ranks fall out of step, and not from the generator that a run seeds.
        chance = random.SystemRandom().uniform(0.75, 1)
        return float(max(min(grown, backoff["max_backoff"].total_seconds()) * chance, self._asked))

    async def _failed(
        self, error: Exception, cause: str, retry_after: Callable[[Exception], float], sent: float
    ) -> None:
        if self._is_up.is_set():
            self._is_up.clear()
            self._since, self._noticed = max(self._since, sent), time.monotonic()
        patience = _PAUSES_UNTIL_LOGGED * self._retries["backoff"]["init_backoff"].total_seconds()
        if status_of(error) in (429, 503) and not self._has_asked:
            self._has_asked, self._next_turn = True, time.monotonic() + patience
            self._asked = await asyncio.to_thread(retry_after, error)
            self._next_turn = 0
            if self._asked:
                self._is_up.clear()
        self._next_turn = max(self._next_turn, time.monotonic() + self._pause(0))
        if not self._is_logged and time.monotonic() - self._since + self._asked >= patience:
            self._is_logged, limit = True, self._retries["retry_timeout"].total_seconds()
            log.warning(f"{self._name} is not available: {cause}. Trying for up to {limit:g} s.")

    def _answered(self, sent: float) -> None:
        # A late reply to an earlier request shows only that a stray failure was no outage.
        if sent < self._noticed and (self._asked or self._is_logged):
            return
        if self._is_logged:
            log.warning(f"{self._name} is back, after {time.monotonic() - self._since:.0f} s.")
        self.is_reached, self._is_logged = True, False
        self._resume()

    async def _hedged(self, ask: Callable[[], Awaitable[T]], size: int, deadline: float) -> T:
        """A straggler is given up and sent again. If that straggles too, a third joins it."""
        began, transfer = time.monotonic(), size / _SLOWEST_BYTES_A_SECOND
        patience = max(_LEAST_PATIENCE, _TIMES_USUAL * self._usual) + transfer
        try:
            # Nearly every request ends in time, and a task of its own would cost more than it.
            async with asyncio.timeout(patience) as timer:
                answer = await ask()
        except TimeoutError:
            if not timer.expired():
                raise
            await self._take_turn(deadline)
            answer = await self._race(ask, 4 * patience)
        took = min(time.monotonic() - began, patience) - transfer
        self._usual += (max(took, 0) - self._usual) / 16
        return answer

    async def _race(self, ask: Callable[[], Awaitable[T]], patience: float) -> T:
        asked = [asyncio.ensure_future(ask())]
        try:
            done, _ = await asyncio.wait(asked, timeout=patience)
            if not done and self._is_up.is_set():
                asked.append(asyncio.ensure_future(ask()))
            done, _ = await asyncio.wait(asked, return_when=asyncio.FIRST_COMPLETED)
            return min(done, key=lambda one: one.exception() is not None).result()
        finally:
            for request in asked:
                request.cancel()


def status_of(error: Exception) -> int | None:
    """The HTTP status behind an error of obstore or of the Hub's client."""
    if found := re.search(r"status code: (\d{3})", str(error)):
        return int(found[1])
    return getattr(getattr(error, "response", None), "status_code", None)


def is_passing(error: Exception) -> bool:
    """Whether the same request may succeed later."""
    if isinstance(error, ConflictError):
        return True
    text = _details(error)
    if status := status_of(error):
        return (
            status in (408, 429) or (status >= 500 and status != 501) or "RequestTimeout<" in text
        )
    is_transport = re.search(r"HttpError \{|\bTransportError\b|returned error response", text)
    return bool(is_transport) and not re.search(r"kind: (Builder|Redirect)", text)


def _details(error: Exception) -> str:
    """obstore tells its failures apart only in their text, and the Hub's client by class."""
    return " ".join([*(kind.__name__ for kind in type(error).__mro__), str(error)])


def probe(url: str, headers: Mapping[str, Any]) -> Any:
    """The reply to a request for one byte, for what obstore hides: its `headers` and last `url`."""
    request = urllib.request.Request(url, headers={**headers, **_ONE_BYTE})
    try:
        reply = urllib.request.build_opener(_Redirects).open(request, timeout=5)
    except HTTPError as refusal:
        reply = refusal
    with reply:
        return reply


def is_same_origin(url: str, other: str) -> bool:
    return urlsplit(url.lower())[:2] == urlsplit(other.lower())[:2]


class _Redirects(urllib.request.HTTPRedirectHandler):
    """Takes no header of the user's to another host."""

    def redirect_request(self, request: Any, *reply: Any) -> Any:  # type: ignore[override]
        onward = super().redirect_request(request, *reply)
        if onward and not is_same_origin(request.full_url, onward.full_url):
            onward.headers = dict(_ONE_BYTE)
        return onward


_EXTENSION = "obstore._obstore"


class Runtime:
    def __init__(self, is_forked: bool) -> None:
        self.obstore: Any = _fresh_obstore() if is_forked else importlib.import_module(_EXTENSION)
        self.clients: dict[object, Any] = {}
        self.servers: dict[str, Server] = {}
        self.local = threading.local()
        # One local copy is filled at a time.
        self.copying = threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._is_closed = False
        threading.Thread(target=self._loop.run_forever, name="ranges", daemon=True).start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self._is_closed:
            work.close()
            raise CancelledError
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        request = self.start(work)
        try:
            return request.result()
        finally:
            request.cancel()

    def close(self) -> None:
        """Leave no request to call back into an interpreter that is going."""

        async def cancel_all() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        self._is_closed = True
        asyncio.run_coroutine_threadsafe(cancel_all(), self._loop).result()


_lock = threading.Lock()
_current: Runtime | None = None
# A parent's are kept, since dropping them would disturb the sockets that it still uses.
_inherited: list[Runtime | None] = []


def runtime() -> Runtime:
    global _current
    if _current is None:
        with _lock:
            _current = _current or Runtime(is_forked=bool(_inherited))
    return _current


def _fresh_obstore() -> Any:
    """A second copy of the library, as the first one's threads do not survive a fork."""
    original = importlib.import_module(_EXTENSION).__file__
    assert original is not None
    modules = {name: one for name, one in sys.modules.copy().items() if name.startswith("obstore")}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        name = f"obstore_{os.getpid()}._obstore"
        spec = importlib.util.spec_from_file_location(name, shutil.copy(original, folder))
        assert spec is not None
        assert spec.loader is not None
        spec.loader.exec_module(copy := importlib.util.module_from_spec(spec))
    # Loading it puts its submodules in the place of the original's.
    sys.modules.update(modules)
    return copy


def _after_fork() -> None:
    global _current, _lock
    if _EXTENSION in sys.modules:
        _inherited.append(_current)
    _current, _lock = None, threading.Lock()


@atexit.register
def _close() -> None:
    if _current is not None:
        _current.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
