"""Errors that the user can fix. The command line shows these without a traceback."""

from collections.abc import Collection
from numbers import Integral

from .terminal import printable_lines


class UserError(ValueError):
    """Bad input. The message names the file or argument, and the fix."""

    def __str__(self) -> str:
        return printable_lines(super().__str__())


class MissingFileError(UserError, FileNotFoundError):
    """A path that names nothing."""


def whole_number(name: str, value: object, minimum: int = 1) -> int:
    """`value` as an int. A float such as 1e9 passes, since people write token counts that way."""
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if is_whole and not isinstance(value, bool) and (number := int(value)) >= minimum:  # type: ignore[call-overload]
        return int(number)
    raise UserError(f"{name}={value!r} is not valid. Pass a whole number of at least {minimum}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        known = ", ".join(f'"{choice}"' for choice in choices)
        raise UserError(f"{name}={value!r} is not known. Pass one of {known}.")


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def check_flags(owner: object, *names: str) -> None:
    """The text "false" would count as true."""
    for name in names:
        if not isinstance(value := getattr(owner, name), bool):
            raise UserError(f"{name}={value!r} is not valid. Pass True or False.")


def check_texts(owner: object, *names: str) -> None:
    for name in names:
        if not isinstance(value := getattr(owner, name), str | None):
            raise UserError(f"{name}={value!r} is not valid. Pass a string.")
