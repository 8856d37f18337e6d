"""Constructors made from a class's fields, so that editors and the CLI see inherited keywords."""

import inspect
import re
from abc import ABCMeta
from collections.abc import Callable, Collection
from dataclasses import KW_ONLY
from inspect import Parameter
from typing import Any, Generic, TypeVar, dataclass_transform

T = TypeVar("T", bound=type[Any])
V = TypeVar("V")


@dataclass_transform(eq_default=False)
def generated_init(
    *, kw_only: bool = False, init: bool = True, without: Collection[str] = ()
) -> Callable[[T], T]:
    """Like `dataclass`, which Fabric would take for a container and copy.

    The constructor hands the arguments that it was given, by name, to `self._configure`.
    """

    def decorate(cls: T) -> T:
        own = {}
        kind: Any = Parameter.KEYWORD_ONLY if kw_only else Parameter.POSITIONAL_OR_KEYWORD
        annotations: dict[str, Any] = inspect.get_annotations(cls)
        for name, annotation in annotations.items():
            if annotation is KW_ONLY:
                kind = Parameter.KEYWORD_ONLY
            elif name[0] != "_" and not str(annotation).startswith("typing.ClassVar"):
                default = vars(cls).get(name, Parameter.empty)
                own[name] = Parameter(name, kind, default=default, annotation=annotation)
        fields = sorted((own | getattr(cls, "_fields", {}) | own).values(), key=lambda p: p.kind)
        cls._fields = {field.name: field for field in fields if field.name not in without}
        if init:
            cls.__init__ = _constructor(cls)
        return cls

    return decorate


def _constructor(cls: Any) -> Callable[..., None]:
    first = Parameter("self", Parameter.POSITIONAL_OR_KEYWORD)
    signature = inspect.Signature([first, *cls._fields.values()], return_annotation=None)

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            _, *given = signature.bind(self, *args, **kwargs).arguments.items()
        except TypeError as error:
            raise TypeError(f"{cls.__name__}() {error}") from None
        self._configure(dict(given))

    entries = {
        match[1]: match[0]
        for base in reversed(cls.__mro__)
        for match in re.finditer(r"^    (\w+): .*(\n {8}.*)*", inspect.getdoc(base) or "", re.M)
        if match[1] in cls._fields
    }
    __init__.__doc__ = "\n".join(["", "Args:", *entries.values()])
    __init__.__annotations__ = {name: field.annotation for name, field in cls._fields.items()}
    __init__.__module__, __init__.__qualname__ = cls.__module__, f"{cls.__qualname__}.__init__"
    __init__.__signature__ = signature  # type: ignore[attr-defined]
    return __init__


class RecordsCall(ABCMeta):
    """Tells an object the arguments of the call that makes it, those of a user's subclass too."""

    def __call__(cls: Any, *args: Any, **kwargs: Any) -> Any:
        instance = cls.__new__(cls)
        instance._record(_named_arguments(cls, args, kwargs))
        instance.__init__(*args, **kwargs)
        instance._is_made = True
        return instance

    @property
    def __signature__(cls: Any) -> inspect.Signature:
        _, *parameters = inspect.signature(cls.__init__).parameters.values()
        return inspect.Signature([p for p in parameters if p.name not in cls._unlisted])


def _named_arguments(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """What comes through *args has its names only in the constructor that it is passed on to."""
    named: dict[str, Any] = {}
    for init in (vars(base)["__init__"] for base in cls.__mro__[:-1] if "__init__" in vars(base)):
        signature = inspect.signature(init)
        try:
            bound = signature.bind_partial(None, *args, **kwargs)
        except TypeError:  # the constructor itself will say what is wrong
            break
        bound.apply_defaults()
        own, args, kwargs = dict([*bound.arguments.items()][1:]), (), {}
        for name, parameter in signature.parameters.items():
            if parameter.kind is Parameter.VAR_POSITIONAL:
                args = own.pop(name, ())
            elif parameter.kind is Parameter.VAR_KEYWORD:
                kwargs = own.pop(name)
        named = own | kwargs | named
        if not args:
            break
    return named


class overridable(Generic[V]):
    """A property that gives way to a subclass's own attribute of its name."""

    def __init__(self, getter: Callable[[Any], V]) -> None:
        self._getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> V:
        return self if instance is None else self._getter(instance)  # type: ignore[return-value]
