"""A Hub repository, a saved dataset or a dataset in hand, as a corpus."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import UserError, first_line
from ..sources.base import Source
from ..sources.hub import Repository
from ..sources.objects import IterableSource, source_of
from ..split_names import match_splits
from ..tokens.corpus import Corpus
from ..tokens.tokenized import TokenizedCorpus


@dataclass
class HuggingFace(Corpus):
    dataset: Any
    name: str | None
    text_column: str
    revision: str | None
    # What the user calls `dataset`.
    argument: str = "dataset"

    @property
    def _text_column(self) -> str:
        return self.text_column

    def _sources(self, job: TokenizedCorpus) -> dict[str, Source]:
        if not isinstance(self.dataset, str | os.PathLike):
            return self._from_objects(job, self.dataset, self.argument)
        path = Path(self.dataset).expanduser()
        if path.is_file():
            raise UserError(f"dataset={str(path)!r} is a file. Use TextFilesDM, or pass a folder.")
        if is_saved_dataset(path):
            return self._from_objects(job, _load_saved(path), str(path))
        repository = Repository(os.fspath(self.dataset), job.cache, self.revision, self.argument)
        return _keep_splits(
            job, repository.splits(self.name), partial(self._from_repository, repository)
        )

    def _from_repository(self, repository: Repository, split: str) -> Source:
        if repository.is_plain_files(self.name):
            return repository.source(split, self.name, self.text_column)
        label = " ".join(filter(None, (repository.repo, self.name, split)))
        return IterableSource(
            partial(repository.stream, split, self.name, self.text_column, label),
            {"streamed": label, "commit": repository.commit, "column": self.text_column},
            label,
        )

    def _from_objects(self, job: TokenizedCorpus, dataset: Any, label: str) -> dict[str, Source]:
        from datasets import Dataset, IterableDataset

        if self.name is not None or self.revision is not None:
            raise UserError("name= and revision= choose from a repository. Leave them out here.")
        splits = dataset if isinstance(dataset, Mapping) else {"train": dataset}
        if not all(isinstance(rows, Dataset | IterableDataset) for rows in splits.values()):
            raise UserError(
                f"dataset= is of type {type(dataset).__name__}. Pass a Hub name, a folder, or a "
                'dataset such as Dataset.from_dict({"text": texts}).'
            )

        def source(split: str) -> Source:
            key = job.settings.cache_key and [job.settings.cache_key, str(split), self.text_column]
            if key and self.argument != "dataset":  # one key may stand for several arguments
                key = [*key, self.argument]
            return source_of(splits[split], self.text_column, f"{label} {split}", key)

        sources = _keep_splits(job, splits, source)
        if any(isinstance(s, IterableSource) and s.key is None for s in sources.values()):
            job.say(
                "cannot tell when an iterable or transformed dataset changes, so each run "
                'tokenizes it again. To cache it, pass cache_key="its-own-name-and-version".'
            )
        return sources


def is_saved_dataset(folder: Path) -> bool:
    return any((folder / marker).is_file() for marker in ("dataset_dict.json", "state.json"))


def _keep_splits(
    job: TokenizedCorpus, theirs: Collection[str], source: Callable[[str], Source]
) -> dict[str, Source]:
    kept = match_splits(theirs, job.settings.split is not None, job.say)
    sources = {name: source(name) for name in set(kept.values())}
    return {ours: sources[name] for ours, name in kept.items()}


def _load_saved(folder: Path) -> Any:
    from datasets import load_from_disk

    try:
        return load_from_disk(os.fspath(folder.absolute()))
    except (OSError, ValueError, KeyError) as error:
        raise UserError(
            f"{folder} is not a whole saved dataset ({first_line(error)}). Save or copy it again."
        ) from error
