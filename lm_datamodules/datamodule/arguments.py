"""A DataModule's arguments: saving them in checkpoints, and honouring a later assignment."""

import os
from argparse import Namespace
from collections.abc import Mapping, Sequence
from functools import lru_cache
from inspect import Parameter, Signature, signature
from typing import Any, ClassVar, Self

from lightning.fabric.utilities.data import AttributeDict

from ..errors import UserError, check_flags, check_texts
from ..loading.options import KEYWORDS, Options
from ..loading.serialization import serialize_argument
from ..storage import NOT_SAVED
from ..tokenization import Tokenizer, load_tokenizer
from ..tokenization.loading import snapshot


class Arguments:
    """The base of `LMDataModule` that holds its arguments. Each is also an attribute."""

    # Where this kind of corpus departs from the defaults in `Options`.
    _defaults: ClassVar[Mapping[str, Any]] = {}
    # The keywords that it has no use for, each with the value that changes nothing.
    _inapplicable: ClassVar[Mapping[str, Any]] = {}
    _hparams: Any
    # Each keyword as it was passed, and the names that checkpoints leave out.
    _given: dict[str, Any]
    _unsaved: frozenset[str] = frozenset()
    # The names that an assignment changes the data by. Empty until the constructor has run.
    _watched: frozenset[str] = frozenset()
    _edits = 0

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Only here are the arguments of a user's subclass to be seen.
        data = super().__new__(cls)
        data._hparams = _Hyperparameters.of(data, {})
        for name, value in _named_arguments(cls, args, kwargs).items():
            if isinstance(value, str) and value == NOT_SAVED:
                raise UserError(
                    f"{name} was an object or a secret, which no checkpoint holds. Pass it again: "
                    f"load_from_checkpoint(path, {name}=...), or in a saved config."
                )
            dict.__setitem__(data._hparams, name, serialize_argument(name, value))
        return data

    def save_hyperparameters(
        self, *args: Any, ignore: Sequence[str] | str | None = None, **_: Any
    ) -> None:
        """The arguments are saved already, in a form that always loads. This leaves some out.

        Args:
            args: The names to keep of a subclass's own arguments, or values to save in their place.
            ignore: Names to leave out.
        """
        saved, kept = self._hparams, {*KEYWORDS, *self._watched}
        for one in (vars(one) if isinstance(one, Namespace) else one for one in args):
            if isinstance(one, Mapping):
                dict.update(saved, {n: serialize_argument(n, value) for n, value in one.items()})
            kept.update(one if isinstance(one, Mapping) else [one])
        ignored = [ignore] if isinstance(ignore, str) else ignore or ()
        for name in [name for name in saved if name in ignored or (args and name not in kept)]:
            del saved[name]
        self._unsaved |= {*ignored}

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self._watched:
            super().__setattr__(name, value)
            return
        old = self._given.get(name) if name in KEYWORDS else getattr(self, name)
        if isinstance(value, str | int | float | None) and value == old:
            return
        before = dict(vars(self))
        try:
            if name in KEYWORDS:
                self._given = self._given | {name: _as_given(name, value)}
            vars(self)[name] = value
            self._configure()
            self._apply_change(name)
        except Exception:
            vars(self).update(before)
            raise
        self._edits += 1
        self._save_argument(name, self._given[name] if name in KEYWORDS else getattr(self, name))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy gets `hparams` of its own, since assigning to it changes them."""
        vars(self).update(state, _hparams=_Hyperparameters.of(self, state["_hparams"]))

    def _take_keywords(self, given: dict[str, Any]) -> None:
        """What `LMDataModule`'s constructor was called with."""
        # A subclass may have assigned one already, in place of passing it.
        given = given | {name: vars(self)[name] for name in KEYWORDS if name in vars(self)}
        ours = (
            kind for kind in type(self).__mro__ if kind.__module__.startswith("lm_datamodules.")
        )
        own = {name for init in _constructors(*ours) for name in init.parameters} & vars(
            self
        ).keys()
        # What a subclass has chosen or changed is not its caller's to pass again.
        self._unsaved |= {
            name
            for name, value in (given | {name: vars(self)[name] for name in own}).items()
            if serialize_argument(name, value)
            != self._hparams.get(name, _unpassed(type(self), name))
        }
        self._given = {name: _as_given(name, value) for name, value in given.items()}
        self.tokenizer = given["tokenizer"]
        self._watched = frozenset({*KEYWORDS, *own})
        self._configure()
        if isinstance(self._given["tokenizer"], Tokenizer):
            self._save_argument("tokenizer", self._given["tokenizer"])

    def _configure(self) -> None:
        """Check the arguments, and work out the options that they come to."""
        for name, harmless in self._inapplicable.items():
            if (value := self._given[name]) not in (None, harmless):
                kind = type(self).__name__
                raise UserError(f"{name}={value!r} does not apply to {kind}. Leave it out.")
        # These mean the same for each corpus that takes them.
        own = vars(self).keys() & self._watched
        check_texts(self, *own & {"text_column", "separator", "revision"})
        check_flags(self, *(name for name in own & {"quoting"} if getattr(self, name) is not None))
        self._options = options = self._resolve(self._given)
        vars(self).update({n: getattr(options, n) for n in KEYWORDS if n != "tokenizer"})

    def _resolve(self, given: Mapping[str, Any]) -> Options:
        """With the default of each keyword that is None. A mixture adds its own to `given`."""
        chosen = {name: value for name, value in given.items() if value is not None}
        defaults = dict(self._defaults_for(chosen))
        if "chunking" in chosen:
            defaults.pop("eval_chunking", None)
        return Options(**defaults | chosen, transform_key=chosen.get("cache_key"))

    def _defaults_for(self, chosen: Mapping[str, Any]) -> Mapping[str, Any]:
        return self._defaults

    def _apply_change(self, name: str) -> None:
        raise NotImplementedError

    def _save_argument(self, name: str, value: object) -> None:
        if name not in self._unsaved:
            value = (snapshot(value) or NOT_SAVED) if isinstance(value, Tokenizer) else value
            dict.__setitem__(self._hparams, name, serialize_argument(name, value))


