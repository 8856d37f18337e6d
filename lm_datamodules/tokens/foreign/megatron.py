"""Megatron-LM, GPT-NeoX and fairseq: `X.bin`, described by `X.idx`."""

import struct
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import UserError
from ...storage import Region
from .token_file import Head, TokenFile, checked_ends, damaged

_MAGIC = b"MMIDIDX\0\0"
# The version, the dtype's code, the sequences and, except in fairseq, the documents plus one.
_HEADER = struct.Struct("<9xQBQQ")
_FAIRSEQ_HEADER_BYTES = 26
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_FAIRSEQ_DTYPES = DTYPES | {9: "<u4", 10: "<u8"}
# A store counts documents by their ends, which are worked out from the whole index.
_MAX_COUNTED = 2**18


def open_megatron(head: Head, index: Head) -> TokenFile:
    version, code, sequences, entries = _HEADER.unpack_from(index.content.ljust(_HEADER.size))
    if not index.content.startswith(_MAGIC) or version != 1:
        raise UserError(
            f"{index.path} is not a version 1 MMIDIDX index (it starts with "
            f"{index.content[:17]!r}). Write the data again in the mmap layout."
        )
    is_fairseq = index.size == _FAIRSEQ_HEADER_BYTES + 12 * sequences
    dtypes = _FAIRSEQ_DTYPES if is_fairseq else DTYPES
    if code not in dtypes:
        raise UserError(
            f"{index.path} has the dtype code {code}, which is not an integer type, so "
            f"{head.path.name} holds no token ids. Leave it out."
        )
    dtype = np.dtype(dtypes[code])
    lengths_at = _FAIRSEQ_HEADER_BYTES if is_fairseq else _HEADER.size
    starts = Region(index.path, "<i8", sequences, lengths_at + 4 * sequences)
    firsts = None if is_fairseq else Region(index.path, "<i8", entries, starts.stop)
    # Multimodal data adds a byte for each sequence.
    if firsts and index.size not in (firsts.stop, firsts.stop + sequences):
        raise damaged(index, f"it has {index.size:,} bytes, and its header says {firsts.stop:,}")
    size = sequences and (
        index.number(starts.stop - 8, 8) + index.number(starts.offset - 4, 4) * dtype.itemsize
    )
    if size != head.size or size % dtype.itemsize:
        raise damaged(head, f"it has {head.size:,} bytes, and {index.path.name} says {size:,}")
    tokens = Region(head.path, dtype.str, size // dtype.itemsize)
    documents = sequences if is_fairseq else entries - 1
    ends = partial(_document_ends, index, tokens, starts, firsts)
    shard = head.shard(tokens, ends, documents if sequences <= _MAX_COUNTED else None)
    kind = f"{'fairseq' if is_fairseq else 'Megatron'} {dtype.name}"
    return TokenFile(head, dtype.str, shard, kind, sidecars=(index,))


def _document_ends(
    index: Head, tokens: Region, starts: Region, firsts: Region | None
) -> NDArray[Any]:
    """`firsts` holds each document's first sequence. Without it, a sequence is a document."""
    bounds = np.append(starts.whole(), tokens.stop)
    bounds //= np.dtype(tokens.dtype).itemsize
    ends = bounds[1:] if firsts is None else bounds.take(firsts.whole()[1:], mode="clip")
    return checked_ends(ends, tokens.length, index)
