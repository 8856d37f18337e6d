"""The named slices: where each one's text is, and how it is cut into windows."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ..cache import cache_root
from ..errors import UserError, check_choice, whole_number
from ..sources.hub import Repository
from ..sources.joined import Joined
from ..store import Recipe, TokenStore, prepare_store
from ..tokenization import Tokenizer, TokenizerLike, load_tokenizer
from .windows import Windows


@dataclass(frozen=True)
class Slice:
    """A split's rows, joined and tokenized as one string, in disjoint windows."""

    name: str
    repo: str
    config: str | None
    split: str
    separator: str
    seq_len: int = 2048

    def prepare(self, tokenizer: Tokenizer, cache: Path) -> TokenStore:
        """The slice's tokens, downloaded and encoded only if the cache lacks them."""
        rows = Repository(self.repo, cache).source(self.split, self.config)
        return prepare_store(Recipe(Joined(rows, self.separator), tokenizer), cache)

    def windows(self, store: TokenStore, seq_len: int, bos: int | None = None) -> Windows:
        """Cut the tokens that `prepare` gave."""
        windows = Windows.disjoint(store.read(0, len(store)), seq_len, bos)
        if not len(windows):
            raise UserError(
                f'Slice "{self.name}" has {len(store):,} tokens, too few for one window of '
                f"{seq_len:,}. Pass a smaller seq_len."
            )
        return windows


SLICES = {
    text.name: text
    for text in [Slice("wikitext", "Salesforce/wikitext", "wikitext-2-raw-v1", "test", "\n\n")]
}
DEFAULT_SLICES = ("wikitext",)


def find_slice(name: str) -> Slice:
    check_choice("slice", name, SLICES)
    return SLICES[name]


def window_length(seq_len: int | None) -> int | None:
    """`seq_len`, checked: a window needs a token of context and a target."""
    return None if seq_len is None else whole_number("seq_len", seq_len, minimum=2)


def load_slice(
    name: str,
    tokenizer: TokenizerLike,
    seq_len: int | None = None,
    *,
    cache_dir: str | os.PathLike[str] | None = None,
) -> torch.Tensor:
    """The windows of a named slice, as int64 `[rows, seq_len]`.

    Args:
        name: The slice, such as "wikitext".
        tokenizer: A Hub name, a folder, a `tokenizer.json`, a tokenizer object or "byte".
        seq_len: The window length. None is the slice's own, 2048.
        cache_dir: Where tokens are kept. None is `$LM_DATAMODULES_CACHE`, else the user's cache.
    """
    text = find_slice(name)
    seq_len = window_length(seq_len) or text.seq_len
    windows = text.windows(text.prepare(load_tokenizer(tokenizer), cache_root(cache_dir)), seq_len)
    return torch.from_numpy(windows.rows(np.arange(len(windows))))
