"""Sending the user's functions to other processes."""

import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from inspect import isfunction
from threading import Lock
from typing import Any

import cloudpickle

from ..errors import UserError, first_line
from .fingerprint import is_installed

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
