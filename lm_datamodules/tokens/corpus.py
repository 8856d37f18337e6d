"""`Corpus`: where some text is, and what a document is."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import UserError, check_choice
from ..sources.base import CutPoints, Part, Source
from ..sources.hub import Repository
from ..sources.objects import IterableSource
from ..sources.paths import Names
from ..sources.transform import Portable
from ..split_names import SPLITS
from .build import Recipe
from .encoder import Encoder, Selection, TextEncoder
from .prepare import cached_store
from .record_encoder import drop_counts
from .splits import SplitRange, sample_of
from .store import TokenStore

if TYPE_CHECKING:
    from .tokenized import TokenizedCorpus


class Corpus:
    """Where some text is, and what a document is. A DataModule's `make_corpus` returns one.

    A subclass implements `read` and, to be cached, `key`. With several `parts`, it prepares in
    parallel. An executor's workers get a copy of the object.
    """

    #: The splits that it has, of "train", "val" and "test". Without "val", some text is held out.
    splits: Collection[str] = ("train",)

    def key(self) -> str | None:
        """Text that changes whenever the documents do. With None, each run tokenizes afresh."""
        return None

    def parts(self, split: str) -> Sequence[Any]:
        """What `read` is called with, such as file names. By default, just the split's name."""
        return [split]

    def read(self, part: Any) -> Iterable[str | Mapping[str, Any]]:
        """The documents of a part, as text or as records with "text", in one order every time."""
        raise NotImplementedError(f"{type(self).__name__} must implement read(part).")

    # The built-in corpora refine what follows, and so reach their readers' fast paths.

    # Whether its splits were settled earlier: none is held out unasked, and one may be empty.
    _is_split = False
    # Whether its first tokens would miss most of its sources. A limit then calls `_spread`.
    _is_ordered_by_source = False
    # Whether it is several files of plain text. Each is then held out with no regard to the rest.
    _is_several_texts = False

    @property
    def _text_column(self) -> str:
        return "text"

    @property
    def _is_chat(self) -> bool:
        """Whether documents are conversations. Each has a target, and so must each row."""
        return False

    @property
    def _keeps_records(self) -> bool:
        """Whether a split or a limit falls between documents, since half of one has no target."""
        return self._is_chat

    def _sources(self, job: "TokenizedCorpus") -> Mapping[str, Any]:
        """The `Source` of each of its own splits, or whatever a subclass's `_tokens` takes."""
        name, key, sources = type(self).__qualname__, self.key(), {}
        for split in self.splits:
            check_choice(f"A split of {name}", split, SPLITS)
            parts = [
                IterableSource(
                    Portable(partial(self.read, part)), None, f"{name}, part {n}", origin=str(n)
                )
                for n, part in enumerate(self.parts(split))
            ]
            described = {"corpus": name, "key": key, "split": split, "parts": len(parts)}
            sources[split] = _Parts([*parts], None if key is None else described, f"{name} {split}")
            if key is not None and len(parts) == 1:
                sources[split].released_key = [job.say.name, key, split]
        return sources

    def _texts(self, job: "TokenizedCorpus") -> list[Source]:
        """All its text, which the "char" tokenizer takes its alphabet from."""
        everything = Selection(job.transform)
        return [TextEncoder().select(source, everything) for source in job.sources.values()]

    def _encoder(self, job: "TokenizedCorpus") -> Encoder:
        return TextEncoder(*job.markers())

    def _tokens(
        self,
        job: "TokenizedCorpus",
        split_range: SplitRange,
        limit: int | None,
        executor: Executor | None,
    ) -> TokenStore:
        """The pipeline: source, transform, split, encoder, shards. It stops at `limit` tokens."""
        source, settings = job.sources[split_range.origin], job.settings
        selection = Selection(
            job.transform,
            split_range.low,
            split_range.high,
            settings.split_seed,
            hashes_input=bool(job.transform) and not split_range.is_whole and settings.edition > 1,
            column=self._text_column,
            cuts_long=self._is_several_texts and settings.split_by is None,
        )
        if limit and self._keeps_records:
            limit += 1  # which tells whether the last record is whole

        def recipe(source: Source) -> Recipe:
            return Recipe(job.encoder.select(source, selection), job.tokenizer, job.encoder, limit)

        if isinstance(source, _Parts) and source.released_key:
            released = recipe(replace(source, key=source.released_key))
            if (store := cached_store(released, job.cache, executor)) is not None:
                return store
        store = job.build(recipe(source), executor)
        if store.filtered and not len(store):
            raise UserError(
                f"transform= dropped all {store.filtered:,} records of {store.label}. It must "
                "return a record, or its text, to keep it."
            )
        is_needed = split_range.low == 0 or settings.edition > 1
        if not len(store) and is_needed and (counts := drop_counts(store.notes)):
            raise UserError(
                f"No record of {store.label} can be used ({'; '.join(counts)}). Raise seq_len if "
                'they are too long. With on_bad_record="error", a bad one says what is wrong.'
            )
        return store

    def _cuts_tokens(self, split_by: str | None) -> bool:
        """Whether text is held out by cutting the tokens, and not document by document."""
        return split_by == "position"

    def _eval_tokens(self, for_held_out: int | None) -> int | None:
        """The default of `max_eval_tokens`."""
        return for_held_out

    def _spread(self, store: TokenStore, limit: int, seed: int) -> TokenStore:
        """`limit` tokens of `store`, from each source in proportion."""
        return sample_of(store, limit, seed)


@dataclass
class _Parts(Source):
    listed: list[Part]
    key: object
    label: str
    # What releases called this text when the DataModule had `documents` and `corpus_key`.
    released_key: object = None

    def identity(self) -> object:
        return self.key

    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        return self.listed

    def names(self) -> Names:
        paths = [f"{self.label}/part {number}" for number in range(len(self.listed))]
        return Names(paths if len(paths) > 1 else [self.label])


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

    def _sources(self, job: "TokenizedCorpus") -> Mapping[str, Source]:
        repository = self.repository(job.cache)
        return {
            ours: repository.source(theirs, self.config, self.text_column)
            for ours, theirs in self.splits.items()
        }
