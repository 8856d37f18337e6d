"""Windows as tensors: a slice's own, and samples for calibrating quantization and pruning."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from ..cache import cache_root
from ..errors import UserError, check_choice, whole_number
from ..sources.base import Source
from ..sources.paths import PathsLike
from ..tokenization import TokenizerLike, load_tokenizer
from ..tokens.corpus import HubCorpus
from .protocols import (
    C4_TRAIN,
    DrawnFromRows,
    DrawnFromStream,
    Protocol,
    Request,
    Stream,
    window_length,
)
from .slices import SliceLike, as_slice, relocated
from .texts import WIKITEXT_TEST, Opened, Text, open_files, open_text, rewritten

_DRAWN_DOCUMENTS = 500
# Each source's text, and its own number of windows.
_SOURCES = {
    "redpajama": (HubCorpus("liang2kl/RedPajama-Data-1T-Sample-Backup"), 50),
    "gptq-wikitext2": (replace(WIKITEXT_TEST, splits={"train": "train"}), 128),
    "gptq-c4": (C4_TRAIN, 128),
}


def calibration_samples(
    tokenizer: TokenizerLike,
    source: str = "redpajama",
    n: int | None = None,
    seq_len: int | None = None,
    seed: int = 0,
    *,
    path: PathsLike | None = None,
    text_column: str = "text",
    quoting: bool | None = None,
    repo: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> torch.Tensor:
    """Seeded windows of training text, as int64 `[n, seq_len]`. No global generator is touched.

    Args:
        tokenizer: A Hub name, a folder, a `tokenizer.json`, a tokenizer object or "byte".
        source: "redpajama" joins 500 random documents and takes the first windows, or as many as
            there are. "gptq-wikitext2" and "gptq-c4" draw as GPTQ does.
        n: How many windows. None is 50 for "redpajama", else 128.
        seq_len: The window length. None is 2048.
        seed: Decides the draws.
        path: Your own files, to draw from in the source's way in place of its text.
        text_column: With `path`, the field or column that holds a document's text.
        quoting: With `path`, False if quotes in CSV and TSV files are ordinary text.
        repo: Another repository with the source's layout, or a folder that holds a copy.
        revision: A branch, tag or commit. By default, the latest.
        cache_dir: Where tokens are kept. None is `$LM_DATAMODULES_CACHE`, else the user's cache.
    """
    check_choice("source", source, _SOURCES)
    usual_text, usual_count = _SOURCES[source]
    if path is None:
        text = relocated(usual_text, repo, revision)
    elif repo or revision:
        raise UserError("repo= and revision= are for the standard text. Pass them or path=.")
    else:
        text = partial(open_files, path, text_column, quoting)
    count = usual_count if n is None else whole_number("n", n)
    if (seed := whole_number("seed", seed, minimum=0)) >= 2**32:
        raise UserError(f"seed={seed} is too large. Pass one below 2**32.")
    protocols = {
        "redpajama": Stream(source, partial(_open_drawn, text, seed), "\n\n", windows=count),
        "gptq-wikitext2": DrawnFromStream(source, text, "\n\n", windows=count, seed=seed),
        "gptq-c4": DrawnFromRows(source, text, windows=count, seed=seed),
    }
    return load_windows(protocols[source], tokenizer, seq_len, cache_dir)


def _open_drawn(text: Text, seed: int, cache: Path) -> Opened:
    source, origin = open_text(text, cache)
    rule = {"drawn": _DRAWN_DOCUMENTS, "seed": seed}
    return rewritten(source, partial(_draw, seed), rule), origin


def _draw(seed: int, source: Source) -> Iterator[str]:
    """Counting first means reading twice, but only the drawn documents are held in memory."""
    total = sum(1 for _ in source.rows())
    order = np.random.RandomState(seed).choice(total, min(_DRAWN_DOCUMENTS, total), replace=False)
    drawn = dict.fromkeys(order.tolist(), "")
    drawn.update((index, row) for index, row in enumerate(source.rows()) if index in drawn)
    return iter(drawn.values())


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
    if windows.mask is not None:
        raise UserError(
            f'A tensor of ids lacks the targets of "{protocol.name}". Use evaluate_perplexity.'
        )
    return torch.from_numpy(windows.rows(np.arange(len(windows))))
