"""lit-gpt, lit-llama and TinyLlama: the header of a packed dataset, then the ids."""

import struct

import numpy as np

from ..shard import Region, Shard
from .token_file import Head, TokenFile, damaged

MAGIC = b"LITPKDS"
# The version, the dtype's code and the number of ids.
_HEADER = struct.Struct("<7xQBQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def open_litgpt(head: Head) -> TokenFile:
    version, code, count = _HEADER.unpack_from(head.content.ljust(_HEADER.size, b"\0"))
    if version != 1 or code not in _DTYPES:
        raise damaged(head, f"its LITPKDS header has version {version} and dtype code {code}")
    dtype = np.dtype(_DTYPES[code])
    region = Region(head.path, dtype.str, count, _HEADER.size)
    if region.stop != head.size:
        raise damaged(head, f"it has {head.size:,} bytes, and its header says {region.stop:,}")
    note = "lit-gpt fills up each writer's last file with its separator, which is read as tokens."
    shard = Shard(str(head.path), count, region)
    return TokenFile(head, dtype.str, shard, f"lit-gpt {dtype.name}", note=note)
