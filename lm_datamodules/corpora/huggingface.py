"""Any dataset of the Hugging Face Hub, or of the `datasets` library."""

import os
from collections.abc import Iterable
from typing import Any

from ..datamodule import LMDataModule
from ..tokens.corpus import Corpus
from .datasets import HuggingFace


class HuggingFaceDM(LMDataModule):
    """A dataset on the Hub, in a folder or in hand. Its own splits are kept exactly.

    An iterable dataset, or one with a format of its own, is tokenized on every run unless
    `cache_key` gives it a name and version that no other in the cache has.

    Args:
        dataset: A Hub name, a folder (a copy of a repository, or from `save_to_disk`), or a
            `Dataset`, `DatasetDict`, `IterableDataset` or `IterableDatasetDict`.
        name: The configuration, of a repository that has several.
        text_column: The column that holds a document's text.
        revision: A branch, tag or commit on the Hub. By default, the latest.
        options: The keywords of `LMDataModule`.
    """

    def __init__(
        self,
        dataset: str | Iterable[Any] | os.PathLike[str],
        name: str | None = None,
        text_column: str = "text",
        *,
        revision: str | None = None,
        **options: Any,
    ) -> None:
        self.dataset, self.name, self.text_column = dataset, name, text_column
        self.revision = revision
        super().__init__(**options)

    def make_corpus(self) -> Corpus:
        return HuggingFace(self.dataset, self.name, self.text_column, self.revision)
