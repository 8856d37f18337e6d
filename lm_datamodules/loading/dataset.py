"""Map-style datasets of rows."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from ..errors import UserError
from ..reporting import counted
from ..tokens import TokenStore
from ..tokens.labelled import fates_of
from ..tokens.shard import TRAINED
from ..tokens.token_store import Stored
from .batches import FORMATS, Batch, rows_of
from .chunking import BestFit, Chunking, Layout, PerDocument, Spans
from .chunking.plans import Plan
from .dealing import FILLER, Cut, Request, Whole
from .permutation import permute
from .token_rows import TokenRows, cut_rows, read_rows

_CHECKED_AT_ONCE = 1024


class RowDataset(Dataset[Batch], ABC):
    """`dataset[i]` is a row. The loaders ask for an array of draws, and get the batch at once."""

    batch_format: str
    # Whether reading waits on a network.
    is_remote: bool = False
    layout: Layout
    # Whether a row may hold padding, and whether a batch is only as wide as its longest row.
    pads: bool
    is_ragged: bool
    # Whether every token of every row is a target.
    is_plain: bool
    # Whether a batch tells where its rows came from.
    tells_origin: bool = False
    # Whether these are training rows, which differ from epoch to epoch, and are taken in stages.
    is_training: bool = False
    has_stages: bool = False
    _epoch: int = 0
    _is_epoch_new = False

    @property
    @abstractmethod
    def by_source(self) -> dict[str, "ChunkedDataset"]:
        """A mixture's sources by name, or any other dataset under the empty name."""

    @abstractmethod
    def lengths(self, draws: NDArray[np.int64]) -> NDArray[np.int64]:
        """The tokens in each row, padding aside."""

    @abstractmethod
    def origins(self, draws: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The number of each row's source, and its index in that source."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, draws: NDArray[np.int64], is_blank: bool = False) -> TokenRows: ...

    @abstractmethod
    def stored(self, draws: NDArray[np.int64]) -> Stored | None:
        """The rows where they lie, if each is a whole run of tokens and nothing more."""

    @abstractmethod
    def expect(self, draws: NDArray[np.int64]) -> None:
        """Start to fetch these rows from the disk."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """Plain values that differ whenever the rows do, the seed aside."""

    @abstractmethod
    def summary(self) -> str: ...

    def __getitem__(self, index: int | NDArray[np.int64] | Request) -> Batch:
        if isinstance(index, Request) or (isinstance(index, np.ndarray) and index.ndim):
            return self.as_batch(self.rows_at(index))
        draws = self.draws_at([range(len(self))[operator.index(index)]])
        return rows_of(FORMATS[self.batch_format](self.read(draws)))[0]

    def __getitems__(self, indexes: Sequence[Any]) -> Any:
        """What a DataLoader other than ours calls."""
        if isinstance(first := indexes[0], Whole):
            if first.asked is None:
                raise UserError(
                    "Accelerate deals batches out in another way than this loader does. Leave "
                    "split_batches off or, for tensor or context parallelism, loop over "
                    "iter_batches(rank=, world_size=) with the data-parallel ranks."
                )
            return self[first.asked]
        if self.has_stages:
            raise UserError(
                "A loader over train_dataset cannot follow stages. Hand over ordered_dataset()."
            )
        return [self[index] for index in indexes]

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch whose training rows the indexes stand for. Accelerate does so itself."""
        self._epoch, self._is_epoch_new = epoch, True

    def take_epoch(self) -> int | None:
        """Accelerate tells only the dataset, once it has wrapped our sampler twice for a resume."""
        is_new, self._is_epoch_new = self._is_epoch_new, False
        return self._epoch if is_new else None

    def draws_at(self, indexes: Sequence[int]) -> NDArray[np.int64]:
        """What these indexes of the dataset stand for."""
        return np.array(indexes, np.int64) + self.is_training * self._epoch * len(self)

    def rows_at(
        self, asked: NDArray[np.int64] | Request, tokens: NDArray[np.int64] | None = None
    ) -> TokenRows:
        """What a sampler asks for: these draws, or a filler. Their `tokens` may have been read."""
        draws, cut, items = asked if isinstance(asked, Request) else (asked, None, None)
        is_filler = draws[0] == FILLER
        rows = self.read(draws * 0 if is_filler else draws) if tokens is None else TokenRows(tokens)
        if cut is not None:
            rows = cut_rows(rows, cut, self.layout)
        if is_filler:
            rows.is_target = np.zeros(rows.tokens.shape, bool)
        if items is not None:
            rows.extras = {"num_items_in_batch": items}
        if self.tells_origin:
            pieces = draws.clip(0)[
                slice(None) if cut is None else cut.places(self.layout.seq_len)[0]
            ]
            sources, indexes = map(torch.from_numpy, self.origins(pieces))
            rows.extras = (rows.extras or {}) | {"source_index": sources, "row_index": indexes}
        return rows

    def as_batch(self, rows: TokenRows) -> Batch:
        batch = FORMATS[self.batch_format](rows)
        if not (rows.extras and isinstance(batch, dict)):
            return batch
        # `self.log` finds the batch size ambiguous if anything else comes after a tensor.
        return dict(sorted((batch | rows.extras).items(), key=lambda one: torch.is_tensor(one[1])))

    def targets_in(self, asked: Request) -> int:
        """How many tokens these rows have to predict, found without reading one."""
        cut = asked.cut or Cut(self.layout.seq_len, 0, len(asked.draws))
        if self.is_plain:
            return int((cut.places(self.layout.seq_len)[2] + self.layout.overlap - 1).sum())
        rows = cut_rows(self.read(asked.draws, is_blank=True), cut, self.layout)
        return (
            rows.tokens[:, 1:].size if rows.is_target is None else int(rows.is_target[:, 1:].sum())
        )

    def padding_in(self, asked: Request) -> list[int]:
        """The padding in these rows, by the number of their source."""
        cut = asked.cut or Cut(self.layout.seq_len, 0, len(asked.draws))
        numbers, starts, room = cut.places(self.layout.seq_len)
        padding = room - (self.lengths(asked.draws)[numbers] - starts).clip(0, room)
        return [*map(int, np.bincount(self.origins(asked.draws)[0][numbers], padding))]

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, range(len(self)))

    def batch(self, indexes: Sequence[int]) -> Batch:
        """These rows as one batch."""
        return self[self.draws_at(indexes)]


