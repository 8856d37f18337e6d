"""One rank loads a tokenizer from the Hub, and the others take its snapshot."""

import os
from functools import partial
from pathlib import Path

from ..sources.hub import has_other_ranks, once_per_job, patiently
from ..tokenization import Tokenizer, TokenizerLike, load_tokenizer
from ..tokenization.loading import snapshot


def load_shared_tokenizer(spec: TokenizerLike, cache: Path, *tokens: str | None) -> Tokenizer:
    """As `load_tokenizer`, with no more requests for many ranks than for one."""
    is_name = isinstance(spec, str) and spec not in ("byte", "char")
    if is_name and not os.path.exists(os.path.expanduser(str(spec))) and has_other_ranks():
        load = partial(load_tokenizer, spec)
        # One that is written in Python has no snapshot, so each rank loads it.
        spec = once_per_job(["tokenizer", spec], lambda: snapshot(patiently(load)), cache) or spec
    return patiently(partial(load_tokenizer, spec, *tokens))
