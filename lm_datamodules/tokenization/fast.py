"""The fastokens encoder, used only for a tokenizer on which it agrees with `tokenizers`."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from fastokens._native import Tokenizer as Native

from .base import Encoded
from .sentencepiece import LeadingSpaces, rewrite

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
