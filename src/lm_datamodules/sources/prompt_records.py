"""Prompts and their targets, from a list, files or a dataset."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError
from ..storage.urls import is_url, without_secrets
from .base import Place, Records, checked
from .file_checks import is_delimited
from .formats import TextFile, TextOptions, delimited, has_rows, is_packed_text
from .formats.columns import find_column, wrong_type
from .formats.kinds import ROW_FORMATS, leaves_of
from .paths import find_anywhere
from .remote import StorageOptions
from .transform import Transform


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
    transform: Transform | None = None,
    storage_options: StorageOptions = None,
) -> list[Record]:
    """`columns` names the prompt's field and, if there is one, the target's."""
    if (
        len(columns) == 1
        and isinstance(data, list)
        and _is_paths(data)
        and not os.path.exists(data[0])
        and not (is_url(data[0]) and has_rows(Path(without_secrets(data[0]))))
    ):
        data = [{columns[0]: prompt} for prompt in data]
    if _is_paths(data):
        paths = find_anywhere(data, argument, has_rows, is_packed_text, storage_options)
        options = TextOptions(columns[0], None, encoding)
        files = [TextFile(path, options, quoting, is_own=True) for path in paths]
        for file in filter(is_delimited, files):
            for doubt in delimited.survey(file).doubts:
                say(doubt)
        rows: Iterable[tuple[Any, Place]] = _in_files(files, needs_prompt=transform is None)
        if transform is None:
            rows = ((pair, at) for row, at in rows if any(pair := texts_in(row, columns, at)))
    elif isinstance(data, Iterable) and not isinstance(data, Mapping):
        rows = ((row, partial("{}, record {}".format, argument, n)) for n, row in enumerate(data))
    else:
        raise UserError(
            f"{argument}= got a {type(data).__name__}. Pass a list of records, a file or a dataset."
        )
    if transform is None:
        return [_checked(row, place(), columns) for row, place in rows]
    results = [(transform.at(_as_dict(row, columns), place), place()) for row, place in rows]
    kept = [_checked(row, place, columns) for row, place in results if row is not None]
    if results and not kept:
        raise UserError(f"transform= dropped every record of {argument}=. Have it keep some.")
    if dropped := len(results) - len(kept):
        say(f"dropped {dropped:,} of the {len(results):,} records of {argument}= by transform=.")
    return kept


def texts_in(record: Mapping[str, Any], columns: Sequence[str], place: Place) -> tuple[str, ...]:
    """Of a file's record. Null gives "", and a number its text."""
    texts = []
    for name in (find_column(column, record, place(), False) for column in columns):
        if type(value := record[name]) not in (str, int, float, Decimal, type(None)):
            problem = wrong_type(name, type(value).__name__, "Name a field of strings")
            raise UserError(f"{place()}: {problem}")
        texts.append("" if value is None else checked(str(value), place))
    return tuple(texts)


def _in_files(files: list[TextFile], needs_prompt: bool) -> Records:
    for file, kind in (leaf for given in files for leaf in leaves_of(given)):
        if kind not in ROW_FORMATS:
            fix = "Pass JSONL, JSON, CSV, TSV, Parquet or Arrow."
            raise file.error(None, f"this has no columns. {fix}")
        if needs_prompt and is_delimited(file):
            delimited.check_header(file)
        yield from ROW_FORMATS[kind].records(file, 0, None)


def _as_dict(row: Any, columns: Sequence[str]) -> Any:
    """A copy, so that a transform which edits its record leaves the user's data alone."""
    if isinstance(row, list | tuple):
        return dict(zip(columns, row, strict=False))
    return dict(row) if isinstance(row, Mapping) else row


def _is_paths(data: Any) -> bool:
    members = data if isinstance(data, Sequence) and not isinstance(data, str) else [data]
    return len(members) > 0 and all(isinstance(member, str | os.PathLike) for member in members)


def _checked(row: Any, place: str, columns: Sequence[str]) -> Record:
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
    return record
