"""The base of the corpora that live on the Hugging Face Hub."""

import os
from dataclasses import replace
from typing import Any, ClassVar

from ..datamodule import LMDataModule
from ..tokens.corpus import HubCorpus

__all__ = ["HubCorpus", "HubDataModule"]


class HubDataModule(LMDataModule):
    """A corpus on the Hugging Face Hub. A subclass sets `corpus`.

    Args:
        repo: Another repository with the same layout, or a folder that holds a copy.
        revision: A branch, tag or commit. By default, the latest.
        options: The keywords of `LMDataModule`.
    """

    corpus: ClassVar[HubCorpus]

    def __init__(
        self,
        *,
        repo: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        **options: Any,
    ) -> None:
        self.repo, self.revision = repo, revision
        super().__init__(**options)

    def make_corpus(self) -> HubCorpus:
        repo, revision = self.repo or self.corpus.repo, self.revision or self.corpus.revision
        return replace(self.corpus, repo=os.fspath(repo), revision=revision)
