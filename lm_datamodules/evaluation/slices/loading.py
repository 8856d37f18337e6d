"""A slice's windows as a tensor."""

import os

import numpy as np
import torch

from ...cache import cache_root
from ...errors import UserError
from ...tokenization import TokenizerLike, load_tokenizer
from .base import Protocol, Request, window_length
from .spec import SliceLike, as_slice


def load_slice(
    name: SliceLike,
    tokenizer: TokenizerLike,
    seq_len: int | None = None,
    *,
    cache_dir: str | os.PathLike[str] | None = None,
) -> torch.Tensor:
    """The windows of a slice, as int64 `[rows, seq_len]`.

    It refuses "harness-wikitext" and "llamacpp-wikitext", which do not score whole rows.

    Args:
        name: A name such as "wikitext", or a `Slice`.
        tokenizer: A Hub name, a folder, a `tokenizer.json`, a tokenizer object or "byte".
        seq_len: The window length. None is the slice's own, 2048.
        cache_dir: Where tokens are kept. None is `$LM_DATAMODULES_CACHE`, else the user's cache.
    """
    return load_windows(as_slice(name)._protocol(), tokenizer, seq_len, cache_dir)


def load_windows(
    protocol: Protocol,
    tokenizer: TokenizerLike,
    seq_len: int | None,
    cache_dir: str | os.PathLike[str] | None,
) -> torch.Tensor:
    if protocol.not_a_tensor:
        given = "Slice(...)" if protocol.is_own else f'"{protocol.name}"'
        raise UserError(
            f'A tensor of ids cannot express "{protocol.name}": {protocol.not_a_tensor}. Score it '
            f"with evaluate_perplexity(model, tokenizer, {given})."
        )
    request = Request(window_length(seq_len) or protocol.default_seq_len(None))
    loaded = load_tokenizer(tokenizer)
    windows = protocol.cut(protocol.prepare(loaded, cache_root(cache_dir)), loaded, request).windows
    return torch.from_numpy(windows.rows(np.arange(len(windows))))
