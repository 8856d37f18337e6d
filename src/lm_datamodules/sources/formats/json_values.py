"""From a parsed JSON record to its text."""

from collections.abc import Sequence

from .columns import wrong_type
from .text_file import TextFile


def text_of(file: TextFile, record: object, line: int, column: str | None = None) -> str:
    """The text column or else `column`, where a number counts as text."""
    if record is None:
        return ""
    if not isinstance(record, dict):
        raise file.error(line, 'not a JSON object. Write each record as {"text": "..."}.')
    name = file.find_column(record, line, column)
    value = record[name]
    if column is not None and type(value) in (int, float):
        return str(value)
    if not isinstance(value, str | None):
        raise file.error(line, wrong_type(name, type(value).__name__, column is not None))
    return checked(file, value or "", line)


def record_of(file: TextFile, record: object, line: int, columns: Sequence[str]) -> tuple[str, ...]:
    return tuple(text_of(file, record, line, column) for column in columns)


def checked(file: TextFile, text: str, line: int) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])[1:-1]
        raise file.error(line, f"{half} is half of a surrogate pair. Remove it.") from None
    return text
