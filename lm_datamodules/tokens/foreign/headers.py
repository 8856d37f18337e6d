"""Formats that are a header and then the ids: NumPy's, llm.c's and lit-gpt's."""

import io
import math
import struct
from dataclasses import replace
from functools import lru_cache, partial
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from ...errors import UserError, first_line
from ...storage import Region
from .megatron import DTYPES
from .token_file import Head, TokenFile, damaged

NPY_MAGIC, LITGPT_MAGIC = b"\x93NUMPY", b"LITPKDS"
# The version, the dtype's code (as in Megatron) and the number of ids.
_LITGPT_HEADER = struct.Struct("<7xQBQ")
# The version and the type of id that go with each magic number.
_LLMC = {20240520: (1, "<u2"), 20240801: (7, "<u4")}
_NOT_TOKENS = {
    20240522: "multiple-choice questions",
    20240326: "model weights",
    20240803: "model weights",
    20240327: "debugging state",
    20240527: "training state",
    20240328: "a tokenizer",
}
LLMC_MAGICS = tuple(struct.pack("<i", magic) for magic in _LLMC | _NOT_TOKENS)


def open_llmc(head: Head) -> TokenFile:
    """llm.c and modded-nanogpt have a header of 256 int32."""
    magic, version, count = struct.unpack_from("<3i", head.content.ljust(12, b"\0"))
    if magic in _NOT_TOKENS:
        raise UserError(
            f"{head.path} is llm.c's file of {_NOT_TOKENS[magic]}, not a stream of tokens. Pass a "
            "glob or a list that leaves it out."
        )
    known_version, dtype = _LLMC[magic]
    if version != known_version:
        raise damaged(head, f"its llm.c header has version {version}, not {known_version}")
    shard = head.shard(Region(head.path, dtype, count, 256 * 4))
    return TokenFile(head, dtype, shard, f"llm.c {np.dtype(dtype).name}")


def open_litgpt(head: Head) -> TokenFile:
    """The packed datasets of lit-gpt, lit-llama and TinyLlama."""
    version, code, count = _LITGPT_HEADER.unpack_from(head.content + bytes(_LITGPT_HEADER.size))
    if version != 1 or code not in DTYPES:
        raise damaged(head, f"its LITPKDS header has version {version} and dtype code {code}")
    dtype = np.dtype(DTYPES[code])
    shard = head.shard(Region(head.path, dtype.str, count, _LITGPT_HEADER.size))
    note = "lit-gpt fills up each writer's last file with its separator, which is read as tokens."
    return TokenFile(head, dtype.str, shard, f"lit-gpt {dtype.name}", note=note)


def open_npy(head: Head) -> TokenFile:
    try:
        length_format = "<8xH" if head.content[6:7] == b"\x01" else "<8xI"
        offset = struct.calcsize(length_format) + struct.unpack_from(length_format, head.content)[0]
        header = head.content[:offset] if offset <= len(head.content) else head.path.read(0, offset)
        shape, is_fortran, dtype = _parse(header)
    except (ValueError, SyntaxError, TokenError, struct.error) as error:
        raise damaged(head, f"its header cannot be read ({first_line(error)})") from error
    if dtype.kind not in "iu" or len(shape) not in (1, 2):
        raise UserError(
            f"{head.path} holds {dtype} values of shape {shape}, which are not token ids. Save "
            "integers in one or two dimensions, or leave the file out."
        )
    shard = head.shard(region := Region(head.path, dtype.str, math.prod(shape), offset))
    if is_fortran:
        shard = replace(shard, tokens=partial(_row_by_row, region, shape))
    note = "2-D arrays are read row after row as one stream, with any padding that they hold."
    return TokenFile(head, dtype.str, shard, "NumPy", note=note if len(shape) == 2 else None)


@lru_cache(maxsize=8)
def _parse(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Cached, since shards of one size have one header, and parsing is most of opening them."""
    file = io.BytesIO(header)
    major, _ = npy_format.read_magic(file)
    if major not in (1, 2, 3):
        raise ValueError(f"unknown version {major}")
    # Version 3 differs from 2 only in how field names are encoded.
    read = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
    return read(file)


def _row_by_row(region: Region, shape: tuple[int, ...]) -> Any:
    """Slicing this copies only the slice, where flattening would copy the file."""
    return region.whole().reshape(shape, order="F").flat
