"""What a file's name says of its compression and format, and opening it accordingly."""

import bz2
import lzma
import sys
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa

from ..remote import FilePath

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

READ_ERRORS = (OSError, EOFError, pa.ArrowException, lzma.LZMAError, zstd.ZstdError)


def _zstd(raw: Any) -> Any:
    # The window of `zstd --long=31`, which decoders refuse unless they are told.
    return zstd.ZstdFile(raw, options={zstd.DecompressionParameter.window_log_max: 31})


_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys((".gz", ".gzip", ".tgz"), lambda raw: pa.input_stream(raw, compression="gzip")),
    **dict.fromkeys((".zst", ".zstd"), _zstd),
    **dict.fromkeys((".bz2", ".tbz2"), bz2.BZ2File),
    **dict.fromkeys((".xz", ".lzma", ".txz"), lzma.LZMAFile),
}


class Suffixes(NamedTuple):
    format: str
    compression: str


def suffixes_of(path: FilePath) -> Suffixes:
    """(".jsonl", ".gz") for `A.JSONL.gz`, and for numbered files such as `a.jsonl.1.gz`."""
    suffixes = [suffix.lower() for suffix in path.suffixes if not suffix[1:].isdigit()]
    compression = suffixes.pop() if suffixes and suffixes[-1] in _DECOMPRESSORS else ""
    return Suffixes(suffixes[-1] if suffixes else "", compression)


@contextmanager
def decompressed(path: FilePath) -> Iterator[Any]:
    # Python opens the file, since Arrow takes only names that are UTF-8.
    with path.open("rb") as raw:
        if not (compression := suffixes_of(path).compression):
            yield raw
        elif not path.stat().st_size:
            raise OSError("it is empty")
        else:
            with _DECOMPRESSORS[compression](raw) as stream:
                yield stream


def read_ahead(blocks: Iterator[bytes]) -> Generator[bytes, None, None]:
    """Decompresses the next block while the caller parses this one."""
    # Not from the start: many callers want only the first block.
    if not (block := next(blocks, b"")):
        return
    yield block
    with ThreadPoolExecutor(1, "decompress") as thread:
        block = next(blocks, b"")
        while block:
            coming = thread.submit(next, blocks, b"")
            yield block
            block = coming.result()
