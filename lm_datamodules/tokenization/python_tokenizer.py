"""A Transformers tokenizer whose rules are in Python code, such as ByT5's."""

import copy
import json
from collections.abc import Sequence
from typing import Any

import xxhash

from ..cache import digest_of
from .base import Encoded, Tokenizer


class PythonTokenizer(Tokenizer):
    def __init__(self, name: str, original: Any) -> None:
        self.name = name
        self._copy = copy.deepcopy(original)
        self._options = {"add_special_tokens": False, "verbose": False}
        self._vocab: dict[str, int] = original.get_vocab()
        self.vocab_size = max(self._vocab.values()) + 1
        self.digest = digest_of([self._vocab, *_rules(original)])

    def encode_batch(self, texts: list[str]) -> Encoded:
        if not texts:
            return Encoded.from_lists([])
        return Encoded.from_lists(self._copy(texts, **self._options)["input_ids"])

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._copy.decode(list(ids)))

    def token_to_id(self, token: str) -> int | None:
        return self._vocab.get(token)

    def special_texts(self) -> list[str]:
        added = self._copy.added_tokens_decoder.values()
        return sorted({*self._copy.all_special_tokens, *(t.content for t in added if t.special)})

    def without_specials(self) -> Tokenizer:
        plain = copy.copy(self)
        plain._options = self._options | {"split_special_tokens": True}
        return plain


def _rules(tokenizer: Any) -> list[object]:
    """All that can be seen of how it splits text: class, settings, merges and model."""
    settings = {
        key: value
        for key, value in (tokenizer.init_kwargs | vars(tokenizer)).items()
        if isinstance(value, bool | int | float | str) and not key.endswith(("_path", "_file"))
    }
    rules: list[object] = [
        type(tokenizer).__qualname__,
        settings,
        repr(tokenizer.added_tokens_decoder),
        list(getattr(tokenizer, "bpe_ranks", ())),
    ]
    if model := getattr(tokenizer, "sp_model", None):
        rules.append(xxhash.xxh3_128_hexdigest(model.serialized_model_proto()))
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        spec = json.loads(backend.to_str())
        rules += [spec[part] for part in ("normalizer", "pre_tokenizer", "model")]
    return rules
