"""Constructors made from a class's fields, so that editors and the CLI see inherited keywords."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T", bound=type[Any])


@dataclass_transform(eq_default=False)
def generated_init(*, kw_only: bool = False, init: bool = True) -> Callable[[T], T]:
    """Like `dataclass`, but the class is not left marked as one.

    Fabric takes dataclasses for containers and copies them, so `fabric.load` would restore a copy.
    """

    def decorate(cls: T) -> T:
        bases = [base for base in cls.__mro__[1:] if "_fields" in vars(base)]
        for base in bases:
            base.__dataclass_fields__ = base._fields  # type: ignore[attr-defined]
        dataclass(init=init, eq=False, repr=False, kw_only=kw_only)(cls)
        cls._fields = cls.__dataclass_fields__
        for marked in (cls, *bases):
            del marked.__dataclass_fields__
        if init:
            cls.__init__.__doc__ = _documented_arguments([*reversed(bases), cls])
        return cls

    return decorate


def _documented_arguments(classes: list[type]) -> str:
    """One "Args" section from those of all the classes, for `help` and `--help`."""
    entries = {
        match[1]: match[0]
        for cls in classes
        for match in re.finditer(r"^    (\w+): .*(\n {8}.*)*", inspect.getdoc(cls) or "", re.M)
    }
    return "\n".join(["", "Args:", *entries.values()])
