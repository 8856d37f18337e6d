"""From a parsed JSON record to its text."""

from functools import partial
from typing import Any

from ...errors import UserError
from ..base import Place, checked
from .columns import wrong_type
from .text_file import TextFile


def text_of(file: TextFile, record: object, line: int) -> str:
    if record is None:
        return ""
    place = partial(file.place, line)
    fields = as_record(record, place)
    name = file.find_column(fields, line)
    if not isinstance(value := fields[name], str | None):
        raise file.error(line, wrong_type(name, type(value).__name__))
    return checked(value or "", place)


def as_record(value: object, place: Place) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError(
            f'{place()}: not a JSON object. Write each record as {{"text": "..."}}, or a '
            'conversation as {"messages": [...]}.'
        )
    return value
