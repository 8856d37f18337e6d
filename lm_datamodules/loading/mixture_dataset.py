"""Several datasets' rows as one dataset."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..reporting import counted
from ..tokens.token_store import Stored
from .dataset import ChunkedDataset, RowDataset
from .order import Order
from .token_rows import TokenRows


class MixtureDataset(RowDataset):
    """A draw numbers the sources' rows end to end. An index is a place in `order`, if given."""

    def __init__(
        self, sources: dict[str, ChunkedDataset], notes: dict[str, str], order: Order | None = None
    ) -> None:
        self.sources, self._order = sources, order
        self._notes = notes
        self._datasets = list(sources.values())
        self._bounds = np.cumsum([0, *map(len, self._datasets)])
        self.batch_format = self._datasets[0].batch_format
        self.is_remote = any(dataset.is_remote for dataset in self._datasets)
        self.layout = self._datasets[0].layout
        self.pads = any(dataset.pads for dataset in self._datasets)
        self.is_ragged = any(dataset.is_ragged for dataset in self._datasets)
        self.is_plain = all(dataset.is_plain for dataset in self._datasets)
        # One batch has one form, so if any source has positions then all do.
        self._isolates = any(dataset.rows.isolates for dataset in self._datasets)

    def __len__(self) -> int:
        return self._order.epoch_rows if self._order else int(self._bounds[-1])

    def draws_at(self, indexes: Sequence[int]) -> NDArray[np.int64]:
        positions = super().draws_at(indexes)
        return self._order.draws(positions) if self._order else positions

    def locate(self, draws: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The number of each draw's source, and the draw as that source knows it."""
        passes, rows = np.divmod(draws, self._bounds[-1])
        numbers = self._bounds.searchsorted(rows, "right") - 1
        firsts = self._bounds[numbers]
        return numbers, passes * (self._bounds[numbers + 1] - firsts) + rows - firsts

    @property
    def by_source(self) -> dict[str, ChunkedDataset]:
        return self.sources

    def lengths(self, draws: NDArray[np.int64]) -> NDArray[np.int64]:
        lengths = np.empty_like(draws)
        for which, dataset, own in self._divided(draws):
            lengths[which] = dataset.lengths(own)
        return lengths

    def origins(self, draws: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        sources, indexes = np.empty_like(draws), np.empty_like(draws)
        for which, dataset, own in self._divided(draws):
            sources[which], indexes[which] = dataset.origins(own)
        return sources, indexes

    def stored(self, draws: NDArray[np.int64]) -> Stored | None:
        if not self.is_plain:
            return None
        places, parts = [], []
        for which, dataset, own in self._divided(draws):
            if (part := dataset.stored(own)) is None:
                return None
            places.append(which)
            parts.append(part)
        if len({part.dtype for part in parts}) > 1:
            return None
        maps, starts = np.empty(len(draws), object), np.empty_like(draws)
        for which, part in zip(places, parts, strict=True):
            maps[which], starts[which] = part.maps, part.places
        checked = min((part.vocab_size for part in parts if part.vocab_size), default=None)
        return parts[0]._replace(maps=maps, places=starts, vocab_size=checked)

    def expect(self, draws: NDArray[np.int64]) -> None:
        for _, dataset, own in self._divided(draws):
            dataset.expect(own)

    def _divided(self, draws: NDArray[np.int64]) -> Iterator[tuple[Any, ChunkedDataset, Any]]:
        """For each source among `draws`: which they are, its dataset, and its own draws."""
        numbers, own = self.locate(draws)
        for number in set(numbers.tolist()):
            yield (which := np.flatnonzero(numbers == number)), self._datasets[number], own[which]

    def read(self, draws: NDArray[np.int64], is_blank: bool = False) -> TokenRows:
        blocks = [(which, rows.read(own, is_blank)) for which, rows, own in self._divided(draws)]
        shape = len(draws), max(block.tokens.shape[1] for _, block in blocks)
        is_ragged = any(block.tokens.shape[1] < shape[1] for _, block in blocks)
        merged = TokenRows(np.empty(shape, np.int64))
        if is_ragged:
            merged.tokens[:] = self.layout.pad
        if is_ragged or any(block.is_target is not None for _, block in blocks):
            merged.is_real, merged.is_target = np.zeros((2, *shape), bool)
        if self._isolates:
            merged.positions = np.tile(np.arange(shape[1]), (len(draws), 1))
        for which, block in blocks:
            place = which, slice(block.tokens.shape[1])
            merged.tokens[place] = block.tokens
            if merged.is_real is not None and merged.is_target is not None:
                merged.is_real[place] = True if block.is_real is None else block.is_real
                merged.is_target[place] = True if block.is_target is None else block.is_target
            if merged.positions is not None and block.positions is not None:
                merged.positions[place] = block.positions
        return merged

    def identity(self) -> dict[str, Any]:
        return {
            f"{name}'s {key}": value
            for name, dataset in self.sources.items()
            for key, value in (dataset.identity() | {"share": self._notes.get(name)}).items()
        }

    def summary(self) -> str:
        lines = [
            f"  {name}: {dataset.summary()}{self._notes.get(name, '')}"
            for name, dataset in self.sources.items()
        ]
        return "\n".join([counted(len(self), "row"), *lines])
