"""Each process's own obstore, and the thread on which its requests wait side by side."""

import asyncio
import atexit
import importlib
import importlib.util
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

T = TypeVar("T")

_EXTENSION = "obstore._obstore"
_IN_FLIGHT = 128
# A request straggles once it has taken this many seconds, and this many times the usual.
_LEAST_PATIENCE, _TIMES_USUAL = 0.25, 4
_SLOWEST_BYTES_A_SECOND = 2**20


class Runtime:
    def __init__(self, is_forked: bool) -> None:
        self.obstore: Any = _fresh_obstore() if is_forked else importlib.import_module(_EXTENSION)
        self.clients: dict[str, Any] = {}
        self.local = threading.local()
        self._loop = asyncio.new_event_loop()
        self._slots = asyncio.Semaphore(_IN_FLIGHT)
        self._usual = _LEAST_PATIENCE
        self._is_closed = False
        threading.Thread(target=self._loop.run_forever, name="ranges", daemon=True).start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self._is_closed:
            work.close()
            raise CancelledError
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def first_answer(self, ask: Callable[[], Awaitable[T]], size: int) -> T:
        """What `ask` gives. A straggler is given up, and asked for again."""
        async with self._slots:
            began = self._loop.time()
            transfer = size / _SLOWEST_BYTES_A_SECOND
            patience = max(_LEAST_PATIENCE, _TIMES_USUAL * self._usual) + transfer
            try:
                # Nearly every request ends in time, and a task of its own would cost more than it.
                async with asyncio.timeout(patience) as timer:
                    answer = await ask()
            except TimeoutError:
                if not timer.expired():
                    raise
                answer = await _race(ask, 4 * patience)
            took = min(self._loop.time() - began, patience) - transfer
            self._usual += (max(took, 0) - self._usual) / 16
            return answer

    def close(self) -> None:
        """Leave no request to call back into an interpreter that is going."""

        async def cancel_all() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        self._is_closed = True
        asyncio.run_coroutine_threadsafe(cancel_all(), self._loop).result()


async def _race(ask: Callable[[], Awaitable[T]], patience: float) -> T:
    """One request and, if that straggles too, a second beside it."""
    asked = [asyncio.ensure_future(ask())]
    try:
        done, _ = await asyncio.wait(asked, timeout=patience)
        if not done:
            asked.append(asyncio.ensure_future(ask()))
            done, _ = await asyncio.wait(asked, return_when=asyncio.FIRST_COMPLETED)
        return min(done, key=lambda one: one.exception() is not None).result()
    finally:
        for request in asked:
            request.cancel()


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
