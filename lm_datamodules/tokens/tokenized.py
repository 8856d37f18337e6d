"""A corpus together with a tokenizer: its splits, their limits, and the store of each."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol, Self, TypeAlias

import numpy as np

from ..cache import cache_root, digest_of
from ..errors import UserError
from ..sources.contents import alphabet_of
from ..sources.hub import has_other_ranks, once_per_job, patiently
from ..sources.transform import Transform
from ..storage import Location
from ..tokenization import Tokenizer, TokenizerLike, load_tokenizer
from ..tokenization.base import CharTokenizer
from ..tokenization.loading import snapshot
from .build import Recipe
from .corpus import Corpus
from .encoder import Encoder
from .file_groups import File, FileGroups
from .prepare import prepare_store
from .splits import SplitRange, sample_of, split_ranges_of
from .store import TokenStore

# Without a limit, holding out documents would read all of a corpus of any size.
HELD_OUT_TOKENS = 10_000_000
_DERIVED = {"derived": True}

Builder: TypeAlias = Callable[[Recipe, Executor | None], TokenStore]


class Logger(Protocol):
    """Logs a message in the name of a DataModule."""

    name: str

    def __call__(self, message: str, level: int = ...) -> None: ...


class NoTokenizerError(UserError, AttributeError):
    """Also an AttributeError, so that `getattr(data, name, None)` finds that there is none."""


@dataclass(kw_only=True)
class Settings:
    """The keywords of a DataModule that decide its tokens, and what follows from the others."""

    tokenizer: str | os.PathLike[str] | Tokenizer | None = None
    add_bos: bool | None = None
    add_eos: bool = True
    bos_token: str | None = None
    eos_token: str | None = None
    pad_token: str | None = None
    special_tokens: Sequence[str] | None = None
    transform: Callable[[dict[str, Any]], Any] | None = None
    cache_key: str | None = None
    split: str | Sequence[float] | None = None
    split_seed: int = 0
    split_by: str | None = None
    max_train_tokens: int | None = None
    max_eval_tokens: int | None = None
    limit_by: str = "first"
    storage_options: Mapping[str, Any] | None = None
    cache_dir: str | os.PathLike[str] | None = None
    # It stands for `transform` in the cache: `cache_key`, unless the function is a mixture's.
    transform_key: str | None = field(default=None, metadata=_DERIVED)
    # For a corpus whose records must stay whole.
    longest_record: int = field(default=0, metadata=_DERIVED)
    needs_bos: bool = field(default=False, metadata=_DERIVED)
    # A run goes on under the edition of the defaults that it began with. See docs/formats.md.
    edition: int = field(default=2, metadata=_DERIVED)


class TokenizedCorpus:
    """A corpus with a tokenizer, which gives the store of each split.

    Nothing is listed, loaded or read until it is needed, and nothing twice.
    """

    def __init__(
        self,
        make_corpus: Callable[[], Corpus],
        settings: Settings,
        tokenizers: dict[Any, Tokenizer],
        say: Logger,
    ) -> None:
        self.settings = settings
        self.say = say
        # What `file_records` gave in the run that this one goes on from.
        self.saved_files: list[Any] = []
        # Those of that run's other sources, in case this is one of them under a new name.
        self.other_files: list[list[Any]] = []
        self.may_restart = False
        # For a lot of added files: the corpus that they were added to, and their group's number.
        self.first, self.group = self, 0
        self._files: FileGroups | None = None
        self._saved: list[Any] = []
        self._added: list[TokenizedCorpus] = []
        self._train: tuple[list[TokenStore], list[Any]] | None = None
        self.cache = cache_root(settings.cache_dir)
        self.build: Builder = partial(_in_cache, self.cache)
        self._make_corpus = make_corpus
        # Those loaded so far, by this corpus or by others that are mixed with it.
        self._tokenizers = tokenizers
        self._stores: dict[tuple[SplitRange, int | None], TokenStore] = {}

    @cached_property
    def corpus(self) -> Corpus:
        return self._make_corpus()

    @cached_property
    def sources(self) -> Mapping[str, Any]:
        return self.corpus._sources(self)

    @cached_property
    def encoder(self) -> Encoder:
        return self.corpus._encoder(self)

    @cached_property
    def split_ranges(self) -> dict[str, SplitRange]:
        if self.corpus._is_split and self.settings.split is None:
            return {split: SplitRange(split) for split in self.sources}
        return split_ranges_of(self.sources, self.settings.split)

    @cached_property
    def transform(self) -> Transform | None:
        settings = self.settings
        if settings.transform is None:
            return None
        return Transform(settings.transform, settings.transform_key, settings.edition == 1)

    @property
    def samples(self) -> bool:
        """Whether a limit draws from the whole of a split, which is then all tokenized."""
        is_ordered = self.corpus._is_ordered_by_source and self.settings.edition > 1
        return is_ordered or self.settings.limit_by == "sample"

    @cached_property
    def tokenizer(self) -> Tokenizer:
        settings, spec = self.settings, self.settings.tokenizer
        added = tuple(settings.special_tokens or ())
        tokens = settings.bos_token, settings.eos_token, settings.pad_token, added
        if spec is None:
            raise NoTokenizerError(
                "This DataModule has no tokenizer, so it does not know its vocabulary. Pass the "
                'one that wrote the files, such as tokenizer="openai-community/gpt2".'
            )
        if spec == "char":
            lacks_bos = (settings.add_bos or settings.needs_bos) and not settings.bos_token
            needs_marker = bool(lacks_bos or (settings.add_eos and not settings.eos_token))
            with self._reading():
                alphabet = alphabet_of(self.corpus._texts(self), self.cache)
            spec = CharTokenizer(alphabet, with_marker=needs_marker)
        if (spec, tokens) not in self._tokenizers:
            self._tokenizers[spec, tokens] = load_shared_tokenizer(spec, self.cache, *tokens)
        return self._tokenizers[spec, tokens]

    def refresh(self, lists_again: bool) -> None:
        """The files, or the repository's commit, may have changed since this object last looked."""
        self._stores = {key: store for key, store in self._stores.items() if store.is_temporary}
        self._train = None
        if lists_again:
            self._files, self._added = None, []
        for added in self._added:
            added.refresh(lists_again=False)
        for name in (
            ("corpus", "sources", "split_ranges", "tokenizer", "encoder") if lists_again else ()
        ):
            vars(self).pop(name, None)

    def building_with(self, build: Builder) -> Self:
        """A fresh look at the same corpus, whose stores `build` makes in place of the cache."""
        job = copy.copy(self)
        job.refresh(lists_again=True)
        job.build, job.first = build, job
        return job

    def own_files(
        self, find: Callable[[], dict[str, list[Any]]], path_of: Callable[[Any], Location]
    ) -> dict[str, list[Any]]:
        """Of the files that `find` lists by split, those of this group."""
        if self._files is None:
            found = {s: [File.of(one, path_of(one)) for one in some] for s, some in find().items()}
            self._files, self._saved = (
                FileGroups(found, self.saved_files, self.cache),
                self.saved_files,
            )
            is_own = self.saved_files and not self._files.changes
            for saved in () if is_own else self.other_files:
                if not (files := FileGroups(found, saved, self.cache)).changes:
                    self._files, self._saved = files, saved
            for note in self._files.notes:
                self.say(note)
        group = self._files.groups[0] | self._files.groups[self.group]
        return {split: [file.item for file in files] for split, files in group.items()}

    @property
    def has_some_files(self) -> bool:
        """Whether `own_files` leaves any out."""
        return self._files is not None and self._files.groups != [self._files.found]

    def markers(self, with_eos: bool = True) -> tuple[int | None, int | None]:
        """The ids to put before and after each document."""
        tokenizer, settings = self.tokenizer, self.settings
        add_bos = bool(tokenizer.prefix) if settings.add_bos is None else settings.add_bos
        add_eos = settings.add_eos and with_eos
        wanted = {"bos": (add_bos, tokenizer.bos_id), "eos": (add_eos, tokenizer.eos_id)}
        for role, (is_added, id_) in wanted.items():
            if is_added and id_ is None:
                raise UserError(
                    f"The tokenizer {tokenizer.name} has no {role.upper()} token to mark documents "
                    f'with. Name one of its tokens with {role}_token="...", or pass '
                    f"add_{role}=False."
                )
        return tokenizer.bos_id if add_bos else None, tokenizer.eos_id if add_eos else None

    def store(self, split: str, executor: Executor | None = None) -> TokenStore:
        """Open the split as it was at the run's start, building what the cache lacks."""
        if self.sources and self._files and self._files.changes and self.has_some_files:
            self.train_stores(executor)  # which settles what the files of the start are
        return self._store(split, executor)

    def _store(self, split: str, executor: Executor | None) -> TokenStore:
        settings, split_range = self.settings, self.split_ranges[split]
        is_cut = not split_range.is_whole and self.corpus._cuts_tokens(settings.split_by)
        limit, is_sampled = settings.max_train_tokens, self.samples
        if split != "train":
            for_held_out = None if split_range.is_whole or is_cut else HELD_OUT_TOKENS
            limit = settings.max_eval_tokens or self.corpus._eval_tokens(for_held_out)
        if is_cut:
            whole = self._tokens(SplitRange(split_range.origin), None, executor)
            store = self._by_position(whole, split_range)
        else:
            store = self._tokens(split_range, None if is_sampled else limit, executor)
        if limit is not None and is_sampled and len(store) > limit:
            self.say(f"{split}: a sample from all {len(store):,} tokens.")
            draw = sample_of if settings.limit_by == "sample" else self.corpus._spread
            store = draw(store, limit, settings.split_seed)
        elif limit is not None and not is_sampled and len(store) >= limit:
            store = self._first(store, limit)
            self.say(
                f"{split}: only the first {limit:,} tokens. Set "
                f"max_{'train' if split == 'train' else 'eval'}_tokens for more, or "
                'limit_by="sample" to draw them from the whole split.'
            )
        may_be_empty = self.corpus._is_split if split_range.is_whole else settings.edition == 1
        if not len(store) and not self.group and (split == "train" or not may_be_empty):
            raise self._empty(split, store.label, executor)
        return store

    def train_stores(self, executor: Executor | None = None) -> list[TokenStore]:
        """The training tokens of each group of files: see `file_records`."""
        return self._trained(executor)[0]

    def file_records(self) -> list[Any]:
        """Plain values for each group of files: those of the run's start, then each lot added."""
        return self._trained(None)[1]

    def _trained(self, executor: Executor | None) -> tuple[list[TokenStore], list[Any]]:
        if self._train is None:
            stores = self._as_saved(executor) if self.sources and self._files else None
            stores = stores or [self._store("train", executor)]
            tokens = [store.fingerprint for store in stores]
            self._train = stores, self._files.records(tokens) if self._files else []
        return self._train

    def _as_saved(self, executor: Executor | None) -> list[TokenStore] | None:
        """Each group's tokens, checked against its record. None if all files are now one group."""
        files, saved, stores = self._files, self._saved, list[TokenStore]()
        assert files is not None
        may_restart = self.may_restart or not self.saved_files
        is_same = files.is_complete
        for number in range(len(files.groups) if is_same else 0):
            stores.append(self._next_store(stores, executor))
            if number >= len(saved) or digest_of(stores[-1].fingerprint) == saved[number]["tokens"]:
                continue
            # If no file is the cause, the run's plan will say what is.
            if may_restart or files.changes or files.touched or number:
                is_same = False
                break
            saved = []
        if is_same:
            return stores
        if not may_restart and (len(saved) > 1 or not files.changes):
            raise files.error()
        self.refresh(lists_again=True)
        self._files, self._saved, self._stores = FileGroups(files.found, [], self.cache), [], {}
        # The same text may have been divided into other files.
        tokens = digest_of(self._store("train", executor).fingerprint)
        if may_restart or tokens == saved[0]["tokens"]:
            return None
        self.refresh(lists_again=True)
        raise files.error()

    def _next_store(self, before: list[TokenStore], executor: Executor | None) -> TokenStore:
        """The tokens of the group after those, within what they leave of the limit."""
        if not before:
            return self._store("train", executor)
        limit = self.settings.max_train_tokens
        if limit is not None and (limit := limit - sum(map(len, before))) <= 0:
            self.say("has reached max_train_tokens, so the files that were added are not read.")
            return before[0].select([])
        if len(self._added) < len(before):
            job = TokenizedCorpus(self._make_corpus, copy.copy(self.settings), {}, self.say)
            job.first, job.group, job.build, job._files = self, len(before), self.build, self._files
            job.settings.max_train_tokens, job.split_ranges = limit, self.split_ranges
            if self.settings.tokenizer is not None:
                job.tokenizer = self.tokenizer
            self._added.append(job)
            job.sources  # noqa: B018 (a corpus learns what its files are as it lists them)
        return self._added[len(before) - 1]._store("train", executor)

    def _by_position(self, whole: TokenStore, split_range: SplitRange) -> TokenStore:
        if not self.corpus._keeps_records or not len(whole):
            return whole.view(*split_range.bounds(len(whole)))
        bounds = np.concatenate([[0], *whole.document_ends()])
        first, stop = split_range.bounds(len(bounds) - 1)
        return whole.view(int(bounds[first]), int(bounds[stop]))

    def _first(self, store: TokenStore, limit: int) -> TokenStore:
        if not self.corpus._keeps_records or len(store) == limit:
            return store.view(0, limit)
        if not (stop := store.document_at(limit)[0]) and not self.group:
            raise UserError(
                f"The first record of {store.label} is over the limit of {limit:,} tokens. "
                "Raise max_train_tokens= or max_eval_tokens=."
            )
        return store.view(0, stop)

    def _empty(self, split: str, label: str, executor: Executor | None) -> UserError:
        split_range, is_chat = self.split_ranges[split], self.corpus._is_chat
        what = "conversation" if is_chat else "text"
        if split_range.is_whole or (
            split == "train" and not len(self._tokens(SplitRange("train"), None, executor))
        ):
            column = "" if is_chat else ", and that text_column= is right"
            return UserError(
                f"There is no {split} {what} in {label}. Check that it is not empty{column}."
            )
        cause = "all of it was held out" if split == "train" else "none of it was held out"
        return UserError(
            f"There is no {split} {what} in {label}: there is so little to divide that {cause}. "
            "Pass split=(1, 0) to train on all of it, or validation data of its own, or "
            'split_by="position" to hold out its end.'
        )

    def _tokens(
        self, split_range: SplitRange, limit: int | None, executor: Executor | None
    ) -> TokenStore:
        if (split_range, limit) not in self._stores:
            with self._reading():
                self._stores[split_range, limit] = self.corpus._tokens(
                    self, split_range, limit, executor
                )
        return self._stores[split_range, limit]

    def _reading(self) -> AbstractContextManager[None]:
        return self.transform.in_use() if self.transform else nullcontext()


def _in_cache(cache: Path, recipe: Recipe, executor: Executor | None) -> TokenStore:
    return prepare_store(recipe, cache, executor)


def load_shared_tokenizer(spec: TokenizerLike, cache: Path, *tokens: Any) -> Tokenizer:
    """As `load_tokenizer`, but one rank asks the Hub and the others take its snapshot."""
    is_name = isinstance(spec, str) and spec not in ("byte", "char")
    if is_name and not os.path.exists(os.path.expanduser(str(spec))) and has_other_ranks():
        load = partial(load_tokenizer, spec)
        # One that is written in Python has no snapshot, so each rank loads it.
        spec = once_per_job(["tokenizer", spec], lambda: snapshot(patiently(load)), cache) or spec
    return patiently(partial(load_tokenizer, spec, *tokens))
