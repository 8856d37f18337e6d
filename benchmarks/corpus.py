"""A corpus with no repeated document, since repeats flatter tokenizers that cache."""

import gzip
import hashlib
import json
import random
import site
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .job import ONE_FILE, BenchmarkError, Corpus

COMPRESSED = {"jsonl.zst": "zstd", "json.gz": "gzip"}
COMPRESSED_FILES = 16

_ROW_GROUP_DOCUMENTS = 1000
# `datasets` fails on a JSON line of over 1 MB (with pyarrow 27), so books become several documents.
_MAX_CHARACTERS = 150_000


def gather_documents(paths: list[Path], megabytes: float) -> list[str]:
    """The documents in `paths`, then installed Python files, up to the size and shuffled."""
    given = [file for path in paths for file in _text_files(path)]
    texts = chain.from_iterable(map(_documents_in, given))
    documents = _distinct(_cut(chain(texts, _installed_code())), megabytes)
    # Mixed evenly, so that every process's share and every smaller corpus are alike.
    random.Random(0).shuffle(documents)
    return documents


def first_tenth(documents: list[str]) -> list[str]:
    """The documents that make up a tenth of the bytes, the last one cut to fit."""
    room = sum(len(text.encode()) for text in documents) // 10
    tenth = []
    for text in documents:
        if piece := text.encode()[:room].decode(errors="ignore"):
            tenth.append(piece)
        if (room := room - len(text.encode())) <= 0:
            break
    return tenth


def write_rows(documents: list[str], folder: Path, files: int, copies: int = 1) -> Corpus:
    """Write JSONL and Parquet, in several files, since most peers give a core a whole file."""
    folder.mkdir()
    ends = np.cumsum([len(text) for text in documents])
    cuts = np.searchsorted(ends, np.linspace(0, ends[-1], files + 1), side="right")
    for index, (start, stop) in enumerate(pairwise(cuts)):
        share, stem = documents[start:stop], folder / f"{index:04}"
        lines = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in share)
        _write_copies(lines, stem.with_suffix(".jsonl"), copies)
        if copies == 1:
            table = pa.table({"text": pa.array(share, pa.string())})
            pq.write_table(table, stem.with_suffix(".parquet"), _ROW_GROUP_DOCUMENTS)
    return _described(folder, "".join(documents), len(documents) * copies, copies)


def write_compressed(folder: Path) -> None:
    """Add the JSONL in `folder` in each compressed format, as many files and as one."""
    lines = b"".join(file.read_bytes() for file in sorted(folder.glob("*.jsonl"))).splitlines(True)
    for place, count in (folder, COMPRESSED_FILES), (folder / ONE_FILE, 1):
        place.mkdir(exist_ok=True)
        for index in range(count):
            share = lines[len(lines) * index // count : len(lines) * (index + 1) // count]
            for suffix, codec in COMPRESSED.items():
                data = pa.Codec(codec, 3).compress(b"".join(share))
                (place / f"{index:04}.{suffix}").write_bytes(data)


def write_one_document(documents: list[str], folder: Path, copies: int = 1) -> Corpus:
    """Join `documents` into one plain text file."""
    folder.mkdir()
    text = "\n\n".join(documents)
    _write_copies(text, folder / "document.txt", copies)
    return _described(folder, text, 1, copies)


def _write_copies(text: str, path: Path, copies: int) -> None:
    with path.open("wb") as file:
        file.writelines([text.encode()] * copies)


def _described(folder: Path, text: str, documents: int, copies: int) -> Corpus:
    data = text.encode()
    checksum = hashlib.sha256(data).hexdigest()[:16]
    return Corpus(folder.name, documents, len(data) * copies / 1e6, checksum, copies > 1)


def _cut(texts: Iterable[str | None]) -> Iterator[str]:
    for text in filter(None, texts):
        for start in range(0, len(text), _MAX_CHARACTERS):
            yield text[start : start + _MAX_CHARACTERS]


def _distinct(texts: Iterable[str], megabytes: float) -> list[str]:
    documents: dict[str, None] = {}
    size = 0
    for text in texts:
        if not text.isspace() and text not in documents:
            documents[text] = None
            size += len(text.encode())
            if size >= megabytes * 1e6:
                return list(documents)
    raise BenchmarkError(
        f"There are only {size / 1e6:.0f} MB of distinct text. Lower --megabytes, or add --text."
    )


def _installed_code() -> Iterator[str]:
    files = sorted(file for root in site.getsitepackages() for file in Path(root).rglob("*.py"))
    random.Random(0).shuffle(files)
    for file in files:
        yield file.read_text(encoding="utf-8", errors="replace")


def _plain(file: Path) -> list[str]:
    return [file.read_text(encoding="utf-8")]


def _json_lines(file: Path) -> Iterator[str]:
    with (gzip.open if file.suffix == ".gz" else open)(file, "rb") as lines:
        yield from (json.loads(line)["text"] for line in lines if line.strip())


def _parquet(file: Path) -> Iterator[str]:
    for batch in pq.ParquetFile(file).iter_batches(_ROW_GROUP_DOCUMENTS):
        yield from batch[0 if batch.num_columns == 1 else "text"].to_pylist()


_READERS: dict[str, Callable[[Path], Iterable[str]]] = {
    ".txt": _plain,
    ".jsonl": _json_lines,
    ".jsonl.gz": _json_lines,
    ".json.gz": _json_lines,
    ".parquet": _parquet,
}


def _text_files(path: Path) -> list[Path]:
    candidates = sorted(path.rglob("*")) if path.is_dir() else [path]
    files = [file for file in candidates if file.is_file() and file.name.endswith(tuple(_READERS))]
    if not files:
        raise BenchmarkError(f"--text {path}: found no {', '.join(_READERS)} file. Check the path.")
    return files


def _documents_in(file: Path) -> Iterator[str]:
    read = next(reader for suffix, reader in _READERS.items() if file.name.endswith(suffix))
    try:
        yield from read(file)
    except (KeyError, ValueError) as error:
        raise BenchmarkError(
            f'{file}: {error}. --text takes UTF-8 text, and rows with a "text" field.'
        ) from error
