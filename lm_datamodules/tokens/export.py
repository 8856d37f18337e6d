"""Writing a corpus's splits as an export, in our own layout or another tool's."""

import json
import os
import pickle
import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..cache import digest_of, write_json
from ..errors import UserError
from ..reporting import progress_bar
from ..storage import Location, without_secrets
from ..terminal import printable
from ..tokenization import Tokenizer
from ..tokenization.base import CharTokenizer
from .build import Build, Recipe
from .encoder import Tokens, dtype_for
from .export_format import (
    FORMAT_VERSION,
    MANIFEST,
    MIXTURE,
    NAME_PATTERN,
    OWN,
    STARTED,
    Export,
    ExportManifest,
    SplitRecord,
    StoreRecord,
    TokenizerRecord,
    files_of,
)
from .manifest import MANIFEST as STORE_MANIFEST
from .manifest import Manifest
from .prepare import cached_store, prepare_store
from .shard_writer import finished_shards, names_in, write_shard
from .store import TokenStore
from .tokenized import TokenizedCorpus


class Destination:
    """The folder that an export is written to, in which no file is replaced by another."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.finished = Export.at(folder)
        if self.finished is None:
            names = names_in(folder)
            others = sorted(name for name in names if not name.startswith((".", STARTED)))
            if others and STARTED not in names:
                raise UserError(
                    f"{folder} already holds other data, such as {others[0]}. Export to a new or "
                    "empty folder."
                )

    def start(self, **plan: object) -> None:
        """Only an export with the same `plan` may go on from what this one leaves."""
        make_folder(self.folder)
        self.put(STARTED, json.dumps(plan).encode())

    def put(self, name: str, content: bytes) -> str:
        """Write a small file, unless it is there already, and give its checksum."""
        try:
            with (self.folder / name).write(overwrite=False) as file:
                file.write(content)
        except FileExistsError:
            if (self.folder / name).read() != content:
                raise self.taken() from None
        return xxhash.xxh3_64_hexdigest(content)

    def stream(self, name: str, chunks: Iterable[bytes]) -> str:
        """The same for a large file. The plan must have settled what it holds."""
        path, digest = self.folder / name, xxhash.xxh3_64()
        chunks = iter(chunks)
        if not path.exists():
            with suppress(FileExistsError), path.write(overwrite=False) as file:
                for chunk in chunks:
                    digest.update(chunk)
                    file.write(chunk)
        for chunk in chunks:
            digest.update(chunk)
        return digest.hexdigest()

    def finish(self, manifest: ExportManifest, card: str) -> None:
        with suppress(FileExistsError), (self.folder / "README.md").write(overwrite=False) as file:
            file.write(card.encode())
        self.put(MANIFEST, manifest.encode())
        if not self.folder.is_remote:
            # What killed runs left. One that still runs will find the export finished.
            root, drafts = Path(self.folder.address), f"*.{'[0-9a-f]' * 32}.tmp"
            for draft in [*root.glob(drafts), *root.glob(f"tokens/*/{drafts}")]:
                with suppress(OSError):
                    draft.unlink()

    def taken(self) -> UserError:
        return UserError(
            f"{self.folder} already holds an export, or the start of one, that is not known to be "
            "of this data, tokenizer and rows. Export to a new folder, or remove that one."
        )


def make_folder(folder: Location) -> None:
    if not folder.is_remote:
        os.makedirs(folder.address, exist_ok=True)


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


FORMATS = (OWN, *WRITERS)


@dataclass
class Original:
    """What is exported. `rows` says how it cuts them, in plain values."""

    name: str
    job: TokenizedCorpus
    rows: dict[str, Any]
    # What filters keep of the training split, if there are any.
    kept: TokenStore | None = None


def export_corpus(
    original: Original, folder: Location, layout: str, executor: Executor | None
) -> None:
    def write() -> None:
        writer = _Writer(original, Destination(folder), executor)
        writer.write_own() if layout == OWN else writer.write_for(layout)

    try:
        write()
    except FileNotFoundError:
        # Another run has finished, and removed this one's drafts. What it wrote must be the same.
        if Export.at(folder) is None:
            raise
        write()


def export_mixture(
    originals: Mapping[str, Original], folder: Location, layout: str, executor: Executor | None
) -> None:
    for name in originals:
        if not re.match(NAME_PATTERN, name):
            raise UserError(
                f"The source {name!r} would be exported to a folder of that name. Name it with "
                "letters, digits, - and _."
            )
    destination = Destination(folder)
    destination.start(layout=MIXTURE, sources=[*originals])
    for name, original in originals.items():
        export_corpus(original, folder / name, layout, executor)
    card = "# A mixture's sources\n\nEach of these folders is an export:\n\n"
    card += "".join(f"- `{name}`\n" for name in originals)
    destination.finish(ExportManifest(FORMAT_VERSION, MIXTURE, sources=[*originals]), card)


class _Writer:
    """Writes one corpus. Its shards are tokenized straight into the export, or else copied."""

    def __init__(
        self, original: Original, destination: Destination, executor: Executor | None
    ) -> None:
        self._original, self._destination, self._executor = original, destination, executor
        self._job = job = original.job.building_with(self._build)
        self._tokenizer = None if job.settings.tokenizer is None else job.tokenizer
        self._record = TokenizerRecord.of(self._tokenizer) if self._tokenizer else None
        self._may_build_there = False
        # The stores that were tokenized straight into the destination, by their folders' names.
        self._built: dict[str, tuple[TokenStore, StoreRecord]] = {}

    def write_own(self) -> None:
        destination, rows = self._destination, self._original.rows
        is_chat = self._job.corpus._is_chat
        rows = rows | {"conversations": True} if is_chat else rows
        # A sample is drawn from the whole split, which is better left in the cache.
        self._may_build_there = bool(self._executor) or not self._job.samples
        stores = self._stores()
        if destination.finished:
            there = destination.finished.manifest
            ours = {split: store.fingerprint for split, store in stores.items()}
            theirs = {split: record.fingerprint for split, record in there.splits.items()}
            if (ours, self._record, rows) != (theirs, there.tokenizer, there.rows):
                raise destination.taken()
            return
        destination.start(layout=OWN)
        splits, records = {}, {}
        for split, store in stores.items():
            name, start, records[name] = self._place(store)
            counts = len(store), store.fingerprint, store.skipped, store.filtered
            splits[split] = SplitRecord(name, start, *counts, store.notes if is_chat else {})
        files = {name: destination.put(name, c) for name, c in files_of(self._tokenizer).items()}
        manifest = ExportManifest(FORMAT_VERSION, OWN, self._record, rows, splits, records, files)
        destination.finish(manifest, self._card(stores, OWN))

    def write_for(self, tool: str) -> None:
        destination = self._destination
        stores = {split: store for split, store in self._stores().items() if len(store)}
        if any(store.has_loss_mask for store in stores.values()):
            raise UserError(
                f'format="{tool}" has no place for the loss mask of {self._original.name}, so '
                "every token would be trained on. Leave format= out."
            )
        contents = WRITERS[tool](stores, self._tokenizer)
        contents |= {name: [content] for name, content in files_of(self._tokenizer).items()}
        tokens = {split: _key_of(store) for split, store in stores.items()}
        destination.start(layout=tool, tokens=tokens, tokenizer=getattr(self._record, "digest", ""))
        if not destination.finished:
            files = {name: destination.stream(name, chunks) for name, chunks in contents.items()}
            manifest = ExportManifest(FORMAT_VERSION, tool, self._record, files=files)
            destination.finish(manifest, self._card(stores, tool))

    def _stores(self) -> dict[str, TokenStore]:
        job, kept = self._job, self._original.kept
        return {
            split: job.store(split, self._executor) if kept is None or split != "train" else kept
            for split in job.split_ranges
        }

    def _build(self, recipe: Recipe, executor: Executor | None) -> TokenStore:
        """Stands in for the cache, unless the tokens are there already."""
        destination, cache = self._destination, self._job.cache
        if not self._may_build_there or (cached := recipe.folder(cache)) is None:
            return prepare_store(recipe, cache, executor)
        folder = destination.folder / "tokens" / cached.name
        manifest = Manifest.read(folder)
        if manifest is None or not (destination.finished or manifest.is_intact(folder)):
            if (local := cached_store(recipe, cache, executor)) is not None:
                return local
            if destination.finished:
                raise destination.taken()
            destination.start(layout=OWN)
            manifest = _build_into(recipe, folder, executor)
        store = manifest.open(folder, names := recipe.source.names())
        record = StoreRecord(manifest.source, manifest.dtype, True, manifest.shards, names.short)
        self._built[cached.name] = store, record
        return store

    def _place(self, store: TokenStore) -> tuple[str, int, StoreRecord]:
        """The stored tokens that `store` is a run of, and where in them it starts."""
        for name, (whole, built) in self._built.items():
            if store.shards is whole.shards:
                start = int(store.fingerprint.partition(":")[2].partition("+")[0])
                return name, start, built
        dtype = self._dtype_of(store)
        name = digest_of([_key_of(store), dtype.str])
        return name, 0, _copy_into(store, self._destination.folder / "tokens" / name, dtype)

    def _dtype_of(self, store: TokenStore) -> np.dtype[Any]:
        if self._tokenizer:
            return dtype_for(self._tokenizer)
        dtypes = {np.asarray(shard.tokens()[:1]).dtype for shard in store.shards}
        common = np.result_type(np.uint8, *dtypes)
        return np.dtype(common if common.kind in "iu" else np.int64).newbyteorder("<")

    def _card(self, stores: Mapping[str, TokenStore], layout: str) -> str:
        record = self._record
        tokenizer = f"{_code(record.name)}, {record.vocab_size:,} ids" if record else "not known"
        lines = [
            f"# Tokens of {self._original.name}\n",
            f"Written by lm-datamodules in the `{layout}` format. `TokenFilesDM` reads this "
            "folder, and `lm-datamodules verify` checks it.\n",
            f"Tokenizer: {tokenizer}.\n",
        ]
        for split, store in stores.items():
            documents = "" if store.documents is None else f" in {store.documents:,} documents"
            mask = ", with a loss mask" * store.has_loss_mask
            lines += [
                f"- {split}: {len(store):,} tokens{documents}{mask}, from {_code(store.label)}"
            ]
        return "\n".join(lines) + "\n"


def _key_of(store: TokenStore) -> str:
    """The fingerprint of another tool's files only samples them, so their identities count too."""
    return digest_of([store.fingerprint, [file.identity() for file in store.index_files]])


