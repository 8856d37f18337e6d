"""The user's function from a record to its text, and the source that it makes of another."""

import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from inspect import isfunction
from threading import Lock
from typing import Any

import cloudpickle

from ..errors import UserError, first_line
from .base import (
    Block,
    CutPoints,
    DerivedSource,
    Part,
    PartOfParts,
    Place,
    Source,
    checked,
    in_blocks,
)
from .columns import listed
from .fingerprint import fingerprint, is_installed


class Transform:
    """With `may_read`, it needs no `cache_key` to read files, the clock and the like."""

    def __init__(
        self, function: Callable[[Any], Any], cache_key: str | None = None, may_read: bool = False
    ) -> None:
        if not callable(function):
            raise UserError(f"transform={function!r} is not valid. Pass a function of a record.")
        self._function = Portable(function)
        self._identity = None if cache_key is None else {"cache_key": cache_key}
        self._as_left: str | None = None
        self._may_read = may_read

    def __call__(self, record: Any) -> Any:
        return self._function.function(record)

    def identity(self) -> object:
        """Kept, since running the function may change what it closes over."""
        if self._identity is None:
            try:
                self._identity = {
                    "fingerprint": fingerprint(self._function.function, self._may_read)
                }
            except Exception as error:  # an object's own pickling may raise anything
                raise UserError(
                    f"There is no telling when transform={name_of(self._function.function)} "
                    f"changes ({first_line(error)}), so its tokens could go stale. Pass "
                    'cache_key="its-name-v1", and change that whenever its results change.'
                ) from error
        return self._identity

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """A change between two uses is the user's edit, and must not go under the old identity."""
        if self._as_left is not None and self._as_left != self._fingerprint_now():
            self._identity = None
        self._as_left = None
        try:
            yield
        finally:
            if "fingerprint" in (self._identity or ()):
                self._as_left = self._fingerprint_now()

    def _fingerprint_now(self) -> str:
        with suppress(Exception):  # it may have opened a connection on its first call
            return fingerprint(self._function.function)
        return ""

    def at(self, record: Any, place: Place) -> Any:
        """The result, or an error that says which record it was."""
        try:
            return self(record)
        except Exception as error:
            is_missing = isinstance(error, KeyError) and isinstance(record, dict)
            fields = f" (the record has: {listed(map(str, record))})" if is_missing else ""
            raise UserError(
                f"{place()}: transform= raised {type(error).__name__}: {first_line(error)}"
                f"{fields}. Fix the function, or have it return None for such a record."
            ) from error


@dataclass
class Transformed(DerivedSource):
    source: Source
    transform: Transform

    def __post_init__(self) -> None:
        self.source = self.source.whole()
        self.label, self.share = self.source.label, self.source.share

    def identity(self) -> object:
        records = self.source.identity()
        return records and {"records": records, "transform": self.transform.identity()}

    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        # No cuts: the function gets a document whole.
        return [_TransformedPart([part], self.transform) for part in self.source.parts()]


@dataclass
class _TransformedPart(PartOfParts):
    transform: Transform
    # The function may keep state, as one that drops repeated documents does.
    reads_only_files = False

    def read(self) -> Iterator[Block]:
        return in_blocks(self._texts())

    def _texts(self) -> Iterator[tuple[str | None, str, int]]:
        for record, place in self.parts[0].records():
            text = self.transform.at(record, place)
            if not isinstance(text, str | None):
                raise UserError(
                    f"{place()}: transform= returned a {type(text).__name__}. Return the "
                    "document's text, or None to drop the record."
                )
            yield text and checked(text, place), place.file, place.line


# cloudpickle's list of modules to send by value is global.
_REGISTRY = Lock()


@dataclass(frozen=True)
class Portable:
    """Calls `function`, and can be pickled even if that is a lambda or from a notebook."""

    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return _loaded, (_dumped(self.function),)
        except Exception as error:
            raise UserError(
                f"{name_of(self.function)} cannot be sent to another process "
                f"({first_line(error)}). Create that object inside the function, or prepare "
                "without an executor."
            ) from error


def name_of(function: object) -> str:
    return str(getattr(function, "__qualname__", type(function).__qualname__))


def _dumped(function: Any) -> bytes:
    """By value if it can be: a worker may lack the user's file, or see other constants in it."""
    inner = getattr(function, "func", function)
    module = sys.modules.get(inner.__module__) if isfunction(inner) else None
    with _REGISTRY:
        by_value = cloudpickle.list_registry_pickle_by_value()
        if module and module.__name__ not in by_value and not is_installed(module.__name__):
            cloudpickle.register_pickle_by_value(module)
            try:
                with suppress(TypeError, pickle.PicklingError):
                    return bytes(cloudpickle.dumps(function))
            finally:
                cloudpickle.unregister_pickle_by_value(module)
        return bytes(cloudpickle.dumps(function))


def _loaded(content: bytes) -> Portable:
    return Portable(pickle.loads(content))
