"""The export format (see docs/export.md): its manifest, and opening and verifying an export."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

import msgspec
import xxhash

from ..cache import digest_of
from ..errors import UserError
from ..sources.paths import Names
from ..storage import Location, is_url, locate, without_secrets
from ..tokenization import Tokenizer
from ..tokenization.base import END_OF_TEXT, ByteTokenizer, CharTokenizer
from ..tokenization.json_tokenizer import JsonTokenizer
from .checks import Check, failing, hash_of
from .manifest import Manifest, ShardRecord, open_shards
from .store import TokenStore

TOKENIZER_FILE = "tokenizer.json"
_FIELDS = ("name", "digest", "vocab_size", "bos_id", "eos_id", "pad_id", "prefix", "suffix")


class TokenizerRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    kind: Literal["json", "byte", "char", "python"]
    name: str
    digest: str
    vocab_size: int
    bos_id: int | None
    eos_id: int | None
    pad_id: int | None
    prefix: tuple[int, ...]
    suffix: tuple[int, ...]
    split_special_tokens: bool = False
    alphabet: str = ""
    added: tuple[str, ...] = ()

    @staticmethod
    def of(tokenizer: Tokenizer) -> "TokenizerRecord":
        values = {field: getattr(tokenizer, field) for field in _FIELDS}
        values["added"] = tokenizer.added
        values["name"] = without_secrets(tokenizer.name)
        if isinstance(tokenizer, JsonTokenizer):
            values["split_special_tokens"] = tokenizer.split_special_tokens
            return TokenizerRecord("json", **values)
        if isinstance(tokenizer, CharTokenizer):
            return TokenizerRecord("char", **values, alphabet=tokenizer.alphabet)
        is_byte = isinstance(tokenizer, ByteTokenizer)
        return TokenizerRecord("byte" if is_byte else "python", **values)

    def load(self, read_file: Callable[[], str]) -> Tokenizer:
        tokenizer: Tokenizer
        if self.kind == "json":
            tokenizer = JsonTokenizer(self.name, read_file(), self.split_special_tokens)
        elif self.kind == "char":
            has_marker = self.vocab_size > len(self.alphabet) + len({*self.added} - {END_OF_TEXT})
            tokenizer = CharTokenizer(self.alphabet, has_marker)
        else:
            tokenizer = ByteTokenizer() if self.kind == "byte" else _OnlyIds()
        if self.kind in ("byte", "char"):
            tokenizer = tokenizer.with_specials(self.added)
        for field in (*_FIELDS, "added"):
            setattr(tokenizer, field, getattr(self, field))
        return tokenizer


def files_of(tokenizer: Tokenizer | None) -> dict[str, bytes]:
    return {TOKENIZER_FILE: tokenizer.spec.encode()} if isinstance(tokenizer, JsonTokenizer) else {}


class _OnlyIds(Tokenizer):
    """All that training needs of a tokenizer that is code, which an export does not hold."""

    def encode_batch(self, texts: list[str]) -> NoReturn:
        raise UserError(
            f"The tokenizer {self.name} is written in Python, so its export holds only its size "
            "and special ids. To work with text, pass it as tokenizer=."
        )

    def decode(self, ids: Sequence[int]) -> NoReturn:
        self.encode_batch([])

    def token_to_id(self, token: str) -> NoReturn:
        self.encode_batch([])


FORMAT_VERSION = 1
MANIFEST = "lm-datamodules.json"
# Written first. It tells an interrupted export from a folder of other data.
STARTED = "lm-datamodules-started.json"
OWN, MIXTURE = "lm-datamodules", "mixture"
# The DataModule's keywords that a manifest's `rows` keeps, as the defaults of its reader.
ROW_OPTIONS = "seq_len", "batch_format", "chunking", "eval_chunking", "infill"
NAME_PATTERN = r"^\w[\w.+-]*\Z"

Name = Annotated[str, msgspec.Meta(pattern=NAME_PATTERN)]


class StoreRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    source: str
    dtype: str
    has_documents: bool
    shards: list[ShardRecord]
    # What the shards' origins refer to by number, unless they spell their files out.
    files: list[str] | None = None

    def checks(self, folder: Location) -> list[Check]:
        return [check for record in self.shards for check in record.checks(folder, self.dtype)]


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
        # They are short already, and have no more in common with "" to be taken off.
        names = Names(whole.files, [""]) if whole.files else None
        shards = open_shards(whole.shards, folder, whole.dtype, names)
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


def checks_of(folder: Location) -> Iterator[Check]:
    """One for each file that the manifest in `folder` lists."""
    if export := Export.at(folder):
        for name, store in export.manifest.stores.items():
            yield from store.checks(export.folder_of(name))
        for name, digest in export.manifest.files.items():
            yield Check(folder / name, partial(_file_matches, folder / name, digest))
        for name in export.manifest.sources:
            yield from checks_of(folder / name)
    elif manifest := Manifest.read(folder):
        yield from manifest.checks(folder)
    elif (folder / STARTED).exists():
        raise UserError(f"The export {folder} is unfinished. Run the export again to finish it.")
    else:
        raise UserError(
            f"{folder} has no manifest that can be read. Pass the folder of an export, or the key "
            "of a finished cache entry."
        )


def _file_matches(file: Location, expected: str) -> bool:
    return hash_of(file, file.size()) == expected
