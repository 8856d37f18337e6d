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
from collections.abc import Coroutine
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from .server import Server

T = TypeVar("T")

_EXTENSION = "obstore._obstore"


class Runtime:
    def __init__(self, is_forked: bool) -> None:
        self.obstore: Any = _fresh_obstore() if is_forked else importlib.import_module(_EXTENSION)
        self.clients: dict[object, Any] = {}
        self.servers: dict[str, Server] = {}
        self.local = threading.local()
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
