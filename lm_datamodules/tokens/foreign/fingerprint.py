"""A fingerprint of token files that reads little of them, and not their names or dates."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby

import xxhash

from .token_file import Head, TokenFile, at_once

_BLOCKS = 256
_BLOCK_BYTES = 4096


def fingerprint(files: Sequence[TokenFile]) -> str:
    """Of each file's dtype, size and start, and of a fixed number of blocks from them all."""
    digest = xxhash.xxh3_64()
    for file in files:
        digest.update(f"{file.dtype} {file.checksum.hex()};".encode())
        for head in (file.head, *file.sidecars):
            digest.update(f"{head.size}:".encode() + head.content)
    # Sampled apart, or the indexes would be too small to be hit.
    for heads in ([f.head for f in files], [head for f in files for head in f.sidecars]):
        for block in _blocks(heads):
            digest.update(block)
    return digest.hexdigest()


def _blocks(heads: Sequence[Head]) -> Iterator[bytes]:
    """Evenly spaced over the files end to end, or all there is if that is no more."""
    bounds = [0, *accumulate(head.size for head in heads)]
    wanted = [(head, [(0, head.size)]) for head in heads if head.size > len(head.content)]
    if bounds[-1] > _BLOCKS * _BLOCK_BYTES:
        starts = (block * (bounds[-1] - _BLOCK_BYTES) // (_BLOCKS - 1) for block in range(_BLOCKS))
        wanted = [
            (heads[at], [(start - bounds[at], _BLOCK_BYTES) for start in some])
            for at, some in groupby(starts, lambda start: bisect_right(bounds, start) - 1)
        ]
    if wanted:
        for blocks in at_once(lambda one: one[0].path.read_ranges(one[1]), wanted, heads[0].path):
            yield from blocks
