"""The base of the corpora that live on the Hugging Face Hub."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from ..datamodule import LMDataModule
from ..datamodule.signature import generated_init
from ..sources.base import Source
from ..sources.hub import Repository


@dataclass(frozen=True)
class HubCorpus:
    """Where a corpus is on the Hub.

    Args:
        repo: The dataset repository.
        config: Its configuration, if it has several.
        splits: The repository's name for each of "train", "val" and "test" that it has.
        text_column: The column that holds a document's text.
    """

    repo: str
    config: str | None = None
    splits: Mapping[str, str] = field(default_factory=lambda: {"train": "train"})
    text_column: str = "text"


@generated_init(kw_only=True)
class HubDataModule(LMDataModule):
    """A corpus on the Hugging Face Hub. A subclass sets `corpus`.

    Args:
        repo: Another repository with the same layout, or a folder that holds a copy.
        revision: A branch, tag or commit. By default, the latest.
    """

    corpus: ClassVar[HubCorpus]

    repo: str | os.PathLike[str] | None = None
    revision: str | None = None

    def _repository(self) -> Repository:
        return Repository(os.fspath(self.repo or self.corpus.repo), self._cache, self.revision)

    def _config(self) -> str | None:
        return self.corpus.config

    def _find_sources(self) -> dict[str, Source]:
        repository = self._repository()
        return {
            ours: repository.source(theirs, self._config(), self.corpus.text_column)
            for ours, theirs in self.corpus.splits.items()
        }
