"""Any dataset of the Hugging Face Hub, or of the `datasets` library."""

import os
from collections.abc import Iterable
from dataclasses import KW_ONLY
from typing import Any

from ..datamodule import LMDataModule
from ..datamodule.signature import generated_init
from ..tokens.corpus import Corpus
from .datasets import HuggingFace


@generated_init()
class HuggingFaceDM(LMDataModule):
    """A dataset on the Hub, in a folder or in hand. Its own splits are kept exactly.

    Args:
        dataset: A Hub name, a folder (a copy of a repository, or from `save_to_disk`), or a
            `Dataset`, `DatasetDict`, `IterableDataset` or `IterableDatasetDict`.
        name: The configuration, of a repository that has several.
        text_column: The column that holds a document's text.
        revision: A branch, tag or commit on the Hub. By default, the latest.
        cache_key: For an iterable dataset or one with a format of its own, which is otherwise
            tokenized on every run: a name for this dataset and its version, which no other in the
            cache has. It stands for `transform` too.
    """

    dataset: str | Iterable[Any] | os.PathLike[str]
    name: str | None = None
    text_column: str = "text"
    _: KW_ONLY
    revision: str | None = None

    def make_corpus(self) -> Corpus:
        return HuggingFace(self.dataset, self.name, self.text_column, self.revision)
