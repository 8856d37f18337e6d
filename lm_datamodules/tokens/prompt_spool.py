"""Checked prompt records, written to disk once and then read by their number.

So a transform runs once a record, and an iterable is read once, however many splits there are.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..sources.base import Block, CutPoints, Part, Place, Records, Source, even_divisions, in_blocks
from ..sources.derived import hash_falls_in, text_to_hash
from ..sources.files import TASK_BYTES
from ..sources.prompt_records import PromptRecords, Record
from ..sources.transform import Transform
from ..tokenization import Tokenizer
from ..tokenization.characters import ByteTokenizer
from .builder import prepare_store
from .labelled import BadRecord, Example, Labelled, RecordEncoder
from .recipe import Recipe
from .shard import Shard
from .token_store import TokenStore

CONVERSATIONS = "conversations"
_RECORDS_AT_ONCE = 512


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
    """The records of `given` whose numbers are in `span`. Each is JSON in a store of bytes."""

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
        source = Labelled(given, _AsJson(given.transform))
        store = prepare_store(Recipe(source, ByteTokenizer()), cache)
        return cls(given, store, range(store.documents or 0))

    def identity(self) -> object:
        identity = {"prompts": self.store.fingerprint, "span": [self.span.start, self.span.stop]}
        return {**identity, "hashes": [*map(str, self.hashes)]} if self.hashes else identity

    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        cuts = even_divisions(len(self.span), 1 + self.text_bytes // TASK_BYTES)
        return [replace(self, span=self.span[a:b]) for a, b in pairwise([0, *cuts, len(self.span)])]

    def read(self) -> Iterator[Block]:
        records = (Record(**fields) for fields, _ in self.records())
        return in_blocks(record.prompt_text + record.target for record in records)

    def records(self) -> Records:
        is_kept = self.hashes and hash_falls_in(*self.hashes)
        for start in self.span[::_RECORDS_AT_ONCE]:
            # One part was read, so there is one shard.
            (shard,), stop = self.store.shards, min(start + _RECORDS_AT_ONCE, self.span.stop)
            for number, content in enumerate(_documents(shard, start, stop), start):
                given = (fields := json.loads(content)).pop("input", "")
                if not is_kept or is_kept(given):
                    yield fields, partial(self._place, number)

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
