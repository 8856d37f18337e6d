"""Finding a column by name, and taking text from an Arrow array. `place` starts each error."""

from collections.abc import Iterable

import pyarrow as pa

from ...errors import UserError
from ...reporting import printable

_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.null())


def spellings_of(wanted: str, names: Iterable[str]) -> list[str]:
    """The names equal to `wanted` or, failing that, equal but for case and outer spaces."""
    names = list(names)
    exact = [name for name in names if name == wanted]
    return exact or [name for name in names if name.strip().casefold() == wanted.casefold()]


def find_column(wanted: str, names: Iterable[str], place: str, is_text_column: bool = True) -> str:
    names = list(names)
    alike = spellings_of(wanted, names)
    if len(alike) == 1:
        return alike[0]
    if wanted in alike:
        raise UserError(printable(f'{place}: several fields are named "{wanted}". Rename them.'))
    found = ", ".join(f'"{name[:40]}"' for name in names[:10]) or "none"
    guess = next(iter(alike or names), "...")[:40]
    fix = f'Pass text_column="{guess}"' if is_text_column else "Name a field that it has"
    raise UserError(printable(f'{place}: no "{wanted}" field (found: {found}). {fix}.'))


def texts_of(array: pa.Array, column: str, place: str, numbers: bool = False) -> list[str]:
    """Null gives "". With `numbers`, a number gives its text."""
    kind = _value_type(array.type)
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    if numbers and is_number:
        return ["" if value is None else str(value) for value in array.to_pylist()]
    if array.null_count < len(array):
        check_is_text(kind, column, place, numbers)
    try:
        return [text or "" for text in array.to_pylist()]
    except UnicodeError:
        raise UserError(
            printable(f'{place}: "{column}" holds bytes that are not UTF-8. Write it again.')
        ) from None


def check_is_text(kind: pa.DataType, column: str, place: str, numbers: bool = False) -> None:
    if _value_type(kind) not in _TEXT_TYPES:
        raise UserError(printable(f"{place}: {wrong_type(column, kind, numbers)}"))


def _value_type(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def wrong_type(column: str, kind: object, numbers: bool) -> str:
    fix = "Name a field of strings" if numbers else "Pass a text_column= of strings"
    return f'"{column}" is of type {kind}. {fix}.'
