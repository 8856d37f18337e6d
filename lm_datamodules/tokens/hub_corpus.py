"""A corpus on the Hugging Face Hub."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from ..sources.base import Source
from ..sources.hub import Repository
from .corpus import Corpus
from .tokenized import TokenizedCorpus


@dataclass(frozen=True)
class HubCorpus(Corpus):
    """Where a corpus is on the Hub.

    Args:
        repo: The dataset repository, or a folder that holds a copy.
        config: Its configuration, if it has several.
        splits: The repository's name for each of "train", "val" and "test" that it has.
        text_column: The column that holds a document's text.
        revision: A branch, tag or commit. By default, the latest.
    """

    repo: str
    config: str | None = None
    splits: Mapping[str, str] = field(default_factory=lambda: {"train": "train"})
    text_column: str = "text"
    _: KW_ONLY
    revision: str | None = None

    @property
    def _text_column(self) -> str:
        return self.text_column

    def repository(self, cache: Path) -> Repository:
        return Repository(self.repo, cache, self.revision)

    def _sources(self, job: TokenizedCorpus) -> Mapping[str, Source]:
        repository = self.repository(job.cache)
        return {
            ours: repository.source(theirs, self.config, self.text_column)
            for ours, theirs in self.splits.items()
        }
