"""What a DataModule offers besides its hooks: its vocabulary and the dataset of each split."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from concurrent.futures import Executor

import torch

from ..errors import UserError
from ..loading.dataset import RowDataset
from ..loading.ranks import tell
from ..tokenization import Tokenizer
from .options import Options


class SplitsDataModule(Options, ABC):
    """A subclass says which splits there are and makes their datasets."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._datasets: dict[str, RowDataset] = {}
        self._said: set[str] = set()

    @property
    @abstractmethod
    def _tokenizer(self) -> Tokenizer: ...

    @abstractmethod
    def _splits(self) -> Collection[str]: ...

    @abstractmethod
    def _make_dataset(self, split: str, executor: Executor | None = None) -> RowDataset:
        """Open the split, building what the cache lacks."""

    @property
    def vocab_size(self) -> int:
        """One more than the largest id, added tokens included."""
        return self._tokenizer.vocab_size

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with no special tokens added."""
        return self._tokenizer.encode(text)

    def decode(self, ids: Sequence[int] | torch.Tensor) -> str:
        """The text of a row of ids, special tokens included. Ignored labels are left out."""
        known = [id_ for id_ in map(int, ids) if id_ >= 0]
        if known and max(known) >= self.vocab_size:
            raise UserError(f"The id {max(known)} is outside the vocabulary of {self.vocab_size}.")
        return self._tokenizer.decode(known)

    @property
    def train_dataset(self) -> RowDataset:
        """The training rows, unshuffled."""
        return self._dataset("train")

    @property
    def val_dataset(self) -> RowDataset:
        """The validation rows."""
        return self._dataset("val")

    @property
    def test_dataset(self) -> RowDataset:
        """The test rows or, if there is no test split, the validation rows."""
        return self._dataset("test")

    def __str__(self) -> str:
        # Lightning's own makes every loader, and so would download the corpus.
        lines = [f"{split}: {dataset.summary()}" for split, dataset in self._datasets.items()]
        return "\n  ".join([type(self).__name__, *lines])

    @property
    def _seed(self) -> int:
        return int(os.environ.get("PL_GLOBAL_SEED", 0)) if self.seed is None else self.seed

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            tell(f"{type(self).__name__} {message}")

    def _stand_in(self, split: str) -> str:
        return "val" if split == "test" and "test" not in self._splits() else split

    def _existing(self, wanted: str) -> str:
        split = self._stand_in(wanted)
        if split not in self._splits():
            raise UserError(
                f'{type(self).__name__} has no "{wanted}" split. Give it one, or hold some text '
                "out with split=(0.9, 0.1)."
            )
        if split != wanted:
            self._say_once("has no test split, so testing uses the validation rows.")
        return split

    def _dataset(self, wanted: str) -> RowDataset:
        if (split := self._existing(wanted)) not in self._datasets:
            self._datasets[split] = self._make_dataset(split)
            self._say_once(f"{split}: {self._datasets[split].summary()}")
        return self._datasets[split]
