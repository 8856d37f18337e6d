"""DataLoaders that fetch a whole batch with one call to the dataset."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from .batches import Batch, warn_of_flash
from .dataset import RowDataset
from .samplers import PredictSampler, RankSampler


class Workers(NamedTuple):
    processes: int
    pin_memory: bool

    def loader_arguments(self) -> dict[str, Any]:
        return {
            "num_workers": self.processes,
            "persistent_workers": self.processes > 0,
            "pin_memory": self.pin_memory,
            # Without one of its own, a DataLoader draws from the global generator.
            "generator": torch.Generator(),
        }


class BatchLoader(DataLoader[Batch]):
    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        # Lazy: Lightning calls iter() before it restores a checkpoint, and workers would prefetch.
        if self.num_workers or self.pin_memory:
            # A spawned worker knows nothing of the model.
            yield from map(warn_of_flash, super().__iter__())
        else:
            # The stock iterator's bookkeeping takes a third as long as the gather itself.
            yield from map(self.dataset.__getitem__, self.sampler)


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
    return DataLoader(
        indexes,
        batch_size=batch_size,
        sampler=sampler,
        collate_fn=make_batch,
        **workers.loader_arguments(),
    )


def _as_is(batch: Any) -> Any:
    return batch
