"""A DataModule's arguments: saving them, and honouring a later assignment to one."""

import os
from argparse import Namespace
from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import Any, ClassVar, Self

from lightning.fabric.utilities.data import AttributeDict

from ..errors import UserError
from ..tokenization import Tokenizer, load_tokenizer
from ..tokenization.loading import snapshot
from .hparams import NOT_SAVED, plain_argument
from .options import Options

# A subclass may well have attributes of its own by these names, so they count only if passed.
_ONLY_IF_PASSED = ("transform", "cache_key")
# Nobody types so many keywords. A command line or a checkpoint passes every one, defaults and all.
_SPELLED_OUT = 20


class Arguments(Options):
    """A mixin for a LightningDataModule whose metaclass is `RecordsCall`."""

    _fields: ClassVar[dict[str, Parameter]]
    # Accepted, since saved configs hold them, but no part of the signature.
    _unlisted: ClassVar[tuple[str, ...]] = ()
    _is_made = False
    _edits = 0
    _given_tokenizer: Tokenizer | None = None

    def __post_init__(self) -> None:
        raise NotImplementedError

    def _apply_change(self, name: str) -> None:
        raise NotImplementedError

    def save_hyperparameters(
        self, *args: Any, ignore: Sequence[str] | str | None = None, **_: Any
    ) -> None:
        """The arguments are saved already, in a form that always loads. This leaves some out.

        Args:
            args: The names to keep of a subclass's own arguments, or values to save in their place.
            ignore: Names to leave out.
        """
        saved = vars(self)["_hparams"]
        kept = {name for name in args if isinstance(name, str)}
        for values in (vars(one) if isinstance(one, Namespace) else one for one in args):
            if isinstance(values, Mapping):
                dict.update(saved, {n: plain_argument(n, value) for n, value in values.items()})
                kept.update(values)
        ignored = [ignore] if isinstance(ignore, str) else ignore or ()
        for name in list(saved):
            if name in ignored or (args and name not in kept and name not in self._fields):
                del saved[name]

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self._fields or "_passed" not in vars(self):
            super().__setattr__(name, value)
        elif name in _ONLY_IF_PASSED and self._is_of_subclass(name):
            vars(self)[name] = value
        elif not (_is_same(value, getattr(self, name)) and name in self._passed):
            before = dict(vars(self))
            try:
                vars(self).update({name: value, "_passed": self._passed | {name: value}})
                self._read_tokenizer(name == "tokenizer")
                self._check_options()
                self._apply_change(name)
            except Exception:
                vars(self).update(before)
                raise
            self._edits += 1
            if self._is_made:
                self._save_argument(name, value)

    def __copy__(self) -> Self:
        """With `hparams` of its own, since assigning to the copy changes them."""
        clone = type(self).__new__(type(self))
        saved = _Hyperparameters(vars(self)["_hparams"])
        vars(saved)["_owner"] = clone
        vars(clone).update(vars(self), _hparams=saved)
        return clone

    def _is_of_subclass(self, name: str) -> bool:
        is_defined = name in vars(self) or getattr(type(self), name) is not None
        return not self._is_made or (is_defined and name not in self._passed)

    def _record(self, arguments: dict[str, Any]) -> None:
        for name, value in arguments.items():
            if isinstance(value, str) and value == NOT_SAVED:
                raise UserError(
                    f"{name} was an object or a secret, which no checkpoint holds. Pass it again: "
                    f"load_from_checkpoint(path, {name}=...)."
                )
        # Saved, but not logged: a logger refuses a name that the model has too, such as `seed`.
        saved = _Hyperparameters({n: plain_argument(n, value) for n, value in arguments.items()})
        vars(saved)["_owner"], vars(self)["_hparams"] = self, saved

    def _configure(self, given: dict[str, Any]) -> None:
        defaults = {n: f.default for n, f in self._fields.items() if n not in _ONLY_IF_PASSED}
        vars(self).update(defaults | {n: v for n, v in given.items() if n in defaults or v})
        self._is_spelled_out = len(given) >= _SPELLED_OUT
        self._passed = {
            name: value
            for name, value in given.items()
            if not (self._is_spelled_out and _is_same(value, self._fields[name].default))
        }
        self._read_tokenizer(True)
        self._check_options()
        self.__post_init__()

    def _read_tokenizer(self, is_new: bool) -> None:
        """An object is read now, since the caller may go on to change it."""
        if is_new:
            is_object = not isinstance(self.tokenizer, str | os.PathLike | None)
            self._given_tokenizer = load_tokenizer(self.tokenizer) if is_object else None
            if is_object:
                self._save_argument("tokenizer", self.tokenizer)

    def _save_argument(self, name: str, value: object) -> None:
        if name == "tokenizer" and self._given_tokenizer:
            value = snapshot(self._given_tokenizer) or NOT_SAVED
        if name in (saved := vars(self)["_hparams"]):
            dict.__setitem__(saved, name, plain_argument(name, value))

    def _options(self) -> Options:
        """A copy of the keywords that every DataModule takes."""
        options = Options()
        for name in Options.__annotations__:
            is_passed = name in _ONLY_IF_PASSED
            setattr(options, name, self._passed.get(name) if is_passed else getattr(self, name))
        options.tokenizer = self._given_tokenizer or self.tokenizer
        return options


class _Hyperparameters(AttributeDict):
    """Assigning one of these assigns the DataModule's attribute."""

    def __setitem__(self, name: str, value: object) -> None:
        owner = vars(self).get("_owner")
        super().__setitem__(name, self.get(name))
        if owner is not None and name in owner._fields:
            setattr(owner, name, value)
            value = getattr(owner, name)
        elif owner is not None and owner._is_made and name in vars(owner):
            setattr(owner, name, value)
        super().__setitem__(name, plain_argument(name, value))

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),), vars(self)


def _is_same(value: object, other: object) -> bool:
    return isinstance(value, str | int | float | None) and value == other