def _code(text: str) -> str:
    return f"`{printable(without_secrets(text)).replace('`', '')}`"


# Not ".bin", or a glob of them would pass for files with no header, document ends and all.
_SUFFIX = ".tokens"
_TOKENS_PER_COPY = 2**24


def _build_into(recipe: Recipe, folder: Location, executor: Executor | None) -> Manifest:
    """Tokenize straight into the export, where tasks write shards under their final names."""
    make_folder(folder)
    records = (build := Build(recipe, folder, _SUFFIX, executor)).run()
    written = set(names_in(folder))
    if lost := [record.file for record in records if record.file not in written]:
        raise UserError(
            f"A worker wrote {folder / lost[0]}, but this machine does not see it. Export to a "
            "bucket, or to a folder that all of them share."
        )
    source, tokenizer = map(without_secrets, (recipe.source.label, recipe.tokenizer.name))
    manifest = Manifest.of(source, tokenizer, build.dtype, records)
    write_json(folder / STORE_MANIFEST, manifest)
    return manifest


def _copy_into(store: TokenStore, folder: Location, dtype: np.dtype[Any]) -> StoreRecord:
    """Copy the tokens of `store`, which may be a view or a sample, with their ends and mask."""
    make_folder(folder)
    finished, records = finished_shards(folder, dtype.str), []
    with progress_bar(f"Exporting {store.label}", len(store), " tokens") as bar:
        for index, (start, count, ends) in enumerate(_runs_of(store)):
            if (record := finished.get(index)) is None:
                ids = store.gather([start], [count]).astype(dtype)
                mask = store.gather_loss_mask([start], [count]) if store.has_loss_mask else None
                starts = np.append(0, ends[ends < count]) + start
                origins = store.origins_at(starts, short=True) if store.has_origins else None
                path = folder / f"{index:06}{_SUFFIX}"
                record = write_shard(path, [Tokens(ids, ends, mask)], origins=origins)
            records.append(record)
            bar.update(count)
    return StoreRecord(without_secrets(store.label), dtype.str, store.has_documents, records)


def _runs_of(store: TokenStore) -> Iterator[tuple[int, int, NDArray[np.int64]]]:
    """The start, the length and the document ends of each shard to write."""
    coming = store.document_ends() if store.has_documents else iter(())
    ends = np.empty(0, np.int64)
    for start in range(0, len(store), _TOKENS_PER_COPY):
        stop = min(start + _TOKENS_PER_COPY, len(store))
        while (not len(ends) or ends[-1] <= stop) and (more := next(coming, None)) is not None:
            ends = np.append(ends, more)
        within, ends = np.split(ends, [ends.searchsorted(stop, "right")])
        yield start, stop - start, within - start
