"""Writing a corpus's splits as an export."""

import re
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...cache import digest_of
from ...errors import UserError
from ...storage import Location, without_secrets
from ...terminal import printable
from .. import Recipe, TokenStore, prepare_store
from ..manifest import Manifest
from ..recipe import Encoding
from ..recognition import cached_store
from ..tokenized import TokenizedCorpus
from .destination import Destination
from .manifest import (
    FORMAT_VERSION,
    MIXTURE,
    NAME_PATTERN,
    OWN,
    ExportManifest,
    SplitRecord,
    StoreRecord,
)
from .other_tools import WRITERS
from .shards import DirectBuild, copy_store
from .tokenizers import TokenizerRecord, files_of

FORMATS = (OWN, *WRITERS)


@dataclass
class Original:
    """What is exported. `rows` says how it cuts them, in plain values."""

    name: str
    job: TokenizedCorpus
    rows: dict[str, Any]


def export_corpus(
    original: Original, folder: Location, layout: str, executor: Executor | None
) -> None:
    writer = _Writer(original, Destination(folder), executor)
    writer.write_own() if layout == OWN else writer.write_for(layout)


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
    def __init__(
        self, original: Original, destination: Destination, executor: Executor | None
    ) -> None:
        self._original, self._destination, self._executor = original, destination, executor
        self._job = job = original.job.building_with(self._build)
        self._tokenizer = None if job.settings.tokenizer is None else job.tokenizer
        self._record = TokenizerRecord.of(self._tokenizer) if self._tokenizer else None
        self._may_build_there = False
        # The stores that were tokenized straight into the destination, by their folders' names.
        self._built: dict[str, tuple[TokenStore, Manifest]] = {}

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
        return {split: self._job.store(split, self._executor) for split in self._job.portions}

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
            manifest = DirectBuild(recipe, folder, executor).run()
        self._built[cached.name] = (store := manifest.open(folder)), manifest
        return store

    def _place(self, store: TokenStore) -> tuple[str, int, StoreRecord]:
        """The stored tokens that `store` is a run of, and where in them it starts."""
        for name, (whole, built) in self._built.items():
            if store.shards is whole.shards:
                start = int(store.fingerprint.partition(":")[2].partition("+")[0])
                return name, start, StoreRecord(built.source, built.dtype, True, built.shards)
        dtype = self._dtype_of(store)
        name = digest_of([_key_of(store), dtype.str])
        return name, 0, copy_store(store, self._destination.folder / "tokens" / name, dtype)

    def _dtype_of(self, store: TokenStore) -> np.dtype[Any]:
        if self._tokenizer:
            return Encoding(self._tokenizer, None, None).dtype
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
