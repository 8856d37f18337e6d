"""A corpus of records that each become one whole document with a loss mask."""

from abc import abstractmethod
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from ..errors import UserError
from . import Recipe, TokenStore
from .corpus import Corpus
from .labelled import Labelled, RecordEncoder, fates_of
from .splits import Portion
from .tokenized import TokenizedCorpus


def records_in(store: TokenStore, portion: Portion) -> TokenStore:
    """The share of the store's records that `portion` takes by position."""
    if portion.is_whole or not len(store):
        return store
    bounds = np.concatenate([[0], *store.document_ends()])
    first, stop = portion.bounds(len(bounds) - 1)
    return store.view(int(bounds[first]), int(bounds[stop]))


class LabelledCorpus(Corpus):
    """A subclass gives `_sources` of records, and their `_encoder`. No record is ever divided."""

    _skips_bad = False

    @abstractmethod
    def _encoder(self, job: TokenizedCorpus) -> RecordEncoder: ...

    def _origins(self, job: TokenizedCorpus) -> Mapping[str, Labelled]:
        sources, encoder = self._sources(job), self._encoder(job)
        return {
            split: Labelled(source, encoder, job.transform, self._skips_bad)
            for split, source in sources.items()
        }

    def _tokens(
        self, job: TokenizedCorpus, portion: Portion, limit: int | None, executor: Executor | None
    ) -> TokenStore:
        source = job.origins[portion.origin]
        by_position = not portion.is_whole and job.settings.split_by == "position"
        if not portion.is_whole and not by_position:
            seed = job.settings.split_seed
            source = replace(source, low=portion.low, high=portion.high, seed=seed)
            source.hashes_input = bool(job.transform) and job.settings.edition > 1
        # One token more tells whether the last record is whole.
        most = None if limit is None or by_position else limit + 1
        store = job.build(Recipe(source, job.tokenizer, limit=most), executor)
        if store.filtered and not len(store):
            raise UserError(f"transform= dropped every record of {store.label}. Have it keep some.")
        is_needed = portion.low == 0 or job.settings.edition > 1
        if not len(store) and is_needed and (fates := fates_of(store.notes)):
            raise UserError(
                f"No record of {store.label} can be used ({'; '.join(fates)}). Raise seq_len if "
                'they are too long. With on_bad_record="error", a bad one says what is wrong.'
            )
        if by_position:
            store = records_in(store, portion)
        if limit is not None and len(store) > limit:
            if not (stop := store.document_at(limit)[0]):
                raise UserError(
                    f"The first record of {store.label} is over the limit of {limit:,} tokens. "
                    "Raise max_train_tokens= or max_eval_tokens=."
                )
            store = store.view(0, stop)
        return store

    def _cuts_tokens(self, split_by: str | None) -> bool:
        return False

    def _eval_tokens(self, for_held_out: int | None) -> None:
        return None
