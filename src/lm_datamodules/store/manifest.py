"""The cache format: a folder of shards and the manifest that lists them (see docs/cache.md)."""

from collections import Counter
from contextlib import suppress

import msgspec

from ..cache import read_json
from ..errors import UserError
from ..storage import Location, Region
from .checksum import combine
from .shard import Shard
from .token_store import TokenStore

# A store with no loss mask is still written in format 1, which older versions read.
FORMAT_VERSION = 2
MANIFEST = "manifest.json"
TAIL_BYTES = 16


class ShardRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """A shard file holds its tokens, zeros up to a multiple of 8 bytes, then its document ends.

    If it has a loss mask, a byte for each token follows.
    """

    file: str
    tokens: int
    documents: int
    skipped: int
    checksum: str
    # Whether it stopped at the limit on tokens.
    cut: bool
    # The file's last bytes, which show up a copy that was allocated but never finished.
    tail: str
    # Records that `transform` dropped. Written only if there are any.
    filtered: int = 0
    # The checksum of its loss mask, if it has one.
    mask: str | None = None
    # With a mask: its targets, and the records that were cut or left out, by the reason.
    notes: dict[str, int] | None = None

    def regions(self, folder: Location, dtype: str) -> tuple[Region, Region, Region]:
        """The tokens, the ends and the mask, which is empty if there is none."""
        tokens = Region(folder / self.file, dtype, self.tokens)
        ends = Region(tokens.path, "<i8", self.documents, tokens.stop + -tokens.stop % 8)
        return tokens, ends, Region(tokens.path, "u1", self.tokens if self.mask else 0, ends.stop)

    def open(self, folder: Location, dtype: str) -> Shard:
        tokens, ends, mask = self.regions(folder, dtype)
        masked = mask.view if self.mask else None
        return Shard(str(tokens.path), self.tokens, tokens.view, ends.whole, self.documents, masked)

    def is_intact(self, folder: Location, dtype: str) -> bool:
        last = self.regions(folder, dtype)[-1]
        try:
            # Asking for a byte too many checks the size as well.
            return last.path.read(max(0, last.stop - TAIL_BYTES), TAIL_BYTES + 1).hex() == self.tail
        except FileNotFoundError:
            return False


class Manifest(msgspec.Struct, frozen=True):
    format: int
    source: str
    tokenizer: str
    dtype: str
    shards: list[ShardRecord]

    @classmethod
    def of(cls, source: str, tokenizer: str, dtype: str, shards: list[ShardRecord]) -> "Manifest":
        return cls(
            2 if any(shard.mask for shard in shards) else 1, source, tokenizer, dtype, shards
        )

    @staticmethod
    def read(folder: Location) -> "Manifest | None":
        """None if the store is unfinished or its manifest is damaged."""
        content = read_json(folder / MANIFEST)
        version = content.get("format") if isinstance(content, dict) else None
        if not isinstance(version, int) or version <= FORMAT_VERSION:
            with suppress(msgspec.ValidationError):
                return msgspec.convert(content, Manifest)
        if isinstance(version, int) and version > 1:
            raise UserError(
                f"{folder} has cache format {version}, in a form that this version of "
                "lm-datamodules does not read. Upgrade it, or pass another cache_dir=."
            )
        return None

    def is_intact(self, folder: Location) -> bool:
        return all(record.is_intact(folder, self.dtype) for record in self.shards)

    def open(self, folder: Location) -> TokenStore:
        shards = []
        total = masks = position = 0
        notes: Counter[str] = Counter()
        for record in self.shards:
            shards.append(record.open(folder, self.dtype))
            total = combine(total, int(record.checksum, 16), position)
            masks = combine(masks, int(record.mask or "0", 16), position)
            notes.update(record.notes)
            position += record.tokens
        skipped = sum(record.skipped for record in self.shards)
        filtered = sum(record.filtered for record in self.shards)
        checksum = f"{total:016x}" + f"{masks:016x}" * (self.format > 1)
        store = TokenStore(shards, self.source, checksum, skipped=skipped, filtered=filtered)
        store.notes = dict(notes)
        return store
