"""A DataModule's arguments as plain values, which `weights_only=True` can load, and back."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeVar, cast

import numpy as np
from torch import Tensor

from ..errors import UserError
from ..storage import NOT_SAVED, is_url, public_options, without_secrets
from .chunking import Chunking
from .filtering import Filter
from .source_rows import Rewriting
from .stages import Stage

T = TypeVar("T")

# A longer list of records is data, not a setting.
_MAX_RECORDS = 1000


def serialize(value: object) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str | os.PathLike):
        text = str(os.fspath(value))
        return NOT_SAVED if is_url(text) and without_secrets(text) != text else text
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, np.ndarray | np.generic | Tensor):
        return serialize(value.tolist())
    if isinstance(value, Chunking):
        return _specification(value, value.changed_arguments())
    if isinstance(value, Stage):
        return serialize(vars(value))
    if isinstance(value, Filter | Rewriting):
        return _specification(value, vars(value))
    if hasattr(type(value), "train_dataloader"):
        return _specification(value, vars(value).get("_hparams", {}))
    if isinstance(value, Mapping):
        items = {str(key): serialize(item) for key, item in value.items()}
        return NOT_SAVED if NOT_SAVED in items.values() else items
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        if len(value) > _MAX_RECORDS and not isinstance(value[0], str | os.PathLike):
            return NOT_SAVED
        members = [serialize(item) for item in value]
        return NOT_SAVED if NOT_SAVED in members else members
    return NOT_SAVED


def serialize_argument(name: str, value: object) -> Any:
    return serialize(public_options(value) if name == "storage_options" else value)


def deserialize(argument: str, value: object, base: Callable[..., T]) -> T:
    """An instance of `base` from what `serialize` gave. Nothing is imported to find its class."""
    assert isinstance(base, type)
    if isinstance(value, base):
        return cast(T, value)
    if isinstance(value, Mapping):
        for kind in _subclasses(base):
            if value.get("class_path") in (_class_path(kind), kind.__name__):
                return cast(T, kind(**value.get("init_args", {})))
    names = ", ".join(f"{kind.__name__}(...)" for kind in _subclasses(base))
    raise UserError(f"{argument}={value!r} is not valid. Pass one of {names}.")


def _specification(value: object, arguments: Mapping[str, Any]) -> Any:
    saved = serialize(arguments)
    return (
        saved
        if saved == NOT_SAVED
        else {"class_path": _class_path(type(value)), "init_args": saved}
    )


def _class_path(kind: type) -> str:
    """Our classes go by their public names, which stay the same when a file moves."""
    package = __name__.partition(".")[0]
    module = package if kind.__module__.partition(".")[0] == package else kind.__module__
    return f"{module}.{kind.__name__}"


def _subclasses(base: Any) -> Iterator[type]:
    for kind in base.__subclasses__():
        yield kind
        yield from _subclasses(kind)
