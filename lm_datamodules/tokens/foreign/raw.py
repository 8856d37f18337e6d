"""Ids with no header and no index, as nanoGPT writes them, and signs of a wrong `dtype`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import UserError
from ...storage import Region
from .token_file import HEAD_BYTES, Head, TokenFile

# Four times the largest vocabularies.
_MAX_ID = 2**20
_TINY = _MAX_ID >> 16
_MOST = 0.9


def open_raw(head: Head, dtype: np.dtype[Any] | None) -> TokenFile:
    if dtype is None:
        raise UserError(
            f"{head.path} does not record the type of its ids. Pass the one it was written with: "
            'usually dtype="uint16", as in nanoGPT, or "uint32" for over 65,536 tokens.'
        )
    count, left_over = divmod(head.size, dtype.itemsize)
    if left_over:
        raise UserError(
            f"{head.path} has {head.size:,} bytes, which is no whole number of {dtype} ids. Check "
            "dtype=, and that the file is complete."
        )
    if doubt := _doubt_about(head, dtype):
        raise UserError(
            f"{doubt} If they really are {dtype} ids, record that in a .npy file: "
            f'np.save("ids.npy", np.memmap(path, "{dtype}", "r")).'
        )
    shard = head.shard(Region(head.path, dtype.str, count))
    return TokenFile(head, dtype.str, shard, f"headerless {dtype.name}")


def _doubt_about(head: Head, dtype: np.dtype[Any]) -> str | None:
    """Judged by the file's start and middle, as either may be padding."""
    sample = head.content
    if head.size >= 3 * HEAD_BYTES:
        sample += head.path.read(head.size // 16 * 8, HEAD_BYTES)
    ids = np.frombuffer(sample, dtype)
    for size in (8, 4, 2):
        if size > dtype.itemsize and head.size % size == 0 and _looks_wider(ids, size):
            return (
                f"Every second id in {head.path} is tiny, as when {size}-byte ids are read as "
                f'{dtype}. Pass dtype="uint{8 * size}".'
            )
    if dtype.itemsize > 1 and _looks_like_text(sample):
        return (
            f'{head.path} looks like text, not {dtype} ids. Pass dtype="uint8" if each byte is '
            "an id, or use TextFilesDM."
        )
    # Some tools pad with -1 or -100.
    impossible = ids[(ids < -100) | (ids >= 16 * _MAX_ID)]
    if len(impossible) > len(ids) // 100:
        return (
            f"Read as {dtype}, {head.path} holds ids such as {impossible[0]:,}, which no "
            'vocabulary has. Pass another type, such as dtype="uint16".'
        )
    return None


def _looks_wider(ids: NDArray[Any], size: int) -> bool:
    """Whether, taken `size` bytes at a time, the upper parts are those of small numbers."""
    content = ids.view("u1")[: ids.nbytes // size * size]
    halves = content.view(f"<u{size // 2}").reshape(-1, 2)
    lower, upper = halves[halves.any(axis=1)].T
    if len(lower) >= 8 and (upper == 0).mean() > _MOST:
        return True
    if size == 2:
        # Any upper byte can occur, but the commonest tokens have the lowest ids.
        return len(lower) >= 256 and bool((upper < _TINY).mean() - (lower < _TINY).mean() > 0.25)
    is_lopsided = len(lower) >= 16 and (upper < _TINY).mean() > _MOST > 2 * (lower < _TINY).mean()
    return size == 4 and bool(is_lopsided)


def _looks_like_text(sample: bytes) -> bool:
    text = "".join(sample.decode(errors="ignore").split())
    return len(text) >= 256 and text.isprintable() and len(set(sample[1::2])) >= 4
