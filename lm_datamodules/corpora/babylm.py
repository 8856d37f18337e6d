"""BabyLM."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from ..datamodule import LMDataModule
from ..errors import UserError
from ..sources.base import Source
from ..sources.files import FileSource
from ..sources.hub import HubSource, Repository
from ..sources.paths import PathsLike, find_files
from ..sources.text_file import TextOptions
from ..storage import Location, locate
from ..tokens import TokenStore
from ..tokens.corpus import Corpus
from ..tokens.tokenized import TokenizedCorpus

_ENDINGS = {"train": "train", "val": "dev", "test": "test"}


class BabyLMDM(LMDataModule):
    """The BabyLM challenge's text, of the kind and amount a child meets. A file is a document.

    Args:
        path: A folder with `*.train`, `*.dev` and `*.test` files at any depth, in place of the Hub.
        use_only: Keep the files whose names contain one of these, such as ["childes"].
        repo: Of the training files. "BabyLM-community/BabyLM-2026-Strict" is ten times the size.
        revision: Of `repo`.
        val_repo: Of the validation files.
        test_repo: Of the test files.
        options: The keywords of `LMDataModule`.
    """

    def __init__(
        self,
        path: PathsLike | None = None,
        *,
        use_only: str | Sequence[str] | None = None,
        repo: str | os.PathLike[str] = "BabyLM-community/BabyLM-2026-Strict-Small",
        revision: str | None = None,
        val_repo: str | os.PathLike[str] = "BabyLM-community/BabyLM-dev",
        test_repo: str | os.PathLike[str] = "BabyLM-community/BabyLM-Test",
        **options: Any,
    ) -> None:
        self.path, self.use_only, self.repo = path, use_only, repo
        self.revision, self.val_repo, self.test_repo = revision, val_repo, test_repo
        super().__init__(**options)

    def make_corpus(self) -> Corpus:
        repos = [os.fspath(repo) for repo in (self.repo, self.val_repo, self.test_repo)]
        return _BabyLM(self.path, self.use_only, repos, self.revision)


@dataclass
class _BabyLM(Corpus):
    path: PathsLike | None
    use_only: str | Sequence[str] | None
    repos: list[str]
    revision: str | None

    _is_ordered_by_source = True

    def _sources(self, job: TokenizedCorpus) -> dict[str, Source]:
        sources: dict[str, Source] = {}
        found = (
            find_files(
                self.path,
                "path",
                lambda f: bool(_split_of(f)),
                options=job.settings.storage_options,
            )
            if self.path
            else None
        )
        for split, repo in zip(_ENDINGS, self.repos, strict=True):
            if found is None:
                named = (self.revision, "repo") if split == "train" else (None, f"{split}_repo")
                repository = Repository(repo, job.cache, *named)
                files = {locate(file.name): file for file in repository.files()}
                chosen = [
                    files[path]
                    for path in self._chosen(
                        sorted(files, key=lambda file: file.parts), split, repo
                    )
                ]
                sources[split] = HubSource(repository, chosen, TextOptions(), repo)
            elif paths := self._chosen(found, split, self.path):
                sources[split] = FileSource(paths, TextOptions())
                if split == "train":
                    self._is_several_texts = len(paths) > 1 and job.settings.edition > 1
        return sources

    def _chosen(self, paths: list[Location], split: str, place: object) -> list[Location]:
        paths = [path for path in paths if _split_of(path) == split]
        wanted = [self.use_only] if isinstance(self.use_only, str) else self.use_only or [""]
        # A folder may have only training files. Then, and only then, some text is held out.
        may_be_absent = split != "train" and self.path is not None and not paths
        for part in () if may_be_absent else wanted:
            if not any(part.lower() in path.name.lower() for path in paths):
                names = ", ".join(path.name for path in paths) or "none"
                raise UserError(
                    f"{place} has no *{part and part + '*'}.{_ENDINGS[split]} file (found: "
                    f"{names}). Check use_only=, and the path or repository."
                )
        return [path for path in paths if any(part.lower() in path.name.lower() for part in wanted)]

    def _spread(self, store: TokenStore, limit: int, seed: int) -> TokenStore:
        """The start of each file."""
        bounds = [0, *(int(end) for ends in store.document_ends() for end in ends)]
        spans = [
            (start, start + stop * limit // len(store) - start * limit // len(store))
            for start, stop in pairwise(bounds)
        ]
        return store.select(spans)

    def _cuts_tokens(self, split_by: str | None) -> bool:
        return split_by == "position" if split_by else not self._is_several_texts


def _split_of(path: Location) -> str | None:
    for split, ending in _ENDINGS.items():
        if re.search(rf"\.{ending}(\.txt)?$", path.name, re.IGNORECASE):
            return split
    return None
