"""A tokenizer as part of an export."""

from collections.abc import Callable, Sequence
from typing import Literal, NoReturn

import msgspec

from ...errors import UserError
from ...storage import without_secrets
from ...tokenization import Tokenizer
from ...tokenization.characters import ByteTokenizer, CharTokenizer
from ...tokenization.json_tokenizer import JsonTokenizer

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

    @staticmethod
    def of(tokenizer: Tokenizer) -> "TokenizerRecord":
        values = {field: getattr(tokenizer, field) for field in _FIELDS}
        values["name"] = without_secrets(tokenizer.name)
        if isinstance(tokenizer, JsonTokenizer):
            values["split_special_tokens"] = tokenizer.split_special_tokens
            return TokenizerRecord("json", **values)
        if isinstance(tokenizer, CharTokenizer):
            return TokenizerRecord("char", **values, alphabet="".join(tokenizer._pieces[:-1]))
        is_byte = isinstance(tokenizer, ByteTokenizer)
        return TokenizerRecord("byte" if is_byte else "python", **values)

    def load(self, read_file: Callable[[], str]) -> Tokenizer:
        tokenizer: Tokenizer
        if self.kind == "json":
            tokenizer = JsonTokenizer(self.name, read_file(), self.split_special_tokens)
        elif self.kind == "char":
            tokenizer = CharTokenizer(self.alphabet, self.vocab_size > len(self.alphabet))
        else:
            tokenizer = ByteTokenizer() if self.kind == "byte" else _OnlyIds()
        for field in _FIELDS:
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
