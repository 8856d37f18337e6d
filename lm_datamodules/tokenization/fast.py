"""The fastokens encoder, used only for a tokenizer on which it agrees with `tokenizers`.

SentencePiece BPE (Llama 2, Mistral, Gemma) is first put in a form that fastokens encodes exactly.
"""

import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import numpy as np
from fastokens._native import Tokenizer as Native

from .base import Encoded
from .cuts import MARK

_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": MARK}
_SPLIT_AT_MARKS = {
    "type": "Split",
    "pattern": {"String": MARK},
    "behavior": "MergedWithNext",
    "invert": False,
}
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_MATCHING_OPTIONS = ("lstrip", "rstrip", "single_word", "normalized")


class LeadingSpaces:
    """Adds the spaces that `Metaspace` would. `Prepend` also adds one where there is one."""

    def __init__(self, scheme: str, plain_tokens: list[str], odd_tokens: list[str]) -> None:
        self._scheme = scheme
        self._plain = re.compile(_any_of(plain_tokens))
        self._odd = re.compile(_any_of(odd_tokens)) if odd_tokens else None
        self._needs_none = re.compile(rf"[ {MARK}]|\Z|{self._plain.pattern}")

    def can_add_to(self, text: str) -> bool:
        return not (self._odd and self._odd.search(text))

    def add_to(self, texts: list[str]) -> list[str]:
        if self._scheme == "never":
            return texts
        if self._scheme == "always":
            texts = [self._plain.sub(self._with_space_after, text) for text in texts]
        return [text if self._needs_none.match(text) else " " + text for text in texts]

    def _with_space_after(self, token: re.Match[str]) -> str:
        return token[0] if self._needs_none.match(token.string, token.end()) else token[0] + " "


def rewrite(spec: str, split_special_tokens: bool) -> tuple[str, LeadingSpaces | None] | None:
    """The JSON for fastokens and what to do to texts first, or None if the ids could differ."""
    raw = msgspec.json.decode(spec, type=dict[str, msgspec.Raw])
    splitter = msgspec.json.decode(raw.get("pre_tokenizer", b"null"))
    if _is_byte_level(splitter):
        return spec, None
    model = msgspec.json.decode(raw["model"], type=dict[str, msgspec.Raw])
    if not _can_be_cut_between_tokens(model):
        return None
    # A run of unknown characters would be cut too. With no such token, it gives up on the text.
    changes: dict[str, Any] = {"model": {**model, "unk_token": ""}, "decoder": None}
    spaces = None
    if splitter and splitter["type"] == "Metaspace":
        if (
            msgspec.json.decode(raw.get("normalizer", b"null"))
            or splitter.keys() != {"type", "replacement", "prepend_scheme", "split"}
            or splitter["replacement"] != MARK
        ):
            return None
        added = msgspec.json.decode(raw["added_tokens"])
        plain = [token for token in added if _is_plain(token, split_special_tokens)]
        odd = [token["content"] for token in added if not _is_plain(token, split_special_tokens)]
        spaces = LeadingSpaces(splitter["prepend_scheme"], [t["content"] for t in plain], odd)
        changes["added_tokens"] = plain
        changes["normalizer"] = _MARK_SPACES
        changes["pre_tokenizer"] = _SPLIT_AT_MARKS if splitter["split"] else None
    return msgspec.json.encode(raw | changes).decode(), spaces


def _is_byte_level(step: dict[str, Any] | None) -> bool:
    return step is not None and (
        step["type"] == "ByteLevel" or any(map(_is_byte_level, step.get("pretokenizers", ())))
    )


def _can_be_cut_between_tokens(model: dict[str, msgspec.Raw]) -> bool:
    """Without `ByteLevel`, fastokens cuts a text between any two bytes that no token joins."""
    sees_word_ends = ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix")
    if "merges" not in model or any(
        msgspec.json.decode(model.get(option, b"null")) for option in sees_word_ends
    ):
        return False
    vocab = msgspec.json.decode(model["vocab"])
    return (
        "" not in vocab
        # It takes a piece that spells a token for that token, even if merges cannot start on it.
        and vocab.keys() >= set("".join(vocab))
        # A merged byte token joins characters that it does not spell.
        and all(map(_BYTE_TOKEN.fullmatch, filter(_BYTE_TOKEN.search, vocab)))
    )


def _is_plain(token: dict[str, Any], split_special_tokens: bool) -> bool:
    """Whether an added token matches just where it is spelled, whatever spaces are added."""
    return not (
        any(map(token.get, _MATCHING_OPTIONS))
        or (split_special_tokens and token["special"])
        or {" ", MARK} & set(token["content"])
    )


def _any_of(tokens: Iterable[str]) -> str:
    """Matches the longest, as `tokenizers` does."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


_PROBES = (
    "",
    "a",
    " a",
    "The quick brown fox's 1,234,567.89 jumps; THEY'LL say I'd've  gone\tthere...\n",
    "  two\n\n\nlines \r\n\r\n   indented \u00a0\u2028\u0085\u3000 trailing   ",
    "def f(x):\n\t\treturn {'k': x ** 2}  # <b>ok</b>\n",
    "naïve nai\u0308ve Ǆ ﬁ ſ İ Å \u212b ² ½ ٣٤ ▁mark",
    "滚滚长江东逝水，浪花淘尽英雄。こんにちは 한국어 \u1112\u1161\u11ab Привет مرحبا नमस्ते",
    "👩\u200d👩\u200d👧 🫠 \ufeff\ufffd",
    # Letters, digits and marks from recent Unicode versions, where two builds' tables can differ.
    "a\U00011f04's a\U0001e4f1's a\u1c89's a\U00010d41's a\u1ac1\u0323 a\u0897\u0323",
    "a" * 300 + " " * 70 + "=" * 130,
)


class FastEncoder:
    def __init__(
        self, native: Native, split_special_tokens: bool, spaces: LeadingSpaces | None = None
    ) -> None:
        self._spaces = spaces
        self._native = native
        self._split_special_tokens = split_special_tokens

    @staticmethod
    def load(
        spec: str, split_special_tokens: bool, meanwhile: Callable[[], object] = lambda: None
    ) -> "FastEncoder | None":
        """None for a kind of tokenizer that it does not support.

        Building it takes a good part of a second and lets go of the interpreter, for `meanwhile`.
        """
        if (rewritten := rewrite(spec, split_special_tokens)) is None:
            return None
        spec, spaces = rewritten
        with ThreadPoolExecutor(1) as thread:
            native = thread.submit(Native.from_json_str, spec)
            meanwhile()
        try:
            return FastEncoder(native.result(), split_special_tokens, spaces)
        except ValueError:
            return None

    def encode_batch(self, texts: list[str]) -> Encoded | None:
        """None where it gives up, as it does on a byte that the vocabulary lacks."""
        if self._spaces:
            if not all(map(self._spaces.can_add_to, texts)):
                return None
            texts = self._spaces.add_to(texts)
        try:
            ids, offsets = self._native.encode_batch_flat(texts, False, self._split_special_tokens)
        except ValueError:
            return None
        return Encoded(np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8"))

    def agrees_with(self, reference: Callable[[list[str]], Encoded], added: list[str]) -> bool:
        """Whether it passes the probes, one of which has the `added` tokens in every setting."""
        if self._spaces:
            added = list(filter(self._spaces.can_add_to, added))
        in_context = "".join(f"{token}a{token} b  {token}  {token}\n" for token in added)
        for probe in (*_PROBES, in_context):
            encoded = self.encode_batch([probe])
            if encoded is not None and not np.array_equal(encoded.ids, reference([probe]).ids):
                return False
        return True
