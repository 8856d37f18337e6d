"""Finding a column by name, and taking text from an Arrow array. `place` starts each error."""

import re
from collections.abc import Iterable, Mapping, Set
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..errors import UserError
from ..reporting import printable
from .base import MAX_RECORD_BYTES

_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.null())
NUMBER = re.compile(r"[-+\d\s.,:/]*\d[-+\d\s.,:/TZe]*")
USUAL_NAMES = ("content", "body", "selftext", "document", "article", "story", "sentence", "code")
_NOT_PROSE = re.compile(r"(.*[\W_])?(id|idx|index|uuid|url|date|timestamp|label)|", re.IGNORECASE)


class _Repeated:
    """Stands for a column whose name is not its own."""

    def _refuse(self, *_: object) -> Any:
        raise UserError("several fields have the same name. Rename them")

    __str__ = __bool__ = __eq__ = _refuse


_REPEATED = _Repeated()


def spellings_of(wanted: str, names: Iterable[str]) -> list[str]:
    """The names equal to `wanted` or, failing that, equal but for case and outer spaces."""
    names = list(names)
    exact = [name for name in names if name == wanted]
    return exact or [name for name in names if name.strip().casefold() == wanted.casefold()]


def respelled(record: Mapping[str, Any], wanted: Set[str]) -> Mapping[str, Any]:
    """The record with each of the `wanted` fields under that spelling, if it has it just once."""
    if record.keys() <= wanted:
        return record
    names = [name for name in record if isinstance(name, str)]
    others = {name.strip().casefold() for name in names if name not in wanted} & wanted
    found = {name: spellings_of(name, names) for name in others}
    renamed = {alike[0]: name for name, alike in found.items() if len(alike) == 1}
    return {renamed.get(name, name): value for name, value in record.items()} if renamed else record


def fields_of(schema: pa.Schema) -> dict[str, object]:
    return fields_from(schema.names, schema.types)


def fields_from(names: Iterable[str], values: Iterable[object]) -> dict[str, object]:
    fields: dict[str, object] = {}
    for name, value in zip(names, values, strict=False):
        fields[name] = _REPEATED if name in fields else value
    return fields


def find_column(
    wanted: str, fields: Mapping[str, object], place: str, is_text_column: bool = True
) -> str:
    """`fields` has an example of each field's values, its Arrow type, or None if unknown."""
    alike = spellings_of(wanted, fields)
    if len(alike) == 1 and fields[alike[0]] is not _REPEATED:
        return alike[0]
    if len(alike) == 1:
        raise UserError(printable(f'{place}: several fields are named "{wanted}". Rename them.'))
    if is_text_column:
        fix = _advice({name: fields[name] for name in alike or fields})
    else:
        fix = "Name a field that it has"
    raise UserError(printable(f'{place}: no "{wanted}" field (found: {listed(fields)}). {fix}.'))


def listed(names: Iterable[str]) -> str:
    return ", ".join(f'"{name[:40]}"' for name in list(names)[:10]) or "none"


def _advice(fields: Mapping[str, object]) -> str:
    """Names one column only if it is the likely one, since people paste what an error says."""
    texts = [name for name in fields if _may_be_text(fields[name])]
    texts = [name for name in texts if not _NOT_PROSE.fullmatch(name.strip())]
    likely = [name for name in texts if name.strip().lower() in USUAL_NAMES] or texts
    if len(likely) == 1:
        return f'Pass text_column="{likely[0][:200]}"'
    if likely:
        return f"Pass text_column= the one that holds the text, of {listed(likely)}"
    return "None of them seems to hold text. Add a field of strings, and name it in text_column="


def _may_be_text(example: object) -> bool:
    if isinstance(example, pa.DataType):
        return _value_type(example) in _TEXT_TYPES and example != pa.null()
    if isinstance(example, str):
        return not NUMBER.fullmatch(example[:100]) and not example.startswith(("['", '["'))
    return example is None


def texts_of(array: pa.Array, column: str, place: str) -> list[str]:
    """Null gives ""."""
    if array.null_count < len(array):
        check_is_text(array.type, column, place)
    return [text or "" for text in values_of(array, column, place)]


class _Struct(dict[str, Any]):
    def __missing__(self, key: str) -> None:
        return None


def without_nulls(value: Any) -> Any:
    """A table gives each nested object the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return _Struct({key: without_nulls(one) for key, one in value.items() if one is not None})
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def values_of(array: pa.Array, column: str, place: str) -> list[Any]:
    if array.nbytes > MAX_RECORD_BYTES and _value_type(array.type) in _TEXT_TYPES:
        longest = pc.max(pc.binary_length(array.cast(pa.large_string()))).as_py()
        if (longest or 0) > MAX_RECORD_BYTES:
            raise UserError(printable(f"{place}: {row_too_long(column)}"))
    try:
        values = list(array.to_pylist())
        return list(map(without_nulls, values)) if pa.types.is_nested(array.type) else values
    except UnicodeError:
        raise UserError(
            printable(f'{place}: "{column}" holds bytes that are not UTF-8. Write it again.')
        ) from None


def row_too_long(column: str) -> str:
    return (
        f'a row of "{column}" is longer than the limit of {MAX_RECORD_BYTES // 2**20} MiB. Split '
        "it, or save it as a plain text file of its own, which may be of any size."
    )


def check_is_text(kind: pa.DataType, column: str, place: str) -> None:
    if _value_type(kind) not in _TEXT_TYPES:
        raise UserError(printable(f"{place}: {wrong_type(column, kind)}"))


def _value_type(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def wrong_type(column: str, kind: object, fix: str = "Pass a text_column= of strings") -> str:
    return f'"{column}" is of type {kind}. {fix}.'