class _Hyperparameters(AttributeDict):
    """What was passed. Assigning one of these assigns the DataModule's attribute."""

    @classmethod
    def of(cls, owner: Arguments, values: Mapping[str, Any]) -> Self:
        saved = cls(values)
        vars(saved)["_owner"] = owner
        return saved

    def __missing__(self, name: str) -> Any:
        if name not in KEYWORDS or "_owner" not in vars(self):
            raise KeyError(name)
        return getattr(vars(self)["_owner"], name)

    def __setitem__(self, name: str, value: object) -> None:
        if name in getattr(owner := vars(self).get("_owner"), "__dict__", ()):
            setattr(owner, name, value)
        super().__setitem__(name, serialize_argument(name, value))

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        # Without the DataModule, which holds secrets.
        return type(self), (dict(self),)


def _as_given(name: str, value: Any) -> Any:
    """A tokenizer object is read now, since the caller may go on to change it."""
    is_object = name == "tokenizer" and not isinstance(value, str | os.PathLike | None)
    return load_tokenizer(value) if is_object else value


_signature = lru_cache(signature)


def _constructors(*kinds: type) -> list[Signature]:
    return [_signature(vars(kind)["__init__"]) for kind in kinds if "__init__" in vars(kind)]


def _unpassed(kind: type, name: str) -> object:
    """What a constructor gets for an argument that nobody passes."""
    inits = (init for init in _constructors(*kind.__mro__) if name in init.parameters)
    return serialize_argument(name, next(inits).parameters[name].default)


def _named_arguments(kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """What comes through *args has its names only in the constructor that it is passed on to."""
    named: dict[str, Any] = {}
    for init in _constructors(*kind.__mro__[:-1]):
        try:
            bound = init.bind_partial(None, *args, **kwargs).arguments
        except TypeError:  # the constructor itself will say what is wrong
            break
        args, kwargs = (), {}
        for name, parameter in [*init.parameters.items()][1:]:
            if parameter.kind is Parameter.VAR_POSITIONAL:
                args = bound.get(name, ())
            elif parameter.kind is Parameter.VAR_KEYWORD:
                kwargs = bound.get(name, {})
            elif name in bound:
                named.setdefault(name, bound[name])
            elif parameter.default is not Parameter.empty and name not in KEYWORDS:
                named.setdefault(name, parameter.default)
        if not args:
            return kwargs | named
    return named
