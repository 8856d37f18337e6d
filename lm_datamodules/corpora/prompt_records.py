"""Prompts and their targets, from a list, files or a dataset, checked and spooled to disk."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..chat.layouts import HEADER_FIRST, LABELS, SETTINGS, TURNS, is_turns, label_fault
from ..errors import UserError
from ..sources.base import (
    At,
    Block,
    CutPoints,
    Part,
    Place,
    Records,
    Source,
    checked,
    even_divisions,
    in_blocks,
)
from ..sources.columns import find_column, respelled, wrong_type
from ..sources.derived import hash_falls_in, text_to_hash
from ..sources.files import TASK_BYTES, FileSource
from ..sources.formats import ROW_FORMATS, files_in, format_of, has_rows, is_packed_text, kind_of
from ..sources.paths import Names, StorageOptions, find_files, is_paths
from ..sources.text_file import TextFile, TextOptions
from ..sources.transform import Transform
from ..storage import is_url, locate
from ..tokenization import Tokenizer
from ..tokenization.base import ByteTokenizer
from ..tokens.build import Recipe
from ..tokens.encoder import Selection
from ..tokens.prepare import prepare_store
from ..tokens.record_encoder import BadRecord, Example, RecordEncoder
from ..tokens.store import Shard, TokenStore

_OF_CONVERSATIONS = (*TURNS, *SETTINGS, *LABELS, "functions", "completion")
# What a spool's notes call the number of its conversations.
CONVERSATIONS = "conversations"
_RECORDS_AT_ONCE = 512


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
    """The user's records, checked. `columns` names the prompt's field, and the target's if any."""

    data: Any
    argument: str
    columns: Sequence[str]
    encoding: str
    quoting: bool | None
    transform: Transform | None = None
    storage_options: StorageOptions = None
    label: str = "the prompts"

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
            "edition": 2,
        }

    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        return [self]

    def names(self) -> Names:
        return self._files.names() if self._files else Names([self.argument])

    def read(self) -> Iterator[Block]:
        return in_blocks(
            (one and one.prompt_text + one.target, at.file, at.line) for one, at in self.checked()
        )

    def records(self) -> Records:
        """The fields of each `Record`, or none if it was dropped."""
        return ((one._asdict() if one else {}, place) for one, place in self.checked())

    def checked(self) -> Iterator[tuple[Record | None, At]]:
        """None for a record that the transform drops."""
        for row, place in self._rows():
            if self.transform:
                row = self.transform.at(_as_dict(row, self.columns), place)
                if row is None:
                    yield None, place
                    continue
            if isinstance(row, Mapping):
                row = respelled(row, {*self.columns, *_OF_CONVERSATIONS})
                _check_label(row, self.columns, place)
            if conversation := _conversation_in(row, self.columns):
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

    def _rows(self) -> Iterator[tuple[Any, At]]:
        if self._files:
            return _in_files(self._files.files)
        rows = ({self.columns[0]: prompt} for prompt in self.data) if self._is_bare else self.data
        return (
            (row, At("0", n + 1, partial("{}, record {}".format, self.argument, n)))
            for n, row in enumerate(rows)
        )


def _check_label(row: Mapping[str, Any], columns: Sequence[str], place: Place) -> None:
    """Beside a target of another name, a label is as likely to be that of a classification."""
    if "completion" in columns[1:] and (fault := label_fault(row)):
        raise UserError(f"{place()}: {fault[0]}. {fault[1]}.")


def _conversation_in(row: Any, columns: Sequence[str]) -> dict[str, Any] | None:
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
    if is_turns([target]):
        target = [target]
    if target is not None and not isinstance(target, list | tuple):
        target = [{"role": "assistant", "content": str(target)}]
    rest = {name: row[name] for name in (*SETTINGS, *LABELS, "functions") if name in row}
    return {"messages": [*prompt, *(target or [])], **rest}


def texts_in(record: Mapping[str, Any], columns: Sequence[str], place: Place) -> tuple[str, ...]:
    """Of a file's record. Null gives "", and a number its text."""
    texts = []
    try:
        names = [find_column(column, record, place(), False) for column in columns]
    except UserError as error:
        raise UserError(f"{error} {HEADER_FIRST}.") from None
    for name in names:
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
                f"target_column=. {HEADER_FIRST}."
            )
        row = [row[column] for column in columns]
    is_pair = isinstance(row, Sequence) and not isinstance(row, str) and len(row) in (1, 2)
    if not is_pair or not all(isinstance(value, str | int | None) for value in row):
        raise UserError(f"{place()}: pass a prompt and a target as strings, in a dict or a pair.")
    record = Record(*("" if value is None else str(value) for value in row))
    if not record.prompt:
        raise UserError(f"{place()}: the prompt is empty. Fill it in, or remove the record.")
    return record


