"""DataLoaders that fetch a whole batch with one call to the dataset."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, finalize

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..cache import cache_root
from ..errors import UserError
from ..storage import LocalCopy, ReadAhead, blocks_read
from .batches import Batch, Request, in_blocks, refuse_flash_leak
from .dataset import RowDataset
from .samplers import EpochSampler, PredictBatches, PredictSampler, RankSampler, WholeBatches
from .source_rows import SourceRows
from .state import DataState

# How far a loader reads ahead from a URL: the least of these, but two batches at any rate.
_AHEAD_BATCHES, _AHEAD_ROWS, _AHEAD_TOKENS = 64, 512, 2**21
_FEWER_WHILE_COPYING = 8

_copies: WeakKeyDictionary[SourceRows, LocalCopy] = WeakKeyDictionary()


class Workers(NamedTuple):
    processes: int
    pin_memory: bool

    def loader_arguments(self) -> dict[str, Any]:
        return {
            "num_workers": self.processes,
            "persistent_workers": self.processes > 0,
            "pin_memory": self.pin_memory,
            # Without one of its own, a DataLoader requests from the global generator.
            "generator": torch.Generator(),
        }


class BatchLoader(DataLoader[Batch]):
    sampler: Any
    # It is made around a sampler of batches, and `batch_sampler` is only for others to read.
    _auto_collation = False

    def __init__(self, dataset: RowDataset, **options: Any) -> None:
        if (batches := options.pop("batch_sampler", None)) is not None:
            # Lightning's predict builds a loader again from its parts.
            options |= {"sampler": batches.sampler, "batch_size": None}
        super().__init__(dataset, **options)

    @property
    def batch_sampler(self) -> WholeBatches:
        return WholeBatches(self.sampler)

    @batch_sampler.setter
    def batch_sampler(self, value: Any) -> None:
        # Fabric copies a loader's attributes.
        vars(self)["batch_sampler"] = value

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        # Lazy: Lightning calls iter() before it restores a checkpoint, and workers would prefetch.
        dataset: Any = self.dataset
        if self.num_workers and not dataset.is_remote:
            # A spawned worker knows nothing of the model.
            yield from map(refuse_flash_leak, super().__iter__())
            return
        requests = iter(self.sampler)
        # A sampler moves on to its next epoch when it runs out, so that waits for the last batch.
        coming = _up_to_the_end(requests, self.sampler)
        ahead = (_read_remote if dataset.is_remote else _read_in_blocks)(dataset, coming)
        batches = chain(ahead, map(dataset.__getitem__, requests))
        yield from map(_pinned, batches) if self.pin_memory else batches


class EpochLoader(BatchLoader):
    """It counts the batches that it hands over, since its sampler runs ahead of them."""

    # For `mixture_of`, where a Trainer was given the loader alone.
    _mixture: Any = None

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        epochs, plan, ticket = self.sampler.epochs, None, self.sampler.epochs.iterators.join()
        for batch in super().__iter__():
            if plan is None:
                plan = self.sampler.plan
                stop = plan.step + plan.batches_left(plan.step)
                if epochs.iterators.is_oldest(ticket):
                    epochs.plan, epochs.is_bypassed = plan, False
            plan.step += 1
            if plan.step == stop:
                del ticket
            yield batch

    def state_dict(self) -> dict[str, Any]:
        """What `Trainer.fit` saves of a loader."""
        plan = self.sampler.epochs.plan
        return plan.state().to_dict() if plan else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.sampler.epochs.saved:  # a DataModule has passed its state on
            return
        saved = DataState.from_dict(state_dict) if state_dict else None
        if saved is None or saved.cursor.epoch_rows:
            raise UserError(
                "A loader alone cannot see the optimizer's steps, so it cannot resume inside an "
                "epoch. Give the Trainer the DataModule itself, as datamodule=, with the same "
                "ckpt_path=. In a loop of your own, save and load the DataModule's state."
            )
        self.sampler.epochs.resume_from(saved)


def batch_loader(
    dataset: RowDataset,
    sampler: RankSampler,
    workers: Workers,
    kind: type[BatchLoader] = BatchLoader,
) -> BatchLoader:
    return kind(
        dataset, batch_size=None, sampler=sampler, collate_fn=_as_is, **workers.loader_arguments()
    )


def predict_loader(
    make_batch: Callable[[Sequence[int]], Any],
    sampler: PredictSampler,
    batch_size: int,
    workers: Workers,
) -> DataLoader[Any]:
    indexes: Any = range(sampler.rows)
    loader = DataLoader(
        indexes,
        batch_sampler=PredictBatches(sampler, batch_size, drop_last=False),
        collate_fn=make_batch,
        **workers.loader_arguments(),
    )
    # Lightning rebuilds the batches around this one, and would shard the stock one itself.
    vars(loader)["sampler"] = sampler
    return loader


def _read_in_blocks(dataset: RowDataset, requests: Iterator[Request]) -> Iterator[Batch]:
    """While reads reach the disk, the kernel is told of each block before the last is served."""
    reads = blocks_read()
    for block, coming in pairwise(chain(in_blocks(requests, dataset.layout.width), [[]])):
        # Telling takes longer than reading from the page cache does.
        if reads != (reads := blocks_read()) and coming:
            dataset.prefetch(np.concatenate([request.indices for request in coming]))
        indices = [request.indices for request in block]
        read = dataset.read_block(np.concatenate(indices), [*map(len, indices)])
        yield from map(dataset.as_batch, map(dataset.rows_at, block, read))


def _read_remote(dataset: RowDataset, requests: Iterator[Request]) -> Iterator[Batch]:
    """By byte ranges until the local copies are whole, and again while damage is repaired."""
    copies = [_copy_of(rows) for rows in dataset.parts if rows.store.is_remote and len(rows)]

    def count(request: Request) -> Request:
        for _, rows, own in dataset.divided(request.indices):
            if rows.store.is_remote:
                _copy_of(rows).count(len(own))
        return request

    def pace() -> tuple[bool, bool]:
        return all(copy.is_whole for copy in copies), any(copy.is_busy for copy in copies)

    def while_at(now: tuple[bool, bool]) -> Iterator[Request]:
        while pace() == now and (request := next(requests, None)) is not None:
            yield request if now[0] else count(request)

    # The first batch has the network to itself.
    if (request := next(requests, None)) is None:
        return
    first = dataset.rows_at(request)
    count(request)
    yield dataset.as_batch(first)
    most = min(_AHEAD_BATCHES, _AHEAD_ROWS // len(first.tokens), _AHEAD_TOKENS // first.tokens.size)
    for request in requests:
        is_whole, is_busy = now = pace()
        some = chain([count(request)], while_at(now))
        if is_whole:
            yield from _read_in_blocks(dataset, some)
        else:
            # On threads, since the time goes in waiting. Many small reads would starve a copy.
            depth = max(2, most // _FEWER_WHILE_COPYING if is_busy else most)
            yield from map(dataset.as_batch, ReadAhead(dataset.rows_at, some, depth))


def _copy_of(rows: SourceRows) -> LocalCopy:
    """It outlasts a loader, and is filled for as long as anyone has the rows."""
    if rows not in _copies:
        _copies[rows] = LocalCopy(rows.store.remote_arrays, cache_root(rows.layout.cache))
        finalize(rows, _copies[rows].stop)
    return _copies[rows]


def _up_to_the_end(requests: Iterator[Any], sampler: Any) -> Iterator[Any]:
    for first in islice(requests, 1):
        plan = sampler.plan if type(sampler) is EpochSampler else None
        rest = islice(requests, plan.batches_left(plan.step) - 1 if plan else None)
        yield first
        yield from rest


def _pinned(batch: Batch) -> Batch:
    if isinstance(batch, tuple):
        return tuple(tensor.pin_memory() for tensor in batch)
    return {key: one.pin_memory() if torch.is_tensor(one) else one for key, one in batch.items()}


def _as_is(batch: Any) -> Any:
    return batch
