"""Prompts and their targets, from a list, files or a dataset."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

from ..errors import UserError
from ..storage import is_url, locate
from .base import Block, CutPoints, Part, Place, Records, Source, checked, in_blocks
from .columns import find_column, respelled, wrong_type
from .files import FileSource
from .formats import ROW_FORMATS, files_in, format_of, has_rows, is_packed_text, kind_of
from .paths import StorageOptions, find_files, is_paths
from .text_file import TextFile, TextOptions
from .transform import Transform
from .turns import LABELS, SETTINGS, TURNS, is_turns, label_fault

_OF_CONVERSATIONS = (*TURNS, *SETTINGS, *LABELS, "functions", "completion")


class Record(NamedTuple):
    # Text, or the record of a conversation, which then holds its own answer.
    prompt: str | dict[str, Any]
    target: str = ""

    @property
    def prompt_text(self) -> str:
        is_text = isinstance(self.prompt, str)
        return str(self.prompt) if is_text else json.dumps(self.prompt, ensure_ascii=False)


@dataclass
class PromptRecords(Source, Part):
    """`columns` names the prompt's field and, if there is one, the target's."""

    data: Any
    argument: str
    columns: Sequence[str]
    encoding: str
    quoting: bool | None
    transform: Transform | None = None
    storage_options: StorageOptions = None
    label: str = "the prompts"
    edition: int = 2

    def __post_init__(self) -> None:
        data, self._files = self.data, None
        self._is_bare = (
            len(self.columns) == 1
            and isinstance(data, list)
            and is_paths(data)
            and not os.path.exists(data[0])
            and not (is_url(data[0]) and has_rows(locate(data[0])))
        )
        if is_paths(data) and not self._is_bare:
            found = find_files(
                data, self.argument, has_rows, is_packed_text, options=self.storage_options
            )
            options = TextOptions(self.columns[0], None, self.encoding)
            self._files = FileSource(found, options, self.quoting)
        elif not isinstance(data, Iterable) or isinstance(data, Mapping):
            raise UserError(
                f"{self.argument}= got a {type(data).__name__}. Pass a list of records, a file or "
                "a dataset."
            )

    def identity(self) -> object:
        return self._files and {
            "files": self._files.identity(),
            "columns": self.columns,
            "quoting": self.quoting,
            "transform": self.transform and self.transform.identity(),
            **({"edition": self.edition} if self.edition > 1 else {}),
        }

    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        return [self]

    def read(self) -> Iterator[Block]:
        return in_blocks(one and one.prompt_text + one.target for one, _ in self.checked())

    def records(self) -> Records:
        """The fields of each `Record`, or none if it was dropped."""
        return ((one._asdict() if one else {}, place) for one, place in self.checked())

    def checked(self) -> Iterator[tuple[Record | None, Place]]:
        """None for a record that the transform drops."""
        for row, place in self._rows():
            if self.transform:
                row = self.transform.at(_as_dict(row, self.columns), place)
                if row is None:
                    yield None, place
                    continue
            if self.edition > 1 and isinstance(row, Mapping):
                row = respelled(row, {*self.columns, *_OF_CONVERSATIONS})
                _check_label(row, self.columns, place)
            if conversation := _conversation_in(row, self.columns, self.edition):
                yield Record(conversation), place
            elif self.transform or not self._files:
                yield _checked(row, place, self.columns), place
            elif any(pair := texts_in(row, self.columns, place)):
                yield _checked(pair, place, self.columns), place

    def report(self, kept: int, dropped: int, say: Callable[[str], None]) -> None:
        name = f"{self.argument}="
        if dropped and not kept:
            raise UserError(f"transform= dropped every record of {name}. Have it keep some.")
        if not kept:
            raise UserError(f"{name} holds no records. Pass at least one prompt.")
        if dropped:
            say(f"dropped {dropped:,} of the {kept + dropped:,} records of {name} by transform=.")

    def _rows(self) -> Iterator[tuple[Any, Place]]:
        if self._files:
            return _in_files(self._files.files)
        rows = ({self.columns[0]: prompt} for prompt in self.data) if self._is_bare else self.data
        return (
            (row, partial("{}, record {}".format, self.argument, n)) for n, row in enumerate(rows)
        )


def _check_label(row: Mapping[str, Any], columns: Sequence[str], place: Place) -> None:
    """Beside a target of another name, a label is as likely to be that of a classification."""
    if "completion" in columns[1:] and (fault := label_fault(row)):
        raise UserError(f"{place()}: {fault[0]}. {fault[1]}.")


def _conversation_in(row: Any, columns: Sequence[str], edition: int) -> dict[str, Any] | None:
    """As a record that `parse_conversation` takes."""
    if isinstance(row, list | tuple):
        if is_turns(row):
            return {"messages": row}
        row = _as_dict(row, columns) if len(row) <= 2 else None
    if not isinstance(row, Mapping):
        return None
    if (prompt := row.get(columns[0])) is None:
        return dict(row) if any(is_turns(row.get(name)) for name in TURNS) else None
    if not is_turns(prompt):
        return None
    target = row.get(columns[1], row.get("completion")) if len(columns) > 1 else None
    if edition > 1 and is_turns([target]):
        target = [target]
    if target is not None and not isinstance(target, list | tuple):
        target = [{"role": "assistant", "content": str(target)}]
    names = (*SETTINGS, *LABELS, "functions") if edition > 1 else SETTINGS
    rest = {name: row[name] for name in names if name in row}
    return {"messages": [*prompt, *(target or [])], **rest}


def texts_in(record: Mapping[str, Any], columns: Sequence[str], place: Place) -> tuple[str, ...]:
    """Of a file's record. Null gives "", and a number its text."""
    texts = []
    for name in (find_column(column, record, place(), False) for column in columns):
        if type(value := record[name]) not in (str, int, float, Decimal, type(None)):
            problem = wrong_type(name, type(value).__name__, "Name a field of strings")
            raise UserError(f"{place()}: {problem}")
        texts.append("" if value is None else checked(str(value), place))
    return tuple(texts)


def _in_files(files: list[TextFile]) -> Records:
    for file in (leaf for given in files for leaf in files_in(given)):
        if kind_of(file) not in ROW_FORMATS:
            fix = "Pass JSONL, JSON, CSV, TSV, Parquet or Arrow."
            raise file.error(None, f"this has no columns. {fix}")
        yield from format_of(file).records(file, 0, None)


def _as_dict(row: Any, columns: Sequence[str]) -> Any:
    """A copy, so that a transform which edits its record leaves the user's data alone."""
    if isinstance(row, list | tuple):
        return dict(zip(columns, row, strict=False))
    return dict(row) if isinstance(row, Mapping) else row


def _checked(row: Any, place: Place, columns: Sequence[str]) -> Record:
    if isinstance(row, Mapping):
        if missing := [column for column in columns if column not in row]:
            found = ", ".join(f'"{name}"' for name in row)
            raise UserError(
                f'{place()}: no "{missing[0]}" field (found: {found}). Pass prompt_column= and '
                "target_column=."
            )
        row = [row[column] for column in columns]
    is_pair = isinstance(row, Sequence) and not isinstance(row, str) and len(row) in (1, 2)
    if not is_pair or not all(isinstance(value, str | int | None) for value in row):
        raise UserError(f"{place()}: pass a prompt and a target as strings, in a dict or a pair.")
    record = Record(*("" if value is None else str(value) for value in row))
    if not record.prompt:
        raise UserError(f"{place()}: the prompt is empty. Fill it in, or remove the record.")
    return record
