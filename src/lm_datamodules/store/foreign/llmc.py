"""llm.c and modded-nanogpt: a header of 256 int32, then the ids."""

import struct

import numpy as np

from ...errors import UserError
from ..shard import Region, Shard
from .token_file import Head, TokenFile, damaged

_HEADER_BYTES = 1024
# The version and the type of id that go with each magic number.
_TOKENS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}
_NOT_TOKENS = {
    20240522: "multiple-choice questions",
    20240326: "model weights",
    20240803: "model weights",
    20240327: "debugging state",
    20240527: "training state",
    20240328: "a tokenizer",
}
MAGICS = tuple(struct.pack("<i", magic) for magic in _TOKENS | _NOT_TOKENS)


def open_llmc(head: Head) -> TokenFile:
    magic, version, count = struct.unpack_from("<3i", head.content.ljust(12, b"\0"))
    if magic in _NOT_TOKENS:
        raise UserError(
            f"{head.path} is llm.c's file of {_NOT_TOKENS[magic]}, not a stream of tokens. Pass a "
            "glob or a list that leaves it out."
        )
    known_version, dtype = _TOKENS[magic]
    if version != known_version:
        raise damaged(head, f"its llm.c header has version {version}, not {known_version}")
    region = Region(head.path, dtype, count, _HEADER_BYTES)
    if count < 0 or region.stop != head.size:
        raise damaged(head, f"it has {head.size:,} bytes, and its header says {region.stop:,}")
    shard = Shard(str(head.path), count, region)
    return TokenFile(head, dtype, shard, f"llm.c {np.dtype(dtype).name}")
