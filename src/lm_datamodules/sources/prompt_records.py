"""Prompts and their targets, from a list, files or a dataset."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import UserError
from .file_checks import is_delimited
from .formats import TextFile, TextOptions, delimited, has_rows, is_packed_text, read_records
from .paths import find_files


class Record(NamedTuple):
    prompt: str
    target: str = ""


def load_records(
    data: Any,
    argument: str,
    columns: Sequence[str],
    encoding: str,
    quoting: bool | None,
    say: Callable[[str], None],
) -> list[Record]:
    """`columns` names the prompt's field and, if there is one, the target's."""
    if (
        len(columns) == 1
        and isinstance(data, list)
        and _is_paths(data)
        and not os.path.exists(data[0])
    ):
        data = [[prompt] for prompt in data]
    if _is_paths(data):
        paths = find_files(data, argument, has_rows, is_packed_text)
        options = TextOptions(columns[0], None, encoding)
        for file in filter(
            is_delimited, (TextFile(path, options, quoting, is_own=True) for path in paths)
        ):
            for doubt in delimited.survey(file).doubts:
                say(doubt)
        rows: Iterable[Any] = (
            row
            for path in paths
            for row in read_records(path, columns, encoding, quoting)
            if any(row)
        )
    elif isinstance(data, Iterable) and not isinstance(data, Mapping):
        rows = data
    else:
        raise UserError(
            f"{argument}= got a {type(data).__name__}. Pass a list of records, a file or a dataset."
        )
    return list(_checked(rows, argument, columns))


def _is_paths(data: Any) -> bool:
    members = data if isinstance(data, Sequence) and not isinstance(data, str) else [data]
    return len(members) > 0 and all(isinstance(member, str | os.PathLike) for member in members)


def _checked(rows: Iterable[Any], argument: str, columns: Sequence[str]) -> Iterator[Record]:
    for number, row in enumerate(rows):
        place = f"{argument}, record {number}"
        if isinstance(row, Mapping):
            if missing := [column for column in columns if column not in row]:
                found = ", ".join(f'"{name}"' for name in row)
                raise UserError(
                    f'{place}: no "{missing[0]}" field (found: {found}). Pass prompt_column= and '
                    "target_column=."
                )
            row = [row[column] for column in columns]
        is_pair = isinstance(row, Sequence) and not isinstance(row, str) and len(row) in (1, 2)
        if not is_pair or not all(isinstance(value, str | int | None) for value in row):
            raise UserError(f"{place}: pass a prompt and a target as strings, in a dict or a pair.")
        record = Record(*("" if value is None else str(value) for value in row))
        if not record.prompt:
            raise UserError(f"{place}: the prompt is empty. Fill it in, or remove the record.")
        yield record
