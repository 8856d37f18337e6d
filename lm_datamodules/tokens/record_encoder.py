"""The encoder of records that each become one document with a loss mask, such as conversations."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError
from ..sources.base import At, CutPoints, DerivedSource, Part, PartOfParts, Place, Source
from ..sources.derived import hash_falls_in, text_to_hash
from ..tokenization import Tokenizer
from .encoder import Encoder, Selection, Tokens, dtype_for
from .store import BAD

_RECORDS_AT_ONCE = 512
_DROP_REASONS = {
    "cut": "cut to fit",
    "too long": "dropped as too long",
    "no label": "dropped with nothing to train on",
    "no reasoning": "without their reasoning, which the chat template leaves out",
    BAD: "skipped as bad",
}


def drop_counts(notes: Mapping[str, int]) -> list[str]:
    """How many records were cut or left out for each reason, in words."""
    return [
        f"{notes[note]:,} {reason}" for note, reason in _DROP_REASONS.items() if notes.get(note)
    ]


class BadRecord(ValueError):
    """A record that cannot be used. The message says why, and its file and row are added."""


class Example(NamedTuple):
    """A record's tokens, or none if it is left out. `note` is what to count it as."""

    ids: NDArray[Any]
    is_target: NDArray[np.bool_]
    note: str | None = None
    # What else to count it as.
    remark: str | None = None


class RecordEncoder(Encoder):
    """A subclass parses and encodes single records. No record is ever divided."""

    # Whether a bad record is counted and left out, and not an error.
    skips_bad: bool = False

    @abstractmethod
    def description(self) -> object:
        """JSON of all that decides the ids and masks, the tokenizer aside, for the cache key."""

    @abstractmethod
    def parse(self, record: Any) -> Any:
        """What `encode` takes, or None for a blank record. It may raise `BadRecord`."""

    @abstractmethod
    def split_text(self, parsed: Any) -> str:
        """Records that agree in this are never held out apart."""

    @abstractmethod
    def encode(self, parsed: list[Any], tokenizer: Tokenizer) -> list[Example | BadRecord]: ...

    def select(self, source: Source, selection: Selection) -> Source:
        return _Selected(source.whole(), self, selection)

    def batches(
        self, part: Part, tokenizer: Tokenizer, reads_ahead: bool
    ) -> Generator[Tokens, None, None]:
        assert isinstance(part, _SelectedPart)
        dropped: Counter[str] = Counter()
        records = self._parsed(part, dropped)
        while True:
            batch = list(islice(records, _RECORDS_AT_ONCE))
            yield self._encode_batch(batch, dropped, tokenizer)
            dropped.clear()
            if len(batch) < _RECORDS_AT_ONCE:
                return

    def _parsed(self, part: "_SelectedPart", dropped: Counter[str]) -> Iterator[tuple[Any, At]]:
        """The selected records, parsed. `dropped` counts the blank, filtered and bad ones."""
        selection = part.selection
        is_kept = hash_falls_in(selection.low, selection.high, selection.seed)
        # Records that belong to no split are counted by the first.
        count = int(selection.low == 0 or selection.hashes_input)
        keeps_all = selection.is_whole or selection.hashes_input
        for record, place in part.parts[0].records():
            if selection.hashes_input and not is_kept(self._input_text(record)):
                continue
            if selection.transform and (record := selection.transform.at(record, place)) is None:
                dropped["filtered"] += count
                continue
            try:
                parsed = self.parse(record)
            except BadRecord as error:
                self._refuse(error, place)
                dropped[BAD] += count
                continue
            if parsed is None:
                dropped["blank"] += count
            elif keeps_all or is_kept(self.split_text(parsed)):
                yield parsed, place

    def _input_text(self, record: Any) -> str:
        """What is hashed: the same as with no transform, for a record that could do without."""
        with suppress(BadRecord):
            if (parsed := self.parse(record)) is not None:
                record = self.split_text(parsed)
        return text_to_hash(record, "prompt")

    def _encode_batch(
        self, batch: list[tuple[Any, At]], dropped: Counter[str], tokenizer: Tokenizer
    ) -> Tokens:
        kept, origins, notes = [], [], dropped.copy()
        results = self.encode([parsed for parsed, _ in batch], tokenizer) if batch else []
        for result, (_, place) in zip(results, batch, strict=True):
            if isinstance(result, BadRecord):
                self._refuse(result, place)
                notes[BAD] += 1
                continue
            notes.update(filter(None, [result.note, result.remark]))
            if len(result.ids):
                kept.append(result)
                origins.append((place.file, [place.line]))
        ids = np.concatenate([np.empty(0, np.uint32), *(one.ids for one in kept)])
        return Tokens(
            ids.astype(dtype_for(tokenizer)),
            ends=np.cumsum([len(one.ids) for one in kept], dtype=np.int64),
            mask=np.concatenate([np.empty(0, bool), *(one.is_target for one in kept)]),
            skipped=np.zeros(notes.pop("blank", 0), np.int64),
            filtered=np.zeros(notes.pop("filtered", 0), np.int64),
            characters=4 * len(ids),  # roughly
            notes=notes,
            origins=origins,
        )

    def _refuse(self, error: BadRecord, place: Place) -> None:
        if not self.skips_bad:
            raise UserError(f"{place()}: {error}") from error


@dataclass
class _Selected(DerivedSource):
    """The encoder applies the selection, since a record's hash is that of its parsed form."""

    source: Source
    encoder: RecordEncoder
    selection: Selection

    def __post_init__(self) -> None:
        self.label, self.share = self.source.label, float(self.selection.high - self.selection.low)

    def identity(self) -> object:
        selection = self.selection
        hashes = [str(selection.low), str(selection.high), selection.seed]
        return (records := self.source.identity()) and {
            "records": records,
            "encoder": self.encoder.description(),
            "transform": selection.transform and selection.transform.identity(),
            "skips_bad": self.encoder.skips_bad,
            "hashes": not selection.is_whole and hashes,
            **({"hashes_input": True} if selection.hashes_input else {}),
        }

    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        return [_SelectedPart([part], self.selection) for part in self.source.parts()]


@dataclass
class _SelectedPart(PartOfParts):
    selection: Selection
    # A transform and a chat template are the user's code.
    reads_only_files = False
