"""Hiding the wait for what is needed next."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


class ReadAhead(Iterator[R]):
    """`map(read, items)`, with the next `depth` reads always under way."""

    def __init__(self, read: Callable[[T], R], items: Iterable[T], depth: int) -> None:
        self._coming = (_start(read, item) for item in items)
        self._started = deque(islice(self._coming, depth))

    def __next__(self) -> R:
        if not self._started:
            raise StopIteration
        result = self._started.popleft().result()
        self._started.extend(islice(self._coming, 1))
        return result


def _start(read: Callable[[T], R], item: T) -> Future[R]:
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(read(item))
        except BaseException as error:
            future.set_exception(error)

    # A pool's threads would keep the program from ending while a server is slow.
    threading.Thread(target=run, daemon=True).start()
    return future
