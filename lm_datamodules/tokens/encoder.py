"""The interface from a source's records to tokens, and the encoder of text."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError
from ..reporting import printable
from ..sources.base import Block, LongText, NamedText, Part, Source
from ..sources.derived import HashedShare
from ..sources.transform import Transform, Transformed
from ..tokenization import Tokenizer
from ..tokenization.base import Resumed

# In characters. A batch is many pieces, so that one long document still uses every core.
BATCH_SIZE = 2**20
PIECE_SIZE = 2**15
# The text that a tokenizer is shown to each side of where it looks for a cut.
_CONTEXT = 2**12
# In UTF-8. Encoding a piece takes up to about a hundred times its size in memory.
MAX_UNCUT_BYTES = 16 * 2**20
# Two batches are encoded while a third is read, which keeps the tokenizer's threads fed.
_BATCHES_AT_ONCE = 2


class Tokens(NamedTuple):
    """A run of encoded documents. Positions count from its start."""

    ids: NDArray[Any]
    ends: NDArray[np.int64]
    mask: NDArray[np.bool_] | None = None
    # For each empty row, and each dropped record, the position of the token after it.
    skipped: NDArray[np.int64] = np.empty(0, np.int64)
    filtered: NDArray[np.int64] = np.empty(0, np.int64)
    # Of the text, for the progress bar.
    characters: int = 0
    # See `ShardRecord.notes`.
    notes: Mapping[str, int] | None = None
    # The file and lines of each block that was begun. They may run on into later batches. With a
    # mask they are those of the documents alone, and else of the skipped and filtered rows too.
    origins: Sequence[tuple[str, Sequence[int]]] = ()


@dataclass(frozen=True)
class Selection:
    """The records of a split: those that `transform` keeps, and whose hash is in `[low, high)`."""

    transform: Transform | None = None
    low: Fraction = Fraction(0)
    high: Fraction = Fraction(1)
    seed: int = 0
    # Whether a record is hashed before `transform`, which then sees only those that are kept.
    hashes_input: bool = False
    # Of text: see `HashedShare`.
    column: str = "text"
    cuts_long: bool = False

    @property
    def is_whole(self) -> bool:
        return self.high - self.low == 1


class Encoder(ABC):
    """Turns records into ids and a mask. It is sent to workers, and knows nothing of shards."""

    @property
    def markers(self) -> tuple[int | None, int | None]:
        """The BOS and the EOS, as a cache key holds them."""
        return None, None

    @abstractmethod
    def select(self, source: Source, selection: Selection) -> Source:
        """The source of a split, whose parts `batches` takes. Its identity is in the cache key."""

    @abstractmethod
    def batches(
        self, part: Part, tokenizer: Tokenizer, reads_ahead: bool
    ) -> Generator[Tokens, None, None]:
        """The tokens of `part`, in at least one batch."""


@dataclass(frozen=True)
class TextEncoder(Encoder):
    """Encodes documents of any length between `bos` and `eos`, with no mask."""

    bos: int | None = None
    eos: int | None = None

    @property
    def markers(self) -> tuple[int | None, int | None]:
        return self.bos, self.eos

    def select(self, source: Source, selection: Selection) -> Source:
        transform, hashes = selection.transform, (selection.low, selection.high, selection.seed)
        if transform and selection.hashes_input:
            records = HashedShare(source.whole(), *hashes, column=selection.column)
            return Transformed(records, transform)
        if transform:
            source = Transformed(source, transform)
        return source if selection.is_whole else HashedShare(source, *hashes, selection.cuts_long)

    def batches(
        self, part: Part, tokenizer: Tokenizer, reads_ahead: bool
    ) -> Generator[Tokens, None, None]:
        running: deque[Future[Tokens]] = deque()
        with ThreadPoolExecutor(_BATCHES_AT_ONCE) as threads:
            for pieces in in_batches(part.read(), tokenizer):
                running.append(threads.submit(_encode, pieces, tokenizer, self.bos, self.eos))
                if len(running) > (_BATCHES_AT_ONCE if reads_ahead else 0):
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()


def dtype_for(tokenizer: Tokenizer) -> np.dtype[np.unsignedinteger]:
    """The narrowest type that holds its ids."""
    return np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<")


@dataclass
class Pieces:
    """A batch of texts of bounded size, in which a long document is several pieces."""

    texts: list[str] = field(default_factory=list)
    # Indexes of the texts that do not start a document, and of those that do not end one.
    resumed: list[int] = field(default_factory=list)
    continued: list[int] = field(default_factory=list)
    # For each empty row, and each record that `transform` dropped, the index of the text after it.
    skipped: list[int] = field(default_factory=list)
    filtered: list[int] = field(default_factory=list)
    size: int = 0
    origins: list[tuple[str, Sequence[int]]] = field(default_factory=list)


def in_batches(blocks: Iterable[Block], tokenizer: Tokenizer) -> Iterator[Pieces]:
    batch = Pieces()
    pieces: Iterable[tuple[str, bool, bool]]
    for block in blocks:
        batch.origins.append((block.file, block.lines))
        for document in block if isinstance(block, list) else [block]:
            if isinstance(document, LongText):
                pieces = _cut(document, tokenizer)
            elif not document or document.isspace():
                (batch.filtered if document is None else batch.skipped).append(len(batch.texts))
                continue
            elif len(document) > 2 * PIECE_SIZE:
                pieces = _cut(LongText([document].__iter__), tokenizer)
            else:
                pieces = ((document, True, True),)
            for text, opens, closes in pieces:
                if opens and closes and (not text or text.isspace()):
                    batch.skipped.append(len(batch.texts))
                    continue
                if not opens:
                    batch.resumed.append(len(batch.texts))
                if not closes:
                    batch.continued.append(len(batch.texts))
                batch.texts.append(text)
                batch.size += len(text)
                if batch.size >= BATCH_SIZE:
                    yield batch
                    batch = Pieces()
    yield batch


def _cut(document: LongText, tokenizer: Tokenizer) -> Iterator[tuple[str, bool, bool]]:
    """Each piece, with whether it opens and closes the document."""
    opens, lead, text = document.opens, "", ""
    # The piece so far is `held` and then `text` from `start`. The search goes on from `at`.
    held: list[str] = []
    start, at, uncut_bytes = 0, PIECE_SIZE, 0

    def piece(stop: int) -> str:
        whole = "".join([lead, *held, text[start:stop]])
        return Resumed(whole) if lead else whole

    for chunk in document.chunks():
        text += chunk
        while at + 2 * _CONTEXT <= len(text):
            stop = min(at + PIECE_SIZE, len(text) - _CONTEXT)
            if cut := tokenizer.find_cut(text, at, stop):
                yield piece(cut.at), opens, False
                opens, lead, held, uncut_bytes = False, cut.lead, [], 0
                start, at = cut.at, cut.at + PIECE_SIZE
                continue
            uncut_bytes += len(text[at:stop].encode(errors="replace"))
            if uncut_bytes > MAX_UNCUT_BYTES:
                raise _uncut(document, held[0] if held else text[start:at], tokenizer)
            at = stop
        if (passed := min(at, len(text)) - _CONTEXT) > start:
            held.append(text[start:passed])
            text, start, at = text[passed:], 0, at - passed
    yield piece(len(text)), opens, document.closes


def _uncut(document: LongText, text: str, tokenizer: Tokenizer) -> UserError:
    place = f"{document.path}: the text" if isinstance(document, NamedText) else "The text"
    return UserError(
        printable(
            f"{place} from {text[:30]!r} on runs for over {MAX_UNCUT_BYTES / 2**20:g} MiB with no "
            f"place where {tokenizer.name} is sure to give the same ids if it is cut, and encoding "
            "it whole takes gigabytes. Divide it into shorter rows or files, or pass separator=."
        )
    )


def _encode(pieces: Pieces, tokenizer: Tokenizer, bos: int | None, eos: int | None) -> Tokens:
    ids, offsets = tokenizer.encode_batch(pieces.texts)
    ids = ids.astype(dtype_for(tokenizer))
    starts, stops = offsets[:-1], offsets[1:]
    opens, closes = np.ones((2, len(starts)), bool)
    opens[pieces.resumed] = closes[pieces.continued] = False
    # A whole document may have no tokens, if the tokenizer drops all of its characters.
    vanished = opens & closes & (starts == stops)
    needs_bos = opens & ~vanished & _lacks(ids, starts, starts < stops, bos)
    needs_eos = closes & ~vanished & _lacks(ids, stops - 1, starts < stops, eos)
    # Interleaved, so that one document's EOS comes before the next one's BOS.
    needed = np.column_stack([needs_bos, needs_eos])
    markers = np.broadcast_to([bos or 0, eos or 0], needed.shape)
    ids = np.insert(ids, np.column_stack([starts, stops])[needed], markers[needed])
    offsets = offsets + np.append(0, needed.sum(axis=1).cumsum())
    skipped = np.concatenate([offsets[pieces.skipped], offsets[:-1][vanished]])
    ends = offsets[1:][closes & ~vanished]
    return Tokens(
        ids, ends, None, skipped, offsets[pieces.filtered], pieces.size, None, pieces.origins
    )


def _lacks(
    ids: NDArray[Any], places: NDArray[np.int64], has_ids: NDArray[np.bool_], marker: int | None
) -> NDArray[np.bool_]:
    """Which texts need `marker` added: one that already spells it there does not get two."""
    lacks = np.full(len(places), marker is not None)
    if marker is not None:
        lacks[has_ids] = ids[places[has_ids]] != marker
    return lacks
