"""LMDataModule: from a corpus's text to its rows."""

import logging
import os
from collections.abc import Collection, Iterable
from concurrent.futures import Executor
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar

from ..cache import cache_root
from ..chunking import Chunking, Layout, Packed
from ..errors import UserError
from ..loading.dataset import ChunkedDataset
from ..loading.ranks import tell
from ..sources.alphabet import alphabet_of
from ..sources.base import Source
from ..sources.held_out import HashedShare
from ..sources.iterables import IterableSource
from ..store import Recipe, TokenStore, load_shared_tokenizer, prepare_store, sample_of
from ..tokenization import Tokenizer
from ..tokenization.characters import CharTokenizer
from ..tokenization.loading import snapshot
from .hooks import RowsDataModule
from .hparams import NOT_SAVED, plain
from .splits import Share, plan_splits

DEFAULT_EVAL_TOKENS = 10_000_000


class LMDataModule(RowsDataModule):
    """The base of every corpus: tokenizes it once, then serves sharded, seeded, resumable rows.

    A new corpus implements `documents` and, to be cached between runs, `corpus_key`.
    """

    #: The splits that `documents` knows, of "train", "val" and "test".
    corpus_splits: ClassVar[tuple[str, ...]] = ("train",)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._uncached: dict[tuple[Share, int | None], TokenStore] = {}
        if not isinstance(self.tokenizer, str | os.PathLike | None):
            # Read now: the caller may go on to change the object.
            saved = snapshot(self._tokenizer)
            if "tokenizer" in self.hparams:
                self.hparams["tokenizer"] = plain(saved or NOT_SAVED)

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name in ("tokenizer", "bos_token", "eos_token", "pad_token"):
            vars(self).pop("_tokenizer", None)

    def documents(self, split: str) -> Iterable[str]:
        """The text of each document of one of `corpus_splits`, in the same order every time."""
        raise NotImplementedError(f"{type(self).__name__} must implement documents(split).")

    def corpus_key(self) -> str | None:
        """Text that changes whenever the documents do. With None, each run tokenizes afresh."""
        return None

    def prepare_data(self, executor: Executor | None = None) -> None:
        self._forget()
        super().prepare_data(executor)

    def _forget(self) -> None:
        """The files, or the repository's commit, may have changed since this object last looked."""
        vars(self).pop("_sources", None)
        if self._uses_characters:
            vars(self).pop("_tokenizer", None)

    @property
    def _cache(self) -> Path:
        return cache_root(self.cache_dir)

    @property
    def _uses_characters(self) -> bool:
        return isinstance(self.tokenizer, str) and self.tokenizer == "char"

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        spec = self.tokenizer
        if self._uses_characters:
            chunkings = (self._chunking("train"), self._chunking("val"))
            needs_bos = self.add_bos or any(getattr(c, "start_with_bos", False) for c in chunkings)
            needs_marker = (self.add_eos and not self.eos_token) or (
                needs_bos and not self.bos_token
            )
            alphabet = alphabet_of(list(self._sources.values()), self._cache)
            spec = CharTokenizer(alphabet, with_marker=bool(needs_marker))
        tokens = self.bos_token, self.eos_token, self.pad_token
        return load_shared_tokenizer(spec, self._cache, *tokens)

    @cached_property
    def _sources(self) -> dict[str, Source]:
        return self._find_sources()

    def _find_sources(self) -> dict[str, Source]:
        """The corpus's own splits."""
        kind, key = type(self), self.corpus_key()
        return {
            split: IterableSource(
                partial(self.documents, split),
                None if key is None else [kind.__qualname__, key, split],
                f"{kind.__name__} {split}",
            )
            for split in self.corpus_splits
        }

    def _default_split_by(self) -> str:
        return "document"

    def _default_eval_tokens(self, share: Share) -> int | None:
        """Without a limit, holding out documents would read all of a corpus of any size."""
        return None if share.is_whole or self._is_cut_by_position(share) else DEFAULT_EVAL_TOKENS

    def _default_chunking(self, split: str) -> Chunking:
        return Packed()

    def _chunking(self, split: str) -> Chunking:
        chunking = self.chunking or self._default_chunking(split)
        return chunking if split == "train" else self.eval_chunking or chunking.for_evaluation()

    def _shares(self) -> dict[str, Share]:
        return plan_splits(self._sources, self.split)

    def _splits(self) -> Collection[str]:
        return self._shares()

    def _is_cut_by_position(self, share: Share) -> bool:
        return not share.is_whole and (self.split_by or self._default_split_by()) == "position"

    def _make_dataset(self, split: str, executor: Executor | None = None) -> ChunkedDataset:
        sample = None if split == "train" else self.max_eval_samples
        store = self._store(split, executor)
        chunking, drops = self._chunking(split), self.drop_targetless_rows
        return ChunkedDataset(store, chunking, self._layout(), self.batch_format, sample, drops)

    def _layout(self) -> Layout:
        bos, pad = self._bos_and_pad()
        overlap = int(self.batch_format == "xy")
        return Layout(self.seq_len, overlap, self._seed, bos, pad, self._cache)

    def _bos_and_pad(self) -> tuple[int | None, int]:
        tokenizer = self._tokenizer
        pads = (tokenizer.pad_id, tokenizer.eos_id, 0)
        return tokenizer.bos_id, next(id_ for id_ in pads if id_ is not None)

    def _store(self, split: str, executor: Executor | None = None) -> TokenStore:
        share = self._shares()[split]
        limit = self.max_train_tokens
        if split != "train":
            limit = self.max_eval_tokens or self._default_eval_tokens(share)
        is_sampled = self.limit_by == "sample"
        if self._is_cut_by_position(share):
            whole = self._tokens(Share(share.origin), None, executor)
            store = whole.view(*share.bounds(len(whole)))
        else:
            store = self._tokens(share, None if is_sampled else limit, executor)
        if limit is not None and is_sampled and len(store) > limit:
            self._say_once(f"{split}: a sample from all {len(store):,} tokens.")
            store = sample_of(store, limit, self.split_seed)
        elif limit is not None and not is_sampled and len(store) >= limit:
            store = store.view(0, limit)
            self._say_only_first(split, store)
        if not len(store) and (split == "train" or share.is_whole):
            raise UserError(
                f"There is no {split} text in {store.label}. Check that it is not empty, and that "
                "text_column= and split= are right."
            )
        return store

    def _say_only_first(self, split: str, kept: TokenStore) -> None:
        bias = self._bias_of_first(split, kept)
        message = (
            f"{split}: only the first {len(kept):,} tokens. {bias and bias + ' '}Set "
            f"max_{'train' if split == 'train' else 'eval'}_tokens for more, or "
            'limit_by="sample" to draw them from the whole split.'
        )
        if message not in self._said:
            self._said.add(message)
            tell(f"{type(self).__name__} {message}", logging.WARNING if bias else logging.INFO)

    def _bias_of_first(self, split: str, kept: TokenStore) -> str:
        """For a corpus that is ordered by source: a sentence on what its first tokens leave out."""
        return ""

    def _tokens(self, share: Share, limit: int | None, executor: Executor | None) -> TokenStore:
        """All the documents of `share`, up to `limit` tokens."""
        if (share, limit) in self._uncached:
            return self._uncached[share, limit]
        source = self._sources[share.origin]
        if not share.is_whole:
            source = HashedShare(source, share.low, share.high, self.split_seed)
        store = prepare_store(
            Recipe(source, self._tokenizer, *self._markers(), limit), self._cache, executor
        )
        if store.is_temporary:
            self._uncached[share, limit] = store
        return store

    def _markers(self, with_eos: bool = True) -> tuple[int | None, int | None]:
        """The ids to put before and after each document."""
        tokenizer = self._tokenizer
        add_bos = bool(tokenizer.prefix) if self.add_bos is None else self.add_bos
        add_eos = self.add_eos and with_eos
        wanted = {"bos": (add_bos, tokenizer.bos_id), "eos": (add_eos, tokenizer.eos_id)}
        for role, (is_added, id_) in wanted.items():
            if is_added and id_ is None:
                raise UserError(
                    f"The tokenizer {tokenizer.name} has no {role.upper()} token to mark documents "
                    f'with. Name one of its tokens with {role}_token="...", or pass '
                    f"add_{role}=False."
                )
        return tokenizer.bos_id if add_bos else None, tokenizer.eos_id if add_eos else None
