"""A store in the layouts of Megatron-LM and nanoGPT."""

import pickle
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ...errors import UserError
from ...reporting import progress_bar
from ...tokenization import Tokenizer
from ...tokenization.characters import CharTokenizer
from ..token_store import TokenStore

Files = dict[str, Iterable[bytes]]

_TOKENS_AT_ONCE = 2**22
# Megatron keeps a sequence's length in an int32, and ids in a uint16 below this vocabulary.
_LONGEST_SEQUENCE, _SMALL_VOCABULARY = 2**31 - 1, 65_500
_NANOGPT_VOCABULARY = 50_304


def megatron_files(stores: Mapping[str, TokenStore], tokenizer: Tokenizer | None) -> Files:
    is_small = tokenizer is not None and tokenizer.vocab_size < _SMALL_VOCABULARY
    dtype, code = (np.dtype("<u2"), 8) if is_small else (np.dtype("<i4"), 4)
    files: Files = {}
    for split, store in stores.items():
        files[f"{split}_text_document.bin"] = _ids(store, dtype)
        files[f"{split}_text_document.idx"] = _index(store, dtype.itemsize, code)
    return files


def nanogpt_files(stores: Mapping[str, TokenStore], tokenizer: Tokenizer | None) -> Files:
    size = tokenizer.vocab_size if tokenizer else 0
    if size > 2**16:
        raise UserError(
            f"nanoGPT reads 16-bit ids, and the tokenizer has {size:,} tokens. Pass "
            'format="megatron", or leave format= out.'
        )
    files: Files = {f"{split}.bin": _ids(store, np.dtype("<u2")) for split, store in stores.items()}
    meta: dict[str, object] = {"vocab_size": size}
    if isinstance(tokenizer, CharTokenizer):
        itos = {id_: tokenizer.decode([id_]) for id_ in range(size)}
        meta |= {"itos": itos, "stoi": {char: id_ for id_, char in itos.items()}}
    # Without this file, nanoGPT assumes GPT-2's vocabulary.
    if "itos" in meta or size > _NANOGPT_VOCABULARY:
        files["meta.pkl"] = [pickle.dumps(meta, protocol=4)]
    return files


WRITERS = {"megatron": megatron_files, "nanogpt": nanogpt_files}


def _ids(store: TokenStore, dtype: np.dtype[Any]) -> Iterator[bytes]:
    with progress_bar(f"Exporting {store.label}", len(store), " tokens") as bar:
        for start in range(0, len(store), _TOKENS_AT_ONCE):
            ids = store.read(start, start + _TOKENS_AT_ONCE)
            if len(unfit := ids[(narrow := ids.astype(dtype)) != ids]):
                raise UserError(
                    f"{store.label} holds the id {unfit[0]}, which does not fit this format's "
                    f"{dtype.name}. Leave format= out."
                )
            yield narrow.tobytes()
            bar.update(len(ids))


def _index(store: TokenStore, item_size: int, code: int) -> Iterator[bytes]:
    """A document is one sequence. Tokens with no document ends are as few as will hold them."""
    ends = store.document_ends() if store.has_documents else [[len(store)]]
    bounds = np.unique(np.concatenate([[0], *ends]))
    too_long = np.flatnonzero(np.diff(bounds) > _LONGEST_SEQUENCE)
    cuts = [np.arange(bounds[at], bounds[at + 1], _LONGEST_SEQUENCE) for at in too_long]
    bounds = np.unique(np.concatenate([bounds, *cuts]))
    yield b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(bounds) - 1, len(bounds))
    yield np.diff(bounds).astype("<i4").tobytes()
    yield (bounds[:-1] * item_size).astype("<i8").tobytes()
    yield np.arange(len(bounds), dtype="<i8").tobytes()
