"""Fill in the middle: training rows rearranged as prefix, suffix, middle."""

import hashlib
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real

import numpy as np

from ..errors import UserError
from ..tokenization import Tokenizer
from ..tokens import TokenStore
from .batches import Ints
from .source_rows import Piece, Rewrite, Rewriting

# The markers of the prefix, the middle and the suffix.
_SPELLINGS = (
    ("<fim_prefix>", "<fim_middle>", "<fim_suffix>"),  # StarCoder
    ("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"),  # Qwen
    ("▁<PRE>", "▁<MID>", "▁<SUF>"),  # CodeLlama
    ("<｜fim▁begin｜>", "<｜fim▁end｜>", "<｜fim▁hole｜>"),  # DeepSeek
)
# What decoding gives for a part of a character.
_BROKEN = "\ufffd"
# The most tokens at an edge that are searched for a boundary between characters.
_EDGE = 16


@dataclass(frozen=True)
class FillInMiddle(Rewriting):
    """Rearranges pieces of documents in training rows, after chunking (Bavarian et al., 2022).

    A piece is cut in two places between characters, and its three parts are encoded again. The
    middle always ends in EOS. To keep the row's length, the start of the prefix gives way, and
    then the end of the suffix.

    Args:
        rate: The share of the pieces that are rearranged.
        spm_rate: The share of those in the joint SPM layout, PRE SUF suffix MID prefix middle. The
            rest are in PSM: PRE prefix SUF suffix MID middle.
        markers: The tokens for the prefix, the middle and the suffix, in that order. By default,
            those of StarCoder, Qwen, CodeLlama or DeepSeek that the tokenizer has.
    """

    rate: float = 0.5
    spm_rate: float = 0.5
    markers: Sequence[str] | None = None

    def __post_init__(self) -> None:
        for name in ("rate", "spm_rate"):
            if not (isinstance(value := getattr(self, name), Real) and 0 <= float(value) <= 1):
                raise UserError(f"{name}={value!r} is not valid. Pass a number from 0 to 1.")
            object.__setattr__(self, name, float(value))
        if (markers := self.markers) is not None:
            if isinstance(markers, str) or len(markers) != 3 or len(set(markers)) != 3:
                raise UserError(f"markers={markers!r} is not valid. Pass three different tokens.")
            object.__setattr__(self, "markers", tuple(markers))

    def apply(self, store: TokenStore, tokenizer: Tokenizer) -> Rewrite:
        if store.has_loss_mask:
            raise UserError(
                f"infill= cannot rearrange the conversations or prompts of {store.label}. In a "
                "mixture, give it to the sources of code."
            )
        if tokenizer.eos_id is None:
            raise UserError("infill= ends the middle with EOS. Name one with eos_token=.")
        for markers in [self.markers] if self.markers else _SPELLINGS:
            ids = [id_ for id_ in map(tokenizer.token_to_id, markers) if id_ is not None]
            if len(ids) == 3:
                rearranger = _Rearranger(self, tokenizer, ids, tokenizer.eos_id)
                rearranger.check(store.read(0, 64).tolist())
                return rearranger
        raise UserError(
            f"The tokenizer {tokenizer.name} lacks the markers for infill=. Add them with "
            f"special_tokens={list(self.markers or _SPELLINGS[0])}, or name its own with markers=."
        )


