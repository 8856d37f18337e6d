"""The cache format: a folder of shards and the manifest that lists them (see docs/cache.md)."""

import os
from pathlib import Path

import msgspec
import numpy as np

from ..cache import read_json, write_json
from ..errors import UserError
from .checksum import combine
from .shard import Region, Shard
from .token_store import TokenStore

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


class ShardRecord(msgspec.Struct, frozen=True):
    """A shard file holds its tokens, zeros up to a multiple of 8 bytes, then its document ends."""

    file: str
    tokens: int
    documents: int
    skipped: int
    checksum: str
    # Whether it stopped at the limit on tokens.
    cut: bool
    # The file's last bytes, which show up a copy that was allocated but never finished.
    tail: str

    def regions(self, folder: Path, dtype: str) -> tuple[Region, Region]:
        tokens = Region(folder / self.file, dtype, self.tokens)
        return tokens, Region(tokens.path, "<i8", self.documents, tokens.stop + -tokens.stop % 8)

    def is_intact(self, folder: Path, dtype: str) -> bool:
        size = -(-self.tokens * np.dtype(dtype).itemsize // 8) * 8 + self.documents * 8
        try:
            return size_and_tail(os.path.join(folder, self.file)) == (size, self.tail)
        except FileNotFoundError:
            return False


def size_and_tail(path: str | Path) -> tuple[int, str]:
    with open(path, "rb", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - 16))
        return size, file.read(16).hex()


class Manifest(msgspec.Struct, frozen=True):
    format: int
    source: str
    tokenizer: str
    dtype: str
    shards: list[ShardRecord]

    @staticmethod
    def read(folder: Path) -> "Manifest | None":
        """None if the store is unfinished or its manifest is damaged."""
        content = read_json(folder / MANIFEST)
        version = content.get("format") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UserError(
                f"{folder} has cache format {version}, and this version of lm-datamodules reads "
                f"up to {FORMAT_VERSION}. Upgrade it, or pass another cache_dir=."
            )
        try:
            return msgspec.convert(content, Manifest)
        except msgspec.ValidationError:
            return None

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, msgspec.to_builtins(self))

    def is_intact(self, folder: Path) -> bool:
        return all(record.is_intact(folder, self.dtype) for record in self.shards)

    def open(self, folder: Path) -> TokenStore:
        shards = []
        total = position = 0
        for record in self.shards:
            tokens, ends = record.regions(folder, self.dtype)
            shards.append(Shard(str(tokens.path), record.tokens, tokens, ends, record.documents))
            total = combine(total, int(record.checksum, 16), position)
            position += record.tokens
        return TokenStore(
            shards,
            self.source,
            f"{total:016x}",
            skipped=sum(record.skipped for record in self.shards),
        )
