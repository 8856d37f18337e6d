"""`Corpus`: where some text is, and what a document is."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from ..errors import UserError, check_choice
from ..sources.base import CutPoints, Part, Source
from ..sources.derived import HashedShare
from ..sources.objects import IterableSource
from ..sources.transform import Portable, Transformed
from ..split_names import SPLITS
from . import Recipe, TokenStore, sample_of
from .splits import Portion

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

    def _sources(self, job: "TokenizedCorpus") -> Mapping[str, Source]:
        name, key, sources = type(self).__qualname__, self.key(), {}
        for split in self.splits:
            check_choice(f"A split of {name}", split, SPLITS)
            parts = [
                IterableSource(Portable(partial(self.read, part)), None, f"{name}, part {number}")
                for number, part in enumerate(self.parts(split))
            ]
            described = {"corpus": name, "key": key, "split": split, "parts": len(parts)}
            sources[split] = _Parts([*parts], None if key is None else described, f"{name} {split}")
        return sources

    def _origins(self, job: "TokenizedCorpus") -> Mapping[str, Any]:
        """What `_tokens` needs of each of the corpus's own splits."""
        sources, transform = self._sources(job), job.transform
        if transform is None:
            return sources
        return {split: Transformed(source, transform) for split, source in sources.items()}

    def _tokens(
        self, job: "TokenizedCorpus", portion: Portion, limit: int | None, executor: Executor | None
    ) -> TokenStore:
        """All the documents of `portion`, up to `limit` tokens."""
        source, settings = job.origins[portion.origin], job.settings
        hashes = portion.low, portion.high, settings.split_seed
        if not portion.is_whole and job.transform and settings.edition > 1:
            records = HashedShare(source.source, *hashes, column=self._text_column)
            source = Transformed(records, job.transform)
        elif not portion.is_whole:
            cuts_long = self._is_several_texts and settings.split_by is None
            source = HashedShare(source, *hashes, cuts_long)
        recipe = Recipe(source, job.tokenizer, *job.markers(), limit)
        store = job.build(recipe, executor)
        if store.filtered and not len(store):
            raise UserError(
                f"transform= dropped all {store.filtered:,} records of {store.label}. It must "
                "return the text of a record to keep it."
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

    def identity(self) -> object:
        return self.key

    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        return self.listed
