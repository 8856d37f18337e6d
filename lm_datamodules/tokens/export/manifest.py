"""The export format (see docs/export.md), and opening one."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import msgspec
import xxhash

from ...cache import digest_of
from ...errors import UserError
from ...storage import Location, is_url, locate
from ...tokenization import Tokenizer
from ..checks import Check, failing
from ..manifest import ShardRecord
from ..token_store import TokenStore
from .tokenizers import TOKENIZER_FILE, TokenizerRecord

FORMAT_VERSION = 1
MANIFEST = "lm-datamodules.json"
# Written first. It tells an interrupted export from a folder of other data.
STARTED = "lm-datamodules-started.json"
OWN, MIXTURE = "lm-datamodules", "mixture"
NAME_PATTERN = r"^\w[\w.+-]*\Z"

Name = Annotated[str, msgspec.Meta(pattern=NAME_PATTERN)]


class StoreRecord(msgspec.Struct, frozen=True):
    source: str
    dtype: str
    has_documents: bool
    shards: list[ShardRecord]

    def checks(self, folder: Location) -> list[Check]:
        return [record.check(folder, self.dtype) for record in self.shards]


class SplitRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """`tokens` tokens of a store, from `start`."""

    store: Name
    start: int
    tokens: int
    # The original's, by which its checkpoints know these tokens.
    fingerprint: str
    skipped: int
    filtered: int
    # Of conversations: see `TokenStore.notes`.
    notes: dict[str, int] = {}


class ExportManifest(msgspec.Struct, frozen=True, omit_defaults=True):
    format: int
    # OWN, MIXTURE or another tool's name.
    layout: str
    tokenizer: TokenizerRecord | None = None
    # How the original cut its rows.
    rows: dict[str, Any] = {}
    splits: dict[str, SplitRecord] = {}
    # Each is the folder `tokens/<name>`.
    stores: dict[Name, StoreRecord] = {}
    # The XXH3-64 of each file that is not a shard.
    files: dict[Name, str] = {}
    # A mixture's, each an export in a folder of that name.
    sources: list[Name] = []

    def encode(self) -> bytes:
        content = json.loads(msgspec.json.encode(self))
        return json.dumps(content | {"checksum": digest_of(content)}, indent=1).encode()


@dataclass
class Export:
    folder: Location
    manifest: ExportManifest

    @staticmethod
    def at(folder: Location) -> "Export | None":
        """None if no finished export is there."""
        try:
            content = json.loads((file := folder / MANIFEST).read())
            if (version := content["format"]) <= FORMAT_VERSION:
                if content.pop("checksum") != digest_of(content):
                    raise ValueError
                return Export(folder, msgspec.convert(content, ExportManifest))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except UserError:
            raise
        except (ValueError, KeyError, TypeError, msgspec.ValidationError) as error:
            raise _damaged(file) from error
        raise UserError(
            f"{folder} has export format {version}, and this version of lm-datamodules reads up "
            f"to {FORMAT_VERSION}. Upgrade it."
        )

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        record = self.manifest.tokenizer
        return record.load(lambda: self._read(TOKENIZER_FILE).decode()) if record else None

    def folder_of(self, store: str) -> Location:
        return self.folder / "tokens" / store

    def open(self, split: str, vocab_size: int | None, cache: Path | None = None) -> TokenStore:
        """`cache` is where it is noted which shards have been checked."""
        record = self.manifest.splits[split]
        whole, folder = self.manifest.stores[record.store], self.folder_of(record.store)
        # At a URL this would download every shard.
        if not folder.is_remote:
            for file in failing(whole.checks(folder), Path(folder.address), cache):
                raise _damaged(file)
        shards = [shard.open(folder, whole.dtype) for shard in whole.shards]
        if not whole.has_documents:
            shards = [replace(shard, ends=None, documents=None) for shard in shards]
        checksum, _, span = record.fingerprint.partition(":")
        label = f"{self.folder} ({split})"
        store = _Exported(
            shards,
            label,
            checksum,
            skipped=record.skipped,
            filtered=record.filtered,
            vocab_size=vocab_size,
        )
        store.shift = int(span.partition("+")[0]) - record.start
        # The fingerprint of another tool's files does not cover all of their document ends.
        store.index_files = [self.folder / MANIFEST]
        store = store.view(record.start, record.start + record.tokens)
        store.notes = record.notes
        return store

    def _read(self, name: str) -> bytes:
        try:
            content = (self.folder / name).read()
        except FileNotFoundError as error:
            raise _damaged(self.folder / name) from error
        if xxhash.xxh3_64_hexdigest(content) != self.manifest.files[name]:
            raise _damaged(self.folder / name)
        return content


class _Exported(TokenStore):
    """Its tokens keep the positions that they had in the store they were copied from."""

    shift = 0

    @property
    def fingerprint(self) -> str:
        return f"{self._checksum}:{self.shift - self._bounds[0]}+{len(self)}"


def folder_at(place: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Location:
    """By a name that means the same in any process."""
    return locate(place if is_url(place) else os.path.abspath(os.path.expanduser(place)), options)


def _damaged(file: Location) -> UserError:
    return UserError(f"{file} is missing or damaged. Copy it again, or export to a new folder.")
