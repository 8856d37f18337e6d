"""The base of the corpora that live on the Hugging Face Hub."""

import os
from dataclasses import replace
from typing import ClassVar

from ..datamodule import LMDataModule
from ..datamodule.signature import generated_init
from ..tokens.hub_corpus import HubCorpus

__all__ = ["HubCorpus", "HubDataModule"]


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

    def make_corpus(self) -> HubCorpus:
        repo, revision = self.repo or self.corpus.repo, self.revision or self.corpus.revision
        return replace(self.corpus, repo=os.fspath(repo), revision=revision)