@dataclass(eq=False)
class ChunkedDataset(RowDataset):
    """The rows that a chunking cuts from a store, or a seeded sample of them."""

    store: TokenStore
    chunking: Chunking
    layout: Layout
    batch_format: str
    max_rows: int | None = None
    drops_targetless: bool = True
    # Whether its documents are conversations, each of which has a target.
    is_chat: bool = False
    # Its place among a mixture's sources.
    number: int = 0

    def __post_init__(self) -> None:
        self.is_remote = self.store.is_remote
        self.rows = self.chunking.apply(self.store, self.layout)
        self.pads, self.is_ragged = self.rows.padded != 0, self.rows.is_ragged
        self.is_plain = not (self.pads or self.rows.isolates or self.store.has_loss_mask)
        targetless = self._find_targetless()
        # For each row that is left out, how many of those kept come before it.
        self._gaps = targetless - np.arange(len(targetless))
        self._kept = self.rows.count - len(self._gaps)
        self._sample = None
        if self.max_rows is not None and self.max_rows < self._kept:
            chosen = permute(np.arange(self.max_rows), self._kept, "sample", self.layout.seed)
            self._sample = np.sort(chosen)

    def __len__(self) -> int:
        return self._kept if self._sample is None else len(self._sample)

    @property
    def holds_records(self) -> bool:
        """Whether a row's loss mask marks answers to questions in that row."""
        keeps_documents = type(self.chunking) in (PerDocument, BestFit)
        return self.is_chat or (self.store.has_loss_mask and keeps_documents)

    @property
    def fill(self) -> Fraction:
        """The share of its rows that is tokens, and not padding."""
        if not (len(self) and (self.rows.padded or self.is_ragged)):
            return Fraction(1)
        tokens = len(self.store) - self.rows.dropped
        tokens += self.rows.count * (self.rows.first_token is not None)
        tokens -= sum(self.rows.spans(self._gaps + np.arange(len(self._gaps))).lengths)
        return min(Fraction(1), Fraction(tokens, self._kept * self.layout.width))

    def targets_per_row(self) -> float:
        """The mean over a sample of the rows."""
        sample = np.arange(0, len(self), len(self) // _CHECKED_AT_ONCE + 1)
        return self.targets_in(Request(sample)) / len(sample) if len(sample) else 0

    def spans(self, draws: NDArray[np.int64]) -> Spans:
        draws = draws if self._sample is None else self._sample[draws]
        if len(self._gaps):
            passes, kept = np.divmod(draws, self._kept)
            draws = passes * self.rows.count + kept + self._gaps.searchsorted(kept, "right")
        if self.is_chat and getattr(self.chunking, "random_offset", False):
            # A row that has moved off its targets goes back to where it was in the first pass.
            draws = np.where(self._have_targets(draws), draws, draws % self.rows.count)
        return self.rows.spans(draws)

    @property
    def by_source(self) -> dict[str, "ChunkedDataset"]:
        return {"": self}

    def origins(self, draws: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        return np.full_like(draws, self.number), draws % len(self)

    def read(self, draws: NDArray[np.int64], is_blank: bool = False) -> TokenRows:
        return read_rows(self.store, self.rows, self.layout, self.spans(draws), is_blank)

    def stored(self, draws: NDArray[np.int64]) -> Stored | None:
        if not self.is_plain or self.is_ragged or self.rows.first_token is not None:
            return None
        starts, lengths, per_row = self.spans(draws)
        are_whole = per_row is None and set(lengths) == {self.layout.width}
        return self.store.stored(starts, self.layout.width) if are_whole else None

    def expect(self, draws: NDArray[np.int64]) -> None:
        # The kernel's own reading ahead does better for a small one.
        if self.store.is_large:
            self.store.expect(*self.spans(draws)[:2])

    def lengths(self, draws: NDArray[np.int64]) -> NDArray[np.int64]:
        _, lengths, per_row = self.spans(draws)
        firsts = np.cumsum([0, *per_row[:-1]]) if per_row else np.arange(len(lengths))
        return np.asarray(np.add.reduceat(lengths, firsts) + (self.rows.first_token is not None))

    def identity(self) -> dict[str, Any]:
        return {
            "tokens": self.store.fingerprint,
            "seq_len": self.layout.seq_len,
            "batch_format": self.batch_format,
            "chunking": self.chunking.description(),
            **({"drop_targetless_rows": True} if len(self._gaps) else {}),
            **({"edition": 1} if self.layout.edition == 1 else {}),
        }

    def summary(self) -> str:
        store, rows = self.store, self.rows
        noun = "conversation" if self.is_chat else "document"
        counts = [] if store.documents is None else [counted(store.documents, noun)]
        counts += [counted(len(store), "token"), counted(len(self), "row")]
        padded = "padded as needed" if rows.padded is None else f"{rows.padded:,} padded"
        notes = [f"{counted(rows.dropped, 'token')} dropped, {padded}"]
        if self.is_chat and TRAINED in store.notes and len(store):
            notes.insert(0, f"{store.notes[TRAINED] / len(store):.1%} of the tokens trained")
        if fates := fates_of(store.notes):
            among = "" if TRAINED in store.notes else "of all that were read, "
            notes.append(among + ", ".join(fates))
        if store.skipped:
            notes.append(f"{counted(store.skipped, 'empty row')} skipped")
        if store.filtered:
            notes.append(f"{counted(store.filtered, 'record')} dropped by transform")
        if len(self._gaps):
            notes.append(f"{counted(len(self._gaps), 'row')} with no target left out")
        if self._sample is not None:
            notes.append(f"a sample of the {self._kept:,} rows")
        return f"{', '.join(counts)} ({'; '.join(notes)})"

    def _find_targetless(self) -> NDArray[np.int64]:
        """A mask may leave any row without a target. Reading it all takes long, so that is kept."""
        if not self.drops_targetless:
            return np.empty(0, np.int64)
        if not self.store.has_loss_mask or self._keeps_chats():
            return self._targetless_among(self.rows.doubtful())
        scan = partial(self._targetless_among, range(self.rows.count), True)
        if not self.store.has_documents:
            return scan()
        seed = self.layout.seed if getattr(self.chunking, "random_offset", False) else None
        name = f"no target: {self.chunking.description()}, {self.batch_format}, {seed}"
        return np.array(Plan(name, self.store, self.layout, lambda *_: scan()).values)

    def _targetless_among(self, rows: Any, are_neighbours: bool = False) -> NDArray[np.int64]:
        found = [np.empty(0, np.int64)]
        for start in range(0, len(rows), _CHECKED_AT_ONCE):
            some = np.asarray(rows[start : start + _CHECKED_AT_ONCE])
            found.append(some[~self._have_targets(some, are_neighbours)])
        return np.concatenate(found)

    def _keeps_chats(self) -> bool:
        """Whether every row is made of whole conversations."""
        if not (self.is_chat and type(self.chunking) in (PerDocument, BestFit)):
            return False
        ends = np.concatenate([[0], *self.store.document_ends()])
        return bool((np.diff(ends) <= self.layout.width).all())

    def _have_targets(
        self, draws: NDArray[np.int64], are_neighbours: bool = False
    ) -> NDArray[np.bool_]:
        spans, rows = self.rows.spans(draws), self.rows
        if are_neighbours and not (rows.isolates or spans.per_row):
            starts, lengths = np.array(spans.starts), np.array(spans.lengths)
            first, stop = int(starts.min()), int((starts + lengths).max())
            if stop - first < lengths.sum():  # they overlap, so read their mask just once
                before = np.append(0, self.store.gather_loss_mask([first], [stop - first]).cumsum())
                starts -= first
                return np.asarray(
                    before[starts + lengths] > before[starts + (rows.first_token is None)]
                )
        return read_rows(self.store, rows, self.layout, spans, is_blank=True).with_targets()
