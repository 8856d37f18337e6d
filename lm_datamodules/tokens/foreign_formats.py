"""Readers of other tools' token files. Each opens one file in place, as a `TokenFile`."""

import csv
import gzip
import io
import math
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice
from tokenize import TokenError
from typing import Any, NamedTuple, Self, TypeVar

import msgspec
import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from ..errors import UserError, first_line
from ..sources.text_file import LFS_POINTER
from ..storage import Location, Region
from .store import Shard

T = TypeVar("T")
U = TypeVar("U")

HEAD_BYTES = 1024
_FILES_AT_ONCE = 64


def at_once(function: Callable[[T], U], items: Iterable[T], where: Location) -> list[U]:
    """`map`, on threads if the calls wait for a network."""
    if not where.is_remote:
        return list(map(function, items))
    with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
        return list(threads.map(function, items))


class Head(NamedTuple):
    """A file's size and first bytes."""

    path: Location
    size: int
    content: bytes

    @classmethod
    def of(cls, path: Location) -> Self:
        return cls(path, path.size(), path.read(0, HEAD_BYTES))

    def number(self, offset: int, length: int) -> int:
        return int.from_bytes(self.path.read(offset, length), "little")

    def sidecar(self, suffix: str) -> "Head | None":
        """The file of the same stem with that suffix, if there is one."""
        return Head.of(path) if (path := self.path.with_suffix(suffix)).exists() else None

    def shard(
        self, ids: Region, ends: Callable[[], Any] | None = None, documents: int | None = None
    ) -> Shard:
        """The `ids` that the rest of this file holds."""
        if ids.length < 0 or ids.stop != self.size:
            raise damaged(self, f"it has {self.size:,} bytes, and its header says {ids.stop:,}")
        return Shard(str(self.path), ids.length, ids.view, ends, documents)


@dataclass(frozen=True)
class TokenFile:
    """A file of tokens, with what its header and sidecars record."""

    head: Head
    dtype: str
    shard: Shard
    # The files of one corpus agree on this, and on the tokenizer if they name one.
    kind: str
    tokenizer: str | None = None
    # For the fingerprint: the sidecars to sample, and a checksum of one that cannot be sampled.
    sidecars: tuple[Head, ...] = ()
    checksum: bytes = b""
    # Something about how it is read that the user should know.
    note: str | None = None


def parse_dtype(dtype: Any) -> np.dtype[Any]:
    """`dtype=` as NumPy or torch names it."""
    try:
        is_torch = str(dtype).startswith("torch.")
        parsed: np.dtype[Any] = np.dtype(str(dtype).removeprefix("torch.") if is_torch else dtype)
        if parsed.kind in "iu":
            return parsed
    except (TypeError, ValueError):
        pass
    raise UserError(f'dtype={dtype!r} is not valid. Pass an integer type, such as "uint16".')


def unsigned(item_size: int, given: np.dtype[Any] | None) -> np.dtype[Any]:
    """For a format that records only the size of an id."""
    is_possible = given is not None and given.itemsize == item_size
    return np.dtype(given if is_possible else f"<u{item_size}")


def item_size_of(head: Head, tokens: int, index: Head) -> int:
    """The size of an id, from the number of them that a sidecar records."""
    if head.size not in (tokens, 2 * tokens, 4 * tokens, 8 * tokens) or not tokens:
        raise damaged(head, f"{head.size:,} bytes are not the {tokens:,} ids of {index.path.name}")
    return head.size // tokens


def checked_ends(ends: NDArray[Any], count: int, index: Head) -> NDArray[Any]:
    if not len(ends) or ends[0] < 0 or ends[-1] != count or (ends[1:] < ends[:-1]).any():
        raise damaged(index, f"its documents do not run in order through the {count:,} tokens")
    return ends


def damaged(head: Head, cause: str) -> UserError:
    return UserError(f"{head.path} is damaged: {cause}. Copy or write it again.")


SUFFIXES = (".bin", ".npy", ".ds")


def is_token_file(path: Location) -> bool:
    return path.name.endswith(SUFFIXES)


