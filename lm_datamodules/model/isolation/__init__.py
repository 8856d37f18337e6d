"""Making sure that a model keeps the documents of a row apart."""

from collections.abc import Iterable
from typing import Any

from ...loading.dataset import RowDataset


def guard_if_isolated(trainer: Any, datasets: Iterable[RowDataset], seq_len: int) -> None:
    """Have the Trainer's module checked as the run starts, if any of these isolates documents."""
    if any(dataset.isolates for dataset in datasets):
        # Transformers' models take seconds to import.
        from .guard import guard_isolation

        guard_isolation(trainer, seq_len)
