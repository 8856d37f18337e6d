"""Records that each become one document with a loss mask, such as conversations."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError
from ..sources.base import CutPoints, Part, PartOfParts, Place, Source
from ..sources.derived import hash_falls_in, text_to_hash
from ..sources.transform import Transform
from ..tokenization import Tokenizer
from .shard import BAD

_RECORDS_AT_ONCE = 512
_FATES = {
    "cut": "cut to fit",
    "too long": "dropped as too long",
    "no label": "dropped with nothing to train on",
    "no reasoning": "without their reasoning, which the chat template leaves out",
    BAD: "skipped as bad",
}


def fates_of(notes: Mapping[str, int]) -> list[str]:
    """What became of the records that were not kept as they are, in words."""
    return [f"{notes[note]:,} {fate}" for note, fate in _FATES.items() if notes.get(note)]


class BadRecord(ValueError):
    """A record that cannot be used. The message says why, and its file and row are added."""


class Example(NamedTuple):
    """With no ids, the record is left out. `note` is what to count it as, such as "cut"."""

    ids: NDArray[Any]
    is_target: NDArray[np.bool_]
    note: str | None = None
    # What else to count it as.
    remark: str | None = None


class RecordEncoder(ABC):
    """It is sent to an executor's workers, and knows nothing of where records come from."""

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


class Examples(NamedTuple):
    kept: list[Example]
    skipped: int
    filtered: int
    notes: Counter[str]


@dataclass
class Labelled(Source):
    """The records of `source` whose hash falls in `[low, high)`, for `encoder`."""

    source: Source
    encoder: RecordEncoder
    transform: Transform | None = None
    skips_bad: bool = False
    low: Fraction = Fraction(0)
    high: Fraction = Fraction(1)
    seed: int = 0
    # Whether a record is hashed before `transform`, which then sees only those that are kept.
    hashes_input: bool = False

    def __post_init__(self) -> None:
        self.source = self.source.whole()
        self.label, self.share = self.source.label, float(self.high - self.low)

    def identity(self) -> object:
        return (records := self.source.identity()) and {
            "records": records,
            "encoder": self.encoder.description(),
            "transform": self.transform and self.transform.identity(),
            "skips_bad": self.skips_bad,
            "hashes": self.share < 1 and [str(self.low), str(self.high), self.seed],
            **({"hashes_input": True} if self.hashes_input else {}),
        }

    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        # Without the source, which may be large.
        settings = replace(self, source=_NOWHERE)
        return [LabelledPart([part], settings) for part in self.source.parts()]


@dataclass
class LabelledPart(PartOfParts):
    of: Labelled

    def examples(self, tokenizer: Tokenizer) -> Iterator[Examples]:
        of, batch = self.of, _Batch()
        is_kept = hash_falls_in(of.low, of.high, of.seed)
        # Records that belong to no split are counted by the first.
        counts = int(of.low == 0 or of.hashes_input)
        keeps_all = of.share == 1 or of.hashes_input
        for record, place in self.parts[0].records():
            if of.hashes_input and not is_kept(self._input_text(record)):
                continue
            if of.transform and (record := of.transform.at(record, place)) is None:
                batch.filtered += counts
                continue
            try:
                parsed = of.encoder.parse(record)
            except BadRecord as error:
                self._refuse(error, place)
                batch.notes[BAD] += counts
                continue
            batch.skipped += counts * (parsed is None)
            if parsed is not None and (keeps_all or is_kept(of.encoder.split_text(parsed))):
                batch.records.append((parsed, place))
                if len(batch.records) == _RECORDS_AT_ONCE:
                    yield self._encoded(batch, tokenizer)
                    batch = _Batch()
        yield self._encoded(batch, tokenizer)

    def _input_text(self, record: Any) -> str:
        """The same as with no transform, for a record that could do without one."""
        with suppress(BadRecord):
            if (parsed := self.of.encoder.parse(record)) is not None:
                record = self.of.encoder.split_text(parsed)
        return text_to_hash(record, "prompt")

    def _encoded(self, batch: "_Batch", tokenizer: Tokenizer) -> Examples:
        parsed, kept = [one for one, _ in batch.records], []
        results = self.of.encoder.encode(parsed, tokenizer) if parsed else []
        for result, (_, place) in zip(results, batch.records, strict=True):
            if isinstance(result, BadRecord):
                self._refuse(result, place)
                batch.notes[BAD] += 1
                continue
            batch.notes.update(filter(None, [result.note, result.remark]))
            kept += [result] * bool(len(result.ids))
        return Examples(kept, batch.skipped, batch.filtered, batch.notes)

    def _refuse(self, error: BadRecord, place: Place) -> None:
        if not self.of.skips_bad:
            raise UserError(f"{place()}: {error}") from error


class _Batch:
    def __init__(self) -> None:
        self.records: list[tuple[Any, Place]] = []
        self.skipped = self.filtered = 0
        self.notes: Counter[str] = Counter()


class _Nowhere(Source):
    label = ""

    def identity(self) -> None:
        return None

    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        return []


_NOWHERE = _Nowhere()