class _Rearranger:
    def __init__(self, options: FillInMiddle, tokenizer: Tokenizer, markers: list[int], eos: int):
        self._options, self._tokenizer, self._markers, self._eos = options, tokenizer, markers, eos
        # SentencePiece adds a space to a text's start, and drops one, so no part may be a start.
        self._lead = "\n" if tokenizer.adds_a_space() else ""
        self._lead_ids = tokenizer.encode(self._lead)
        self._lead_length = len(tokenizer.decode(self._lead_ids))

    def __str__(self) -> str:
        return f"{self._options} with the ids {self._markers}"

    def check(self, ids: list[int]) -> None:
        text = self._text([id_ for id_ in ids if id_ not in self._tokenizer.marker_ids()])
        again = self._tokenizer.encode(self._lead + text)[len(self._lead_ids) :]
        if self._decode(again) != text:
            raise UserError(
                f"infill= encodes text again, and {self._tokenizer.name} does not decode to the "
                "text that it encodes. Use a tokenizer that does."
            )

    def __call__(self, pieces: list[Piece]) -> None:
        chosen, texts = [], []
        for tokens, key in (one for piece in pieces for one in self._documents(piece)):
            # Checkpoints rely on these draws: do not change them.
            digest = hashlib.sha256(f"infill/{key}".encode()).digest()
            coin, layout, *cuts = (word / 2**64 for word in struct.unpack("<4Q", digest))
            if coin < self._options.rate and (text := self._text(tokens.tolist())):
                start, stop = sorted(int(cut * (len(text) + 1)) for cut in cuts)
                texts += [
                    self._lead + part for part in (text[:start], text[start:stop], text[stop:])
                ]
                chosen.append((tokens, layout < self._options.spm_rate))
        if chosen:
            ids, offsets = self._tokenizer.encode_batch(texts)
            parts = [ids[a:b].tolist() for a, b in pairwise(offsets.tolist())]
            for number, (tokens, is_spm) in enumerate(chosen):
                self._arrange(tokens, parts[3 * number : 3 * number + 3], is_spm)

    def _documents(self, piece: Piece) -> Iterator[tuple[Ints, str]]:
        """Without their BOS. Token files may mark the end of a document by EOS alone."""
        tokens, ends = piece.tokens, np.flatnonzero(piece.tokens[:-1] == self._eos) + 1
        for start, stop in pairwise([0, *ends.tolist(), len(tokens)]):
            start += int(tokens[start] == self._tokenizer.bos_id)
            yield tokens[start:stop], f"{piece.key}/{start}"

    def _text(self, ids: list[int]) -> str:
        """Its whole characters. Nothing, if it spells a marker itself."""
        ids = ids[:-1] if ids[-1:] == [self._eos] else ids
        if any(marker in ids for marker in self._markers):
            return ""
        return self._decode(self._cut_end(self._cut_start(ids, 0), 0))

    def _arrange(self, tokens: Ints, parts: list[list[int]], is_spm: bool) -> None:
        lead = len(self._lead_ids)
        if any(part[:lead] != self._lead_ids for part in parts):
            return
        (prefix, middle, suffix), (pre, mid, suf) = (part[lead:] for part in parts), self._markers
        room = len(tokens) - len(middle) - 4
        if room < 0:
            return
        prefix = self._cut_start(prefix, max(0, len(prefix) + len(suffix) - room))
        suffix = self._cut_end(suffix, max(0, len(prefix) + len(suffix) - room))
        head = [pre, suf, *suffix, mid, *prefix] if is_spm else [pre, *prefix, suf, *suffix, mid]
        ids = [*head, *middle, self._eos]
        # If whole characters leave a gap, the piece's first tokens stay where they are.
        tokens[len(tokens) - len(ids) :] = ids

    def _cut_start(self, ids: list[int], count: int) -> list[int]:
        """Without at least `count` tokens, so that it starts with a whole character."""
        for start in range(count, count + _EDGE):
            heads = (self._decode(ids[start : start + size]) for size in (1, 2, 3, 4))
            if not all(head.startswith(_BROKEN) for head in heads):
                return ids[start:]
        return ids[count:]

    def _cut_end(self, ids: list[int], count: int) -> list[int]:
        for stop in range(len(ids) - count, -1, -1)[:_EDGE]:
            # From a whole character, since SentencePiece takes a run of bytes as one.
            tail = self._cut_start(ids[:stop], stop - _EDGE) if stop > _EDGE else ids[:stop]
            if not self._decode(tail).endswith(_BROKEN):
                return ids[:stop]
        return ids[: len(ids) - count]

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(self._lead_ids + ids)[self._lead_length :]