def open_token_file(path: Location, dtype: np.dtype[Any] | None) -> TokenFile | None:
    """None if it holds no tokens. `dtype` is the user's, which must fit what the file records."""
    try:
        file = _open(Head.of(path), dtype)
    except UserError:
        raise
    except OSError as error:
        raise UserError(
            f"{error.filename or path} cannot be read ({error.strerror}). Restore it, or leave "
            f"{path.name} out."
        ) from error
    if file is None or not file.shard.count:
        return None
    if dtype is not None and dtype.str[1:] != file.dtype[1:]:
        raise UserError(
            f'dtype="{dtype}" was passed, but {path} is recorded as {np.dtype(file.dtype).name}. '
            "Leave dtype= out."
        )
    return file


def _open(head: Head, dtype: np.dtype[Any] | None) -> TokenFile | None:
    suffix = os.path.splitext(head.path.name)[1]
    if head.content.startswith(LFS_POINTER):
        raise UserError(f"{head.path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if suffix == ".bin" and (index := head.sidecar(".idx")):
        return open_megatron(head, index)
    if suffix == ".ds":
        return open_datatrove(head, dtype) if head.size else None
    if head.content.startswith(NPY_MAGIC):
        return open_npy(head)
    if head.content.startswith(LLMC_MAGICS):
        return open_llmc(head)
    if head.content.startswith(LITGPT_MAGIC):
        return open_litgpt(head)
    if suffix == ".bin" and is_litdata(head):
        return open_litdata(head)
    if suffix not in SUFFIXES:
        raise UserError(
            f"{head.path} is not a token file that can be mapped. Pass uncompressed "
            f"{', '.join(SUFFIXES)} files or, for text, use TextFilesDM."
        )
    if sidecar := head.sidecar(".csv.gz"):
        return open_dolma(head, sidecar, dtype)
    return open_raw(head, dtype) if head.size else None


# Four times the largest vocabularies.
_MAX_ID = 2**20
_TINY = _MAX_ID >> 16
_MOST = 0.9


def open_raw(head: Head, dtype: np.dtype[Any] | None) -> TokenFile:
    """Ids with no header and no index, as nanoGPT writes them."""
    if dtype is None:
        raise UserError(
            f"{head.path} does not record the type of its ids. Pass the one it was written with: "
            'usually dtype="uint16", as in nanoGPT, or "uint32" for over 65,536 tokens. '
            f"If it is Megatron's, check that {head.path.with_suffix('.idx').name} is there and "
            "may be read."
        )
    count, left_over = divmod(head.size, dtype.itemsize)
    if left_over:
        raise UserError(
            f"{head.path} has {head.size:,} bytes, which is no whole number of {dtype} ids. Check "
            "dtype=, and that the file is complete."
        )
    if sign := _sign_of_wrong_dtype(head, dtype):
        raise UserError(
            f"{sign} If they really are {dtype} ids, record that in a .npy file: "
            f'np.save("ids.npy", np.memmap(path, "{dtype}", "r")).'
        )
    shard = head.shard(Region(head.path, dtype.str, count))
    return TokenFile(head, dtype.str, shard, f"headerless {dtype.name}")


def _sign_of_wrong_dtype(head: Head, dtype: np.dtype[Any]) -> str | None:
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


_MEGATRON_MAGIC = b"MMIDIDX\0\0"
# The version, the dtype's code, the sequences and, except in fairseq, the documents plus one.
_MEGATRON_HEADER = struct.Struct("<9xQBQQ")
_FAIRSEQ_HEADER_BYTES = 26
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_FAIRSEQ_DTYPES = DTYPES | {9: "<u4", 10: "<u8"}
# A store counts documents by their ends, which are worked out from the whole index.
_MAX_COUNTED = 2**18


def open_megatron(head: Head, index: Head) -> TokenFile:
    """Megatron-LM, GPT-NeoX and fairseq: `X.bin`, described by `X.idx`."""
    version, code, sequences, entries = _MEGATRON_HEADER.unpack_from(
        index.content.ljust(_MEGATRON_HEADER.size)
    )
    if not index.content.startswith(_MEGATRON_MAGIC) or version != 1:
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
    lengths_at = _FAIRSEQ_HEADER_BYTES if is_fairseq else _MEGATRON_HEADER.size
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


_ROWS_READ_AT_OPENING = 64
# The checksum and length of the content. The start of a gzip file holds a name and a date.
_GZIP_TRAILER_BYTES = 8


def open_dolma(head: Head, sidecar: Head, given: np.dtype[Any] | None) -> TokenFile | None:
    """`X.csv.gz` has a row per document. None for the zeros of a worker that got no text."""
    ends = _read_ends(sidecar, _ROWS_READ_AT_OPENING)
    if not len(ends):
        return None
    is_whole = len(ends) < _ROWS_READ_AT_OPENING
    item_size = None if is_whole else _item_size_by_end_token(head, ends)
    item_size = item_size or item_size_of(head, int(_read_ends(sidecar)[-1]), sidecar)
    dtype = unsigned(item_size, given)
    count = head.size // item_size
    tokens, documents = Region(head.path, dtype.str, count), len(ends) if is_whole else None
    shard = Shard(str(head.path), count, tokens.view, partial(_ends, sidecar, count), documents)
    trailer = sidecar.path.read(max(0, sidecar.size - _GZIP_TRAILER_BYTES))
    return TokenFile(head, dtype.str, shard, f"headerless {dtype.name}", checksum=trailer)


def _item_size_by_end_token(head: Head, ends: NDArray[np.int64]) -> int | None:
    """The one size at which these documents all end in one id, if there is such a size.

    The last row would settle it too, but only decompressing the whole sidecar reaches that.
    """
    sizes = []
    for size in (2, 4):
        if head.size % size == 0 and ends.min() > 0 and ends.max() <= head.size // size:
            last_ids = head.path.read_ranges((size * (end - 1), size) for end in ends.tolist())
            # Zeros at even ends alone prove nothing: they may be the upper halves of wider ids.
            if (any(last_ids[0]) or (ends % 2).any()) and len(set(last_ids)) == 1:
                sizes.append(size)
    return sizes[0] if len(sizes) == 1 else None


def _ends(sidecar: Head, count: int) -> NDArray[np.int64]:
    return checked_ends(_read_ends(sidecar), count, sidecar)


def _read_ends(sidecar: Head, limit: int | None = None) -> NDArray[np.int64]:
    try:
        # Only digits are wanted, and Latin-1 decodes whatever the other columns hold.
        with sidecar.path.stream() as packed:
            file = gzip.open(packed, "rt", encoding="latin-1", newline="")  # noqa: SIM115
            rows = islice(filter(None, csv.reader(file)), limit)
            return np.fromiter((int(row[1]) for row in rows), np.int64)
    except (OSError, EOFError, ValueError, IndexError, csv.Error, zlib.error) as error:
        cause = f'it is not gzipped rows of "start,end" ({first_line(error)})'
        raise damaged(sidecar, cause) from error


def open_datatrove(head: Head, dtype: np.dtype[Any] | None) -> TokenFile:
    index, metadata, loss = (head.sidecar(f".ds.{end}") for end in ("index", "metadata", "loss"))
    tokenizer, item_size = _read_metadata(head, metadata) if metadata else (None, None)
    if index:
        if not index.size or index.size % 8:
            raise damaged(index, f"{index.size:,} bytes are no list of document ends")
        indexed = item_size_of(head, index.number(index.size - 8, 8), index)
        if item_size not in (None, indexed):
            raise damaged(index, f"it implies {indexed}-byte ids, and the metadata {item_size}")
        item_size = indexed
    file = open_raw(head, unsigned(item_size, dtype) if item_size else dtype)
    shard = file.shard
    if index:
        ends = Region(index.path, "<u8", index.size // 8)
        shard = replace(shard, ends=ends.whole, documents=ends.length)
    if loss:
        if loss.size != shard.count:
            raise damaged(loss, f"it has {loss.size:,} bytes for {shard.count:,} tokens")
        shard = replace(shard, loss_mask=Region(loss.path, "u1", loss.size).view)
    kind = f"datatrove {np.dtype(file.dtype).name}"
    return TokenFile(head, file.dtype, shard, kind, tokenizer, tuple(filter(None, (index, loss))))


def _read_metadata(head: Head, metadata: Head) -> tuple[str, int]:
    """The tokenizer's name and the size of an id."""
    try:
        first, second, *_ = metadata.content.decode().splitlines()
        name, size = first.rsplit("|", 1) if "|" in first else (first, "2")
        item_size, count = int(size), int(second)
    except ValueError as error:
        raise damaged(metadata, "it does not give a tokenizer and then a token count") from error
    if item_size_of(head, count, metadata) != item_size:
        raise damaged(head, f"its metadata says {count:,} ids of {item_size} bytes")
    return name.removesuffix(f"|{size}"), item_size


_LITDATA_NAME = re.compile(r"chunk-\d+-\d+(\.\w+)?\.bin")
_TORCH = {11: "u1", 12: "i1", 13: "i2", 14: "i2", 15: "i4", 16: "i4", 17: "i8", 18: "i8", 20: "u2"}
_NUMPY = dict(enumerate(("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")))
_LITDATA_DTYPES = {
    f"no_header_{library}:{code}": np.dtype(f"<{dtype}")
    for library, dtypes in (("tensor", _TORCH), ("numpy", _NUMPY))
    for code, dtype in dtypes.items()
}


class _Chunk(msgspec.Struct):
    filename: str
    # The number of ids. Only `TokensLoader` records it.
    dim: int | None = None


class _Config(msgspec.Struct):
    data_format: list[str]
    compression: Any = None
    encryption: Any = None


class _Index(msgspec.Struct):
    chunks: list[_Chunk]
    config: _Config


def is_litdata(head: Head) -> bool:
    """By its offsets or, since compression hides those, by its name."""
    named = _LITDATA_NAME.fullmatch(head.path.name)
    is_named = named and (named[1] or head.path.with_name("index.json").exists())
    return bool(is_named) or _offsets(head) is not None


def open_litdata(head: Head) -> TokenFile:
    """A chunk holds a count of items, their offsets and the items. See its `index.json`."""
    index = head.path.with_name("index.json")
    if not index.exists():
        raise UserError(
            f"{head.path} is a litdata chunk, and the index.json that says what it holds is not "
            "beside it. Copy that file too."
        )
    config, counts = _read_index(index, *index.identity())
    if head.path.name not in counts:
        raise UserError(f"{head.path} is not listed in {index}. Leave it out, or restore its name.")
    count, dtype = counts[head.path.name], _LITDATA_DTYPES.get(",".join(config.data_format))
    if config.compression or config.encryption or count is None or dtype is None:
        raise UserError(
            f"{head.path} is a litdata chunk that cannot be read in place. Write it again from 1-D "
            "integer arrays with item_loader=TokensLoader(), and no compression or encryption."
        )
    offsets = _offsets(head)
    if offsets is None or offsets.stop + count * dtype.itemsize != head.size:
        raise damaged(head, f"its {head.size:,} bytes are not the {count:,} ids of {index.name}")
    tokens = Region(head.path, dtype.str, count, offsets.stop)
    shard = head.shard(tokens, partial(_item_ends, head, offsets, tokens), offsets.length - 1)
    return TokenFile(head, dtype.str, shard, f"litdata {dtype.name}")


def _offsets(head: Head) -> Region | None:
    """The first offset is where the offsets end, and the last is where the file does."""
    items, first = struct.unpack_from("<2I", head.content.ljust(8, b"\0"))
    offsets = Region(head.path, "<u4", items + 1, 4)
    fits = items and first == offsets.stop <= head.size and head.number(first - 4, 4) == head.size
    return offsets if fits else None


@lru_cache(maxsize=4)
def _read_index(path: Location, *identity: object) -> tuple[_Config, dict[str, int | None]]:
    """Read once for all its chunks, and again when it changes."""
    try:
        index = msgspec.json.decode(path.read(), type=_Index)
    except msgspec.DecodeError as error:
        raise damaged(Head.of(path), f"it is no litdata index ({first_line(error)})") from error
    return index.config, {chunk.filename: chunk.dim for chunk in index.chunks}


def _item_ends(head: Head, offsets: Region, tokens: Region) -> NDArray[Any]:
    ends = (offsets.whole()[1:].astype(np.int64) - tokens.offset) // np.dtype(tokens.dtype).itemsize
    return checked_ends(ends, tokens.length, head)
