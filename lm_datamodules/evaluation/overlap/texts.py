"""Slices and splits as the texts that an overlap scan seeks in a DataModule."""

import hashlib
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ...cache import cache_root, digest_of, make_cache_folder, read_json, write_json
from ...errors import UserError, whole_number
from ...loading.lookup import Steps
from ...loading.mixture import mixture_of
from ...loading.plan import Plan
from ...tokenization import Tokenizer
from ...tokens import TokenStore
from ..slices import SLICES, Slice, as_slice
from ..slices.base import Request
from .measure import Sought, check_size, measure
from .result import OverlapResult

_N, _WORST = 13, 10


def overlap_of(
    data: Any, slices: Any, n: int, executor: Executor | None, plan: Plan | None
) -> dict[str, OverlapResult]:
    n = whole_number("n", n)
    texts = _texts(data, slices, cache_root(data.cache_dir))
    tokenizer = data._mixture.known_tokenizer
    decode = str if tokenizer is None else tokenizer.decode
    return measure(
        texts, stores_of(data), n, executor, _WORST, Steps(plan) if plan else None, decode
    )


def stores_of(data: Any, split: str = "train") -> dict[str, TokenStore]:
    return {name: rows.store for name, rows in data._mixture.dataset(split).by_source.items()}


def warn_of_overlap(
    datamodule: object,
    slices: Any,
    tokenizer: Tokenizer,
    cache: Path,
    *,
    seq_len: int | None = None,
    max_windows: int | None = None,
) -> dict[str, OverlapResult]:
    """Warn of each slice that the training data overlaps. The figures are kept in `cache`."""
    if mixture_of(datamodule) is None:
        raise UserError(
            "check_overlap=True needs the training tokens. Give the Trainer an LMDataModule as "
            "datamodule=, or leave check_overlap out."
        )
    # The slices must be in the ids of the training data, whatever the model reads.
    texts = _texts(datamodule, slices, cache, tokenizer, seq_len, max_windows)
    stores = stores_of(datamodule)
    sought = [
        hashlib.sha256(b"".join(map(np.ndarray.tobytes, t))).hexdigest() for t in texts.values()
    ]
    key = digest_of([_N, list(texts), sought, sorted(s.fingerprint for s in stores.values())])
    if (counts := read_json(path := cache / "overlap" / f"{key}.json")) is None:
        counts = {name: [r.tokens, r.matched] for name, r in measure(texts, stores, _N).items()}
        with suppress(OSError):  # a cache that is read-only
            make_cache_folder(path.parent)
            write_json(path, counts)
    results = {name: OverlapResult(name, _N, *pair) for name, pair in counts.items()}
    for result in results.values():
        if result.matched:
            warnings.warn(
                f"Slice {result} Its perplexity may be too low. For the passages, call "
                "data.overlap() or run `lm-datamodules overlap`.",
                stacklevel=1,
            )
    return results


def _texts(
    data: Any,
    slices: Any,
    cache: Path,
    fallback: Tokenizer | None = None,
    seq_len: int | None = None,
    max_windows: int | None = None,
) -> dict[str, Sought]:
    is_one = isinstance(slices, str | Mapping) or not isinstance(slices, Iterable)
    texts: dict[str, Sought] = {}
    for one in map(_as_slice, [slices] if is_one else slices):
        for name, text in _read(data, one, cache, fallback, seq_len, max_windows):
            if texts.setdefault(name, text) is not text:
                raise UserError(f'Two slices are named "{name}". Give each its own name.')
    if not texts:
        raise UserError('There is nothing to seek. Pass a slice, "val", "test" or a file.')
    return texts


def _as_slice(given: Any) -> Slice:
    if given in ("val", "test"):
        return Slice(given, split=given)
    is_path = isinstance(given, str) and (os.path.exists(given) or set(given) & set("./*"))
    if isinstance(given, os.PathLike) or (is_path and given not in SLICES):
        return Slice(f"./{given}" if str(given) in SLICES else str(given), path=given)
    return as_slice(given)


def _read(
    data: Any,
    one: Slice,
    cache: Path,
    fallback: Tokenizer | None,
    seq_len: int | None,
    max_windows: int | None,
) -> Iterator[tuple[str, Sought]]:
    if one.split and one.data in (None, data):
        for source, store in stores_of(data, one.split).items():
            if len(store) or not source:
                name = f"{one.name}/{source}" if source else one.name
                yield name, _whole(name, store)
        return
    tokenizer, protocol = (
        data._mixture.known_tokenizer or fallback or data._tokenizer,
        one._protocol(data),
    )
    prepared = protocol.prepare(tokenizer, cache)
    if one.name not in SLICES:
        yield one.name, _whole(one.name, prepared.store)
        return
    request = Request(seq_len or protocol.default_seq_len(None), max_windows)
    windows = protocol.cut(prepared, tokenizer, request).windows
    scored = np.zeros(len(windows.tokens), bool)
    for start, stop in zip(windows.starts + windows.scored_from, windows.stops, strict=True):
        scored[start:stop] = True
    yield one.name, Sought(windows.tokens.astype(np.uint32), scored)


def _whole(name: str, store: TokenStore) -> Sought:
    """Of conversations only the answers count, since a shared template is no leak."""
    check_size(name, count := len(store))
    is_masked = count and store.has_loss_mask
    scored = store.gather_loss_mask([0], [count]) if is_masked else np.ones(count, bool)
    return Sought(store.read(0, count).astype(np.uint32), scored)
