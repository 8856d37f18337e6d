"""Documents end to end, cut into rows of one length."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ...errors import UserError, check_flags, whole_number
from ...hashing import key_of, scramble
from ...tokens import TokenStore
from .base import Chunking, Layout, Rows, SavedAs, Spans

_NEVER_ALL_SINGLE = 16


@dataclass(frozen=True)
class Packed(Chunking):
    """Documents end to end, cut into consecutive rows.

    Args:
        offset: Tokens to leave out before the first row.
        random_offset: Start each row up to one row later, by an amount that is a function of the
            seed, the pass and the row. Evaluation does not.
        start_with_bos: Make each row BOS and then the next `seq_len - 1` tokens. If those start
            with their document's BOS, that one serves, and the row ends in one token of padding.
        isolate_documents: Keep documents in a row from attending to, or predicting, each other.
        keep_tail: Pad the last, short row instead of dropping it.
    """

    offset: int = 0
    random_offset: bool = False
    start_with_bos: bool = False
    isolate_documents: bool = False
    keep_tail: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "offset", whole_number("offset", self.offset, minimum=0))
        check_flags(self, "random_offset", "start_with_bos", "isolate_documents", "keep_tail")

    def for_evaluation(self) -> "Packed":
        return replace(self, random_offset=False)

    def _saved_as(self) -> SavedAs:
        return "Packed", {
            "offset": (self.offset, 0),
            "random_offset": (self.random_offset, False),
            "start_with_bos": (self.start_with_bos, False),
            "isolate_documents": (self.isolate_documents, False),
            "keep_tail": (self.keep_tail, False),
        }

    def apply(self, store: TokenStore, layout: Layout) -> Rows:
        if self.isolate_documents:
            self._require_documents(store)
        if self.start_with_bos and layout.bos is None:
            raise UserError(
                f"{self} needs a BOS. Pass a tokenizer with one, or name it: bos_token=."
            )
        return _PackedRows(self, store, layout)


class _PackedRows(Rows):
    def __init__(self, packed: Packed, store: TokenStore, layout: Layout) -> None:
        self._offset = packed.offset
        self._tokens = tokens = len(store)
        self._stride = layout.seq_len - packed.start_with_bos
        self._length = self._stride + layout.overlap
        self._key = key_of("offset", layout.seed) if packed.random_offset else None
        self._keeps_tail = packed.keep_tail
        self.isolates = packed.isolate_documents
        self.first_token = layout.bos if packed.start_with_bos else None
        usable = max(0, tokens - packed.offset - layout.overlap)
        if packed.keep_tail:
            self.count = -(-usable // self._stride)
            self.padded = self.count * self._stride - usable
        else:
            # A row must still be whole at its latest start.
            self.count = max(0, usable - packed.random_offset * (self._stride - 1)) // self._stride
        covered = min(usable, self.count * self._stride)
        self.dropped = tokens - (covered and covered + layout.overlap)
        self._last_start = tokens - layout.overlap - 1
        # The store, if its documents have a BOS that must not follow the row's own.
        self._with_bos = None
        if (
            packed.start_with_bos
            and layout.edition > 1
            and store.read(0, 1).tolist() == [layout.bos]
        ):
            self._with_bos, self.padded = store, None

    def spans(self, draws: NDArray[np.int64]) -> Spans:
        starts = draws % self.count * self._stride + self._offset
        if self._key is not None:
            room = np.minimum(self._stride, self._last_start - starts + 1).astype(np.uint64)
            starts += (scramble(draws.astype(np.uint64), self._key) % room).astype(np.int64)
        if not (self._keeps_tail or self._with_bos):
            return Spans(starts.tolist(), [self._length] * len(starts))
        stops = np.minimum(starts + self._length, self._tokens)
        if self._with_bos:
            firsts = self._with_bos.gather(starts.tolist(), [1] * len(starts))
            starts += (firsts == self.first_token) & (stops - starts > 1)
        return Spans(starts.tolist(), (stops - starts).tolist())

    def doubtful(self) -> NDArray[np.int64]:
        # Isolated documents of one token each can fill a row, but hardly a long one.
        is_short = self.isolates and self._length < _NEVER_ALL_SINGLE
        return np.arange(0 if is_short else max(0, self.count - self._keeps_tail), self.count)
