"""A split as a map-style dataset: the rows of all its sources."""

import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from ..errors import UserError, check_choice
from ..reporting import counted
from ..tokens.store import Stored
from .batches import FORMATS, Batch, Ints, Request, Runs, Shape, TokenRows, cut_rows, rows_of
from .order import Order
from .source_order import ROW_BITS, Version
from .source_rows import SourceRows


class Whole(NamedTuple):
    """Stands for each row of a batch, where a list of rows is expected. None is another rank's."""

    request: Request | None


class Origin(NamedTuple):
    """Where a document came from. Its file and line are None if they were not recorded."""

    source: str
    file: str | None
    # Or its row. Both count from 1.
    line: int | None


class RowDataset(Dataset[Batch]):
    """`dataset[i]` is a row. The loaders hand it a `Request`, and get a whole batch.

    Args:
        by_source: Each source's rows. A corpus that is in no mixture has the empty name.
        with_origin: Whether a batch tells where its rows came from.
    """

    # That of the training rows, and whether `dataset[i]` follows it or takes the sources in turn.
    order: Order | None = None
    follows_order = False
    # Whether these are training rows, which differ from epoch to epoch, and are taken in stages.
    is_training = has_stages = False
    # Makes a part: see `part`.
    make_part: Callable[[str, Version, Version, bool], SourceRows]

    def __init__(self, by_source: dict[str, SourceRows], with_origin: bool = False) -> None:
        self.by_source, self.with_origin = by_source, with_origin
        # What the summary adds for each source.
        self.notes: dict[str, str] = {}
        # The sources' rows, and then any that an edit has left the rest of a pass with.
        self.parts = parts = list(by_source.values())
        self._numbers: dict[object, int] = {}
        self._bounds = np.cumsum([0, *map(len, parts)])
        self._epoch, self._is_epoch_new = 0, False
        self.layout, self.batch_format = parts[0].layout, parts[0].batch_format
        self._rewrites = any(part.rewrites for part in parts)
        self.is_remote = any(part.store.is_remote for part in parts)
        self.pads = any(part.pads for part in parts)
        self.is_ragged = any(part.is_ragged for part in parts)
        self.is_plain = all(part.is_plain for part in parts)
        # One batch has one form, so if any source has positions then all do.
        self.isolates = any(part.rows.isolates for part in parts)

    @property
    def sources(self) -> dict[str, "RowDataset"]:
        """Each source's own rows, as a dataset."""
        sources = {n: RowDataset({"": r}, self.with_origin) for n, r in self.by_source.items()}
        for dataset in sources.values():
            dataset.is_training = self.is_training
        return sources

    def __len__(self) -> int:
        return self.order.epoch_rows if self.order and self.follows_order else int(self._bounds[-1])

    def __getitem__(self, index: int | Request) -> Batch:
        if isinstance(index, Request):
            return self.as_batch(self.rows_at(index))
        indices = self.indices_at([range(len(self))[operator.index(index)]])
        return rows_of(FORMATS[self.batch_format](self.rows_at(Request(indices))))[0]

    def __getitems__(self, indexes: Sequence[Any]) -> Any:
        """What a DataLoader other than ours calls."""
        if isinstance(first := indexes[0], Whole):
            if first.request is None:
                raise UserError(
                    "Accelerate shards batches in another way than this loader does. Leave "
                    "split_batches off or, for tensor or context parallelism, loop over "
                    "iter_batches(rank=, world_size=) with the data-parallel ranks."
                )
            return self[first.request]
        if self.has_stages:
            raise UserError(
                "A loader over train_dataset cannot follow stages. Hand over ordered_dataset()."
            )
        return [self[index] for index in indexes]

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, range(len(self)))

    def batch(self, indexes: Sequence[int]) -> Batch:
        """These rows as one batch."""
        return self[Request(self.indices_at(indexes))]

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch whose training rows the indexes stand for. Accelerate does so itself."""
        self._epoch, self._is_epoch_new = epoch, True

    def take_epoch(self) -> int | None:
        """Accelerate tells only the dataset, once it has wrapped our sampler twice for a resume."""
        is_new, self._is_epoch_new = self._is_epoch_new, False
        return self._epoch if is_new else None

    def indices_at(self, indexes: Sequence[int]) -> Ints:
        """What these rows of the dataset stand for: see `Order.indices`."""
        rows, epoch = np.array(indexes, np.int64), self._epoch if self.is_training else 0
        if self.order and self.follows_order:
            rising = np.argsort(rows)
            rows[rising] = self.order.indices(rows[rising] + epoch * len(self), 0, self)
            return rows
        numbers = self._bounds.searchsorted(rows, "right") - 1
        own = rows - self._bounds[numbers] + epoch * np.diff(self._bounds)[numbers]
        return np.asarray(own + (numbers << ROW_BITS))

    def part(self, source: str, now: Version, version: Version, is_added: bool) -> SourceRows:
        """A version's rows, or those of the files that it added, with the targets of `now`."""
        return self.parts[self.part_number(source, now, version, is_added)]

    def part_number(self, source: str, now: Version, version: Version, is_added: bool) -> int:
        rows = self.by_source[source]
        if not is_added and now.tokens == version.tokens == rows.store.fingerprint:
            return rows.number
        if (key := (source, now.tokens, version.tokens, is_added)) not in self._numbers:
            part = self.make_part(source, now, version, is_added)
            part.first_index = sum(len(one) for one in self.parts if one.number == rows.number)
            self._numbers[key] = len(self.parts)
            self.parts.append(part)
            self.pads, self.is_plain = self.pads or part.pads, self.is_plain and part.is_plain
        return self._numbers[key]

    def __getstate__(self) -> dict[str, Any]:
        # A worker only reads, and `make_part` holds all of the DataModule's arguments.
        return {name: value for name, value in vars(self).items() if name != "make_part"}

    def divided(self, indices: Ints) -> Iterator[tuple[Any, SourceRows, Ints]]:
        """For each source among `indices`: which they are, its rows, and its own indices."""
        if len(self.parts) == 1:
            yield slice(None), self.parts[0], indices
            return
        numbers, own = indices >> ROW_BITS, indices & (2**ROW_BITS - 1)
        for number in set(numbers.tolist()):
            yield (which := np.flatnonzero(numbers == number)), self.parts[number], own[which]

    def rows_at(self, request: Request, read: TokenRows | None = None) -> TokenRows:
        """What a sampler asks for. Its rows may have been `read` already."""
        rows = read or self.read(request.indices)
        if request.cut is not None:
            rows = cut_rows(rows, request.cut, self.layout)
        if self._rewrites:
            self._rewrite(rows, request)
        if request.is_padding:
            rows.is_target = np.zeros(rows.tokens.shape, bool)
        if request.items is not None:
            rows.extras = {"num_items_in_batch": request.items}
        if self.with_origin:
            seq_len = self.layout.seq_len
            origins = self._origins(request.indices[request.cut_at(seq_len).places(seq_len)[0]])
            sources, indexes = map(torch.from_numpy, origins)
            rows.extras = (rows.extras or {}) | {"source_index": sources, "row_index": indexes}
        return rows

    def as_batch(self, rows: TokenRows) -> Batch:
        batch = FORMATS[self.batch_format](rows)
        if not (rows.extras and isinstance(batch, dict)):
            return batch
        # `self.log` finds the batch size ambiguous if anything else comes after a tensor.
        return dict(sorted((batch | rows.extras).items(), key=lambda one: torch.is_tensor(one[1])))

    def read(self, indices: Ints, is_blank: bool = False) -> TokenRows:
        blocks = [(which, rows.read(own, is_blank)) for which, rows, own in self.divided(indices)]
        if len(self.parts) == 1:
            return blocks[0][1]
        shape = len(indices), max(block.tokens.shape[1] for _, block in blocks)
        is_ragged = any(block.tokens.shape[1] < shape[1] for _, block in blocks)
        merged = TokenRows(np.empty(shape, np.int64))
        if is_ragged:
            merged.tokens[:] = self.layout.pad
        if is_ragged or any(block.is_target is not None for _, block in blocks):
            merged.is_real, merged.is_target = np.zeros((2, *shape), bool)
        if self.isolates:
            merged.positions = np.tile(np.arange(shape[1]), (len(indices), 1))
        for which, block in blocks:
            place = which, slice(block.tokens.shape[1])
            merged.tokens[place] = block.tokens
            if merged.is_real is not None and merged.is_target is not None:
                merged.is_real[place] = True if block.is_real is None else block.is_real
                merged.is_target[place] = True if block.is_target is None else block.is_target
            if merged.positions is not None and block.positions is not None:
                merged.positions[place] = block.positions
        return merged

    def read_block(self, indices: Ints, counts: list[int]) -> Iterator[TokenRows | None]:
        """So many rows at a time, found all at once. None where `read` must do the work."""
        stored, shapes = [], []
        for which, rows, own in self.divided(indices):
            if not (found := self._is_simple(rows) and rows.stored(own)):
                return repeat(None)
            is_all = isinstance(which, slice)
            stored.append(found[0] if is_all else found[0]._replace(spans=which[found[0].spans]))
            shapes += [(which, found[1])] if found[1] else []
        if len({part.dtype for part in stored}) > 1:
            return repeat(None)
        read = (Stored.joined(stored) if len(stored) > 1 else stored[0]).widened(counts)
        width = self.layout.width
        if not shapes:
            return (None if one is None else TokenRows(one.reshape(-1, width)) for one in read)
        runs, firsts = self._runs(shapes, len(indices)), accumulate(counts, initial=0)
        return (
            None if one is None else runs.mark(one.reshape(-1, width), first)
            for one, first in zip(read, firsts, strict=False)
        )

    def prefetch(self, indices: Ints) -> None:
        """Start to fetch these rows from the disk."""
        for _, rows, own in self.divided(indices):
            rows.prefetch(own)

    def targets_in(self, requests: list[Request]) -> list[int]:
        """How many tokens each of these has to predict, found without reading one."""
        if any(request.cut for request in requests) or not all(map(self._is_simple, self.parts)):
            return [*map(self._targets_in, requests)]
        indices = np.concatenate([request.indices for request in requests])
        shapes = [(which, rows.shape(own)) for which, rows, own in self.divided(indices)]
        firsts = [*accumulate((len(request.indices) for request in requests[:-1]), initial=0)]
        return [*map(int, np.add.reduceat(self._runs(shapes, len(indices)).targets(), firsts))]

    def padding_in(self, request: Request) -> list[int]:
        """The padding in these rows, by the number of their source."""
        seq_len, lengths = self.layout.seq_len, np.empty_like(request.indices)
        for which, rows, own in self.divided(request.indices):
            lengths[which] = rows.lengths(own)
        pieces, starts, room = request.cut_at(seq_len).places(seq_len)
        padding = room - (lengths[pieces] - starts).clip(0, room)
        return [*map(int, np.bincount(self._origins(request.indices)[0][pieces], padding))]

    def locate(self, index: int, source: str | int | None, pass_: int | None) -> list[Origin]:
        """See `LMDataModule.locate`."""
        names = list(self.by_source)
        if source is not None and not isinstance(source, str):
            source = names[source]
        if source is not None:
            check_choice("source", source, names)
        dataset = self if source is None else self.sources[source]
        if not 0 <= (index := operator.index(index)) < len(dataset):
            raise UserError(f"There is no training row {index}: there are {len(dataset):,}.")
        ((_, rows, own),) = dataset.divided(dataset.indices_at([index]))
        if getattr(rows.chunking, "random_offset", False) and pass_ is None:
            raise UserError("With random_offset, a row differs from pass to pass. Give pass_=.")
        starts = rows.document_starts(own % len(rows) + (pass_ or 0) * len(rows))
        files, which, lines = rows.store.origins_at(np.array(starts))
        return [
            Origin(names[rows.number], files[at], line if files[at] else None)
            for at, line in zip(which.tolist(), lines.tolist(), strict=True)
        ]

    def identity(self) -> dict[str, Any]:
        """Plain values that differ whenever the rows do, the seed aside."""
        return {
            f"{name}'s {key}" if name else key: value
            for name, rows in self.by_source.items()
            for key, value in (rows.identity() | {"share": self.notes.get(name)}).items()
        }

    def summary(self) -> str:
        if "" in self.by_source:
            return self.by_source[""].summary()
        lines = [f"  {n}: {r.summary()}{self.notes.get(n, '')}" for n, r in self.by_source.items()]
        return "\n".join([counted(len(self), "row"), *lines])

    def _is_simple(self, rows: SourceRows) -> bool:
        return rows.is_simple and rows.rows.isolates == self.isolates and not self.is_ragged

    def _runs(self, shapes: list[tuple[Any, Shape]], count: int) -> Runs:
        """Of so many rows, given which of them each shape is for. The rest are full."""
        numbers, fills = np.arange(count), np.full(count, self.layout.width)
        for which, shape in shapes:
            fills[which] = shape.fills
        if not self.isolates:
            return Runs(Shape(fills), self.layout.width)
        rows = np.concatenate([numbers[which][shape.rows] for which, shape in shapes])
        ends = np.concatenate([shape.ends for _, shape in shapes])
        return Runs(Shape(fills, rows, ends), self.layout.width)

    def _targets_in(self, request: Request) -> int:
        layout, cut = self.layout, request.cut_at(self.layout.seq_len)
        if self.is_plain:
            return int((cut.places(layout.seq_len)[2] + layout.overlap - 1).sum())
        return cut_rows(self.read(request.indices, is_blank=True), cut, layout).targets()

    def _rewrite(self, rows: TokenRows, request: Request) -> None:
        """After any cut, since a stage's short row must make sense alone."""
        layout = self.layout
        numbers, firsts, lengths = request.cut_at(layout.seq_len).places(layout.seq_len)
        for which, part, own in self.divided(request.indices[numbers]):
            if part.rewrites:
                views = [rows.tokens[row] for row in np.arange(len(numbers))[which]]
                part.rewrite(views, own, firsts[which], lengths[which] + layout.overlap)

    def _origins(self, indices: Ints) -> tuple[Ints, Ints]:
        """The number of each row's source, and its index in that source."""
        sources, indexes = np.empty_like(indices), np.empty_like(indices)
        for which, rows, own in self.divided(indices):
            sources[which], indexes[which] = rows.number, rows.first_index + own % len(rows)
        return sources, indexes