class NotingInput(Transform):
    """A transform that notes what holds its latest record out, for the spool to keep beside it."""

    def __init__(self, transform: Transform, column: str) -> None:
        self._transform, self._column = transform, column
        self.latest = ""

    def identity(self) -> object:
        return {"of": self._transform.identity(), "notes": self._column}

    def at(self, record: Any, place: Place) -> Any:
        self.latest = text_to_hash(record, self._column)
        return self._transform.at(record, place)


@dataclass
class Spool(Source, Part):
    """The records of `given` whose numbers are in `span`, as JSON in a store of bytes.

    So a transform runs once a record, and an iterable is read once, however many splits there are.
    Cache keys hold this store's checksum, which lets prompts from a list be cached too.
    """

    given: PromptRecords
    store: TokenStore
    span: range
    # With `NotingInput`: the bounds and the seed of the hashes of the inputs to keep.
    hashes: tuple[Fraction, Fraction, int] | None = None

    def __post_init__(self) -> None:
        self.label = self.given.label
        self.text_bytes = len(self.store) * len(self.span) // max(1, self.store.documents or 0)

    @classmethod
    def of(cls, given: PromptRecords, cache: Path) -> "Spool":
        encoder = _AsJson(given.transform)
        recipe = Recipe(encoder.select(given, Selection()), ByteTokenizer(), encoder)
        store = prepare_store(recipe, cache)
        return cls(given, store, range(store.documents or 0))

    def identity(self) -> object:
        identity = {"prompts": self.store.fingerprint, "span": [self.span.start, self.span.stop]}
        return {**identity, "hashes": [*map(str, self.hashes)]} if self.hashes else identity

    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        cuts = even_divisions(len(self.span), 1 + self.text_bytes // TASK_BYTES)
        return [replace(self, span=self.span[a:b]) for a, b in pairwise([0, *cuts, len(self.span)])]

    def read(self) -> Iterator[Block]:
        records = ((Record(**fields), at) for fields, at in self.records())
        return in_blocks((one.prompt_text + one.target, at.file, at.line) for one, at in records)

    def records(self) -> Records:
        is_kept = self.hashes and hash_falls_in(*self.hashes)
        for start in self.span[::_RECORDS_AT_ONCE]:
            # One part was read, so there is one shard.
            (shard,), stop = self.store.shards, min(start + _RECORDS_AT_ONCE, self.span.stop)
            for number, content in enumerate(_documents(shard, start, stop), start):
                given = (fields := json.loads(content)).pop("input", "")
                if not is_kept or is_kept(given):
                    yield fields, At("0", number + 1, partial(self._place, number))

    def _place(self, number: int) -> str:
        """Found by reading the data again, since only an error asks."""
        kept = (place for record, place in self.given.checked() if record is not None)
        return next((at() for at in islice(kept, number, None)), f"{self.label}, record {number}")


def _documents(shard: Shard, start: int, stop: int) -> list[bytes]:
    """Through maps of their own, so that what was read does not stay resident."""
    assert shard.ends is not None
    bounds = [0] * (start == 0) + shard.ends()[max(0, start - 1) : stop].tolist()
    tokens = shard.tokens()
    return [tokens[a:b].astype(np.uint8).tobytes() for a, b in pairwise(bounds)]


@dataclass
class _AsJson(RecordEncoder):
    transform: Transform | None

    def description(self) -> object:
        return "prompt records"

    def parse(self, record: dict[str, Any]) -> dict[str, Any] | None:
        if record and isinstance(self.transform, NotingInput):
            return record | {"input": self.transform.latest}
        return record or None

    def split_text(self, parsed: dict[str, Any]) -> str:
        raise NotImplementedError("A spool holds every record.")

    def encode(self, parsed: list[Any], tokenizer: Tokenizer) -> list[Example | BadRecord]:
        return [_as_example(record) for record in parsed]


def _as_example(record: dict[str, Any]) -> Example | BadRecord:
    try:
        content = json.dumps(record, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        return BadRecord("this holds half of a surrogate pair. Remove it.")
    note = None if isinstance(record["prompt"], str) else CONVERSATIONS
    return Example(np.frombuffer(content, np.uint8), np.zeros(len(content), bool), note)
