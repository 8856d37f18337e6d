"""A DataModule's split as a slice."""

from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

from ...errors import UserError
from ...loading.dataset import ChunkedDataset
from ...tokenization import Tokenizer
from .base import Prepared
from .documents import Documents, Piece
from .stream import Stream
from .texts import Origin, Text, open_given


@dataclass(frozen=True)
class SplitStream(Stream):
    """The split's own tokens, document markers included, whatever its chunking."""

    # The tokens are ready made, so there are no rows to read.
    text: Text = field(default=partial(open_given, ()), init=False)
    data: Any = None
    split: str = "val"

    def prepare(self, tokenizer: Tokenizer, cache: Path) -> Prepared:
        kind = type(self.data).__name__
        dataset = getattr(self.data, f"{self.split}_dataset", None)
        if not isinstance(dataset, ChunkedDataset) or dataset.store.has_loss_mask:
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
        return Prepared(dataset.store, Origin(f"{kind} {self.split}: {dataset.store.label}"))

    def placed(self, prepared: Prepared, lead: int, count: int) -> Documents:
        ends = (int(end) for shard in prepared.store.document_ends() for end in shard)
        bounds = pairwise([0, *takewhile(count.__gt__, ends), count])
        return Documents([Piece(lead + a, row, 0, 0, b - a) for row, (a, b) in enumerate(bounds)])
