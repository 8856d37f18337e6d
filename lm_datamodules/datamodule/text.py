"""From a DataModule's keywords and its `documents` method to a corpus."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from ..errors import UserError
from ..sources.base import Source
from ..sources.iterables import IterableSource
from ..tokens.corpus import Corpus
from ..tokens.tokenized import Settings, TokenizedCorpus
from .options import Options

DEFAULT_EVAL_TOKENS = 10_000_000


def settings_of(options: Options, needs_bos: bool, edition: int) -> Settings:
    values: dict[str, Any] = vars(options) | {
        "held_out_tokens": DEFAULT_EVAL_TOKENS,
        "longest_record": options.seq_len + (options.batch_format == "xy"),
        "needs_bos": needs_bos,
        "edition": edition,
        "transform_key": vars(options).get("transform_key", options.cache_key),
    }
    return Settings(**{field.name: values[field.name] for field in fields(Settings)})


@dataclass
class Documents(Corpus):
    """What a DataModule's `documents` yields, in place of the corpus `beneath`, if it has one."""

    kind: type
    documents: Callable[[str], Iterable[str]]
    version: str | None
    beneath: Corpus | None
    splits: tuple[str, ...]

    def _sources(self, job: TokenizedCorpus) -> Mapping[str, Source]:
        if self.beneath and type(self.beneath)._origins is not Corpus._origins:
            raise UserError(
                f"{self.kind.__name__} overrides documents(), but its data is not documents of "
                "text. Subclass LMDataModule instead."
            )
        replaced, sources = self.beneath._sources(job) if self.beneath else {}, {}
        for split in replaced or self.splits:
            key = [self.kind.__qualname__, self.version, split]
            key += [replaced[split].identity()] if replaced else []  # type: ignore[list-item]
            label = f"{self.kind.__name__} {split}"
            read = partial(self.documents, split)
            sources[split] = IterableSource(read, None if None in key else key, label)
        return sources

    def _cuts_tokens(self, split_by: str | None) -> bool:
        return (self.beneath or Corpus())._cuts_tokens(split_by)
