"""A DataModule's split as a slice."""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

from ...cache import digest_of
from ...errors import UserError
from ...loading.dataset import RowDataset
from ...loading.mixture import mixture_of
from ...tokenization import Tokenizer
from ...tokens import TokenStore
from .base import Cut, Prepared, Request
from .documents import Documents, Piece
from .stream import Stream
from .texts import Origin, Text, open_given


@dataclass(frozen=True)
class SplitStream(Stream):
    """The split's own tokens, document markers included, whatever its chunking.

    A mixture's sources follow one another, but for those of weight 0.
    """

    # The tokens are ready made, so there are no rows to read.
    text: Text = field(default=partial(open_given, ()), init=False)
    data: Any = None
    split: str = "val"

    def prepare(self, tokenizer: Tokenizer, cache: Path) -> Prepared:
        kind = type(self.data).__name__
        stores = self._stores()
        if not stores or any(store.has_loss_mask for store in stores):
            raise UserError(
                f'Slice "{self.name}": {kind} has no {self.split} split that is one stream of '
                "unmasked tokens. Pass data= a DataModule of text or token files, or use path=."
            )
        # Token files may have none.
        own = getattr(self.data, "_tokenizer", None)
        if own is not None and own.digest != tokenizer.digest:
            raise UserError(
                f'Slice "{self.name}": {kind} uses the tokenizer {own.name}, not '
                f"{tokenizer.name}. Give both the model's tokenizer."
            )
        store = stores[0] if len(stores) == 1 else _joined(stores, tokenizer)
        return Prepared(store, Origin(f"{kind} {self.split}: {store.label}"))

    def cut(self, prepared: Prepared, tokenizer: Tokenizer, request: Request) -> Cut:
        if request.max_windows and len(stores := self._stores()) > 1:
            # The first windows alone would all be the first source's.
            step = request.stride or request.seq_len
            wanted = request.seq_len + (request.max_windows - 1) * step
            prepared = replace(prepared, store=_joined(stores, tokenizer, wanted))
        return super().cut(prepared, tokenizer, request)

    def placed(self, prepared: Prepared, lead: int, count: int) -> Documents:
        shards = prepared.store.document_ends() if prepared.store.has_documents else ()
        ends = (int(end) for shard in shards for end in shard)
        bounds = pairwise([0, *takewhile(count.__gt__, ends), count])
        return Documents([Piece(lead + a, row, 0, 0, b - a) for row, (a, b) in enumerate(bounds)])

    def _stores(self) -> list[TokenStore]:
        dataset = getattr(self.data, f"{self.split}_dataset", None)
        sources = getattr(dataset, "by_source", {}) if isinstance(dataset, RowDataset) else {}
        watched = mixture.evaluated_only if (mixture := mixture_of(self.data)) else ()
        stores = [rows.store for name, rows in sources.items() if name not in watched]
        if len(stores) < len(sources) and not any(map(len, stores)):
            raise UserError(
                f'Slice "{self.name}": only sources of weight 0 have a {self.split} split. To '
                "score one of them, pass it as data=."
            )
        return stores


def _joined(stores: list[TokenStore], tokenizer: Tokenizer, most: int | None = None) -> TokenStore:
    """End to end or, for about `most` tokens, the same fraction from the start of each."""
    total = max(1, sum(map(len, stores)))
    kept = min(most or total, total)
    parts = [store.select([(0, -(-len(store) * kept // total))]) for store in stores]
    return TokenStore(
        [shard for part in parts for shard in part.shards],
        " + ".join(store.label for store in stores),
        digest_of([part.fingerprint for part in parts]),
        vocab_size=tokenizer.vocab_size,
    )
