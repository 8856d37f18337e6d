"""Slices that are one stream of tokens, cut end to end or by a sliding window."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ...loading.ranks import tell
from ...reporting import counted
from ...sources.joined import Joined
from ...tokenization import Tokenizer
from ...tokens import Recipe, prepare_store
from ..windows import Windows
from .base import Cut, Prepared, Protocol, Request, too_short, with_special_tokens
from .documents import Documents, Piece
from .texts import open_text


@dataclass(frozen=True)
class Stream(Protocol):
    """The first `rows` rows, joined and tokenized as one string, up to `windows` windows' worth."""

    separator: str = "\n\n"
    special_tokens: bool = False
    rows: int | None = None
    windows: int | None = None

    slides: ClassVar[bool] = True
    takes_bos: ClassVar[bool] = True

    def prepare(self, tokenizer: Tokenizer, cache: Path) -> Prepared:
        source, origin = open_text(self.text, cache)
        recipe = Recipe(Joined(source, self.separator, self.rows), tokenizer)
        return Prepared(prepare_store(recipe, cache), origin, source=source)

    def cut(self, prepared: Prepared, tokenizer: Tokenizer, request: Request) -> Cut:
        seq_len, store = request.seq_len, prepared.store
        wanted = min(filter(None, (self.windows, request.max_windows)), default=None)
        limit = wanted and wanted * seq_len
        tokens = store.read(0, limit or len(store))
        own = len(tokens)
        if self.special_tokens:
            tokens = with_special_tokens(tokens, tokenizer)[:limit]
        if request.stride is None:
            windows = Windows.disjoint(tokens, seq_len, request.bos).first(wanted)
            found = len(windows)
        else:
            windows = Windows.sliding(tokens, seq_len, request.stride, request.bos)
            windows, found = windows.first(request.max_windows), len(tokens) // seq_len
        if not len(windows):
            raise too_short(self.name, len(tokens), seq_len)
        if self.windows and wanted and found < wanted:
            tell(
                f'Slice "{self.name}" has text for only {counted(found, "whole window")} of '
                f"{seq_len:,} tokens, not {wanted:,}."
            )
        # BOS may have been put before the tokens.
        lead = len(windows.tokens) - len(tokens) + self.special_tokens * len(tokenizer.prefix)
        own = min(own, len(windows.tokens) - lead)
        return Cut(windows, documents=self.placed(prepared, lead, own))

    def placed(self, prepared: Prepared, lead: int, count: int) -> Documents:
        """The documents, if the cut has `lead` markers and then the store's first `count` ids."""
        pieces = [Piece(0, 0, lead, 0, count)]
        return self.documents(prepared, pieces, separator=self.separator, limit=self.rows)
