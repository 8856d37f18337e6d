"""A tokenizer that a tokenizer.json describes, which is nearly every one."""

import copy
import re
import threading
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import msgspec
import numpy as np
import tokenizers
import xxhash
from numpy.typing import NDArray

from ..errors import UserError
from .base import Cut, Encoded, Resumed, Tokenizer
from .cuts import ProbedCuts, find_cut_points, stages_of
from .fast import FastEncoder
from .words import PlainWords, WordBounds, WordEncoder, encode_texts, find_divider, find_seams

_DECIDES_IDS = ("added_tokens", "normalizer", "pre_tokenizer", "model")
# Byte-level BPE writes the bytes that do not print as the characters from 256 on.
_BYTE_OF = dict(enumerate([*range(33), *range(127, 161), 173], start=256))
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_loading = threading.RLock()


class JsonTokenizer(Tokenizer):
    def __init__(self, name: str, spec: str, split_special_tokens: bool) -> None:
        self.name = name
        self.split_special_tokens = split_special_tokens
        parts = msgspec.json.decode(spec, type=dict[str, msgspec.Raw])
        model = msgspec.json.decode(parts["model"], type=_Model)
        ids = [*model.vocab.values()] if isinstance(model.vocab, dict) else [len(model.vocab) - 1]
        ids += [token["id"] for token in msgspec.json.decode(parts["added_tokens"])]
        self.vocab_size = max(ids, default=-1) + 1
        if model.dropout:
            raise UserError(
                f"The tokenizer {name} has BPE dropout, so its ids are random and cannot be "
                "cached. Pass it with dropout set to None."
            )
        unset = dict.fromkeys(("truncation", "padding", "post_processor"))
        self.spec = msgspec.json.encode(parts | unset).decode()
        content = [split_special_tokens, *(parts.get(part) for part in _DECIDES_IDS)]
        self.digest = xxhash.xxh3_128_hexdigest(msgspec.json.encode(content))

    @property
    def _engine(self) -> "_Engine":
        with _loading:
            return _engine_for(self.spec, self.split_special_tokens)

    def encode_batch(self, texts: list[str]) -> Encoded:
        engine = self._engine
        with _loading:
            fast = engine.fast
            encode = partial(engine.encode_with, fast) if fast else engine.encode_without_fast
        encoded = encode(texts)
        if Resumed not in map(type, texts):
            return encoded
        ids, offsets = encoded
        leads = [len(self.encode(text[0])) if isinstance(text, Resumed) else 0 for text in texts]
        dropped = [offsets[row] + at for row, lead in enumerate(leads) for at in range(lead)]
        return Encoded(np.delete(ids, dropped), offsets - np.cumsum([0, *leads]))

    def encode(self, text: str) -> list[int]:
        return list(self._engine.reference.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._engine.reference.decode(list(ids), skip_special_tokens=False))

    def token_to_id(self, token: str) -> int | None:
        id_: int | None = self._engine.reference.token_to_id(token)
        return id_

    def _add(self, tokens: tuple[str, ...]) -> None:
        backend = tokenizers.Tokenizer.from_str(self.spec)
        backend.add_special_tokens(list(tokens))
        parts, grown = (
            msgspec.json.decode(spec, type=dict[str, msgspec.Raw])
            for spec in (self.spec, backend.to_str())
        )
        spec = msgspec.json.encode(parts | {"added_tokens": grown["added_tokens"]}).decode()
        vars(self).update(vars(JsonTokenizer(self.name, spec, self.split_special_tokens)))

    def spellings(self) -> list[bytes]:
        reference, spelled = self._engine.reference, [b""] * self.vocab_size
        is_byte_level = b'"ByteLevel"' in msgspec.json.encode(self._engine.parts()("pre_tokenizer"))
        for token, id_ in reference.get_vocab(with_added_tokens=False).items():
            if is_byte_level:
                spelled[id_] = token.translate(_BYTE_OF).encode("latin-1", "replace")
            elif _BYTE_TOKEN.fullmatch(token):
                spelled[id_] = bytes.fromhex(token[3:5])
            else:
                spelled[id_] = token.replace("▁", " ").encode()
        for id_, added in reference.get_added_tokens_decoder().items():
            spelled[id_] = added.content.encode()
        return spelled

    def adds_no_bytes(self) -> bool:
        part = self._engine.parts()
        model, splitter = part("model"), part("pre_tokenizer") or {}
        steps = splitter.get("pretokenizers", [splitter])
        changing = [step for step in steps if step.get("type") not in ("Split", "Digits")]
        extras = ("unk_token", "byte_fallback", "continuing_subword_prefix", "end_of_word_suffix")
        return (
            part("normalizer") is None
            and [(s.get("type"), s.get("add_prefix_space")) for s in changing]
            == [("ByteLevel", False)]
            and model["type"] == "BPE"
            and not any(map(model.get, extras))
            # An added token can also be a merge's result, where it may spell other bytes.
            and all(
                token["content"].isascii() or token["content"] not in model["vocab"]
                for token in part("added_tokens")
            )
        )

    def spells(self, ids: NDArray[np.int64]) -> bool:
        engine = self._engine
        return engine.keeps_text and not (ids == engine.unknown_id).any()

    def adds_a_space(self) -> bool:
        return any(
            step["type"] == "Prepend"
            or step.get("add_prefix_space")
            or step.get("prepend_scheme", "never") != "never"
            for step in self._engine.steps
        )

    def marker_ids(self) -> list[int]:
        engine = self._engine
        added = engine.reference.get_added_tokens_decoder().items()
        return [id_ for id_, token in added if token.special and id_ != engine.unknown_id] + (
            super().marker_ids()
        )

    def special_texts(self) -> list[str]:
        parts = msgspec.json.decode(self.spec, type=dict[str, msgspec.Raw])
        added = [] if self.split_special_tokens else msgspec.json.decode(parts["added_tokens"])
        return [token["content"] for token in added if token["special"]]

    def without_specials(self) -> Tokenizer:
        plain = copy.copy(self)
        plain.split_special_tokens = True
        return plain

    def character_offsets(self, texts: list[str]) -> list[list[tuple[int, int]]]:
        encodings = self._engine.reference.encode_batch(texts, add_special_tokens=False)
        return [encoding.offsets for encoding in encodings]

    @property
    def cut_points(self) -> re.Pattern[str] | None:
        return self._engine.cut_points

    def find_cut(self, text: str, start: int, stop: int) -> Cut | None:
        if cut := super().find_cut(text, start, stop):
            return cut
        with _loading:
            probed = self._engine.probed_cuts
        return probed.find(text, start, stop)


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[msgspec.Raw]
    dropout: float | None = None


class _Unigram(msgspec.Struct):
    vocab: msgspec.Raw
    type: str = ""
    unk_id: int | None = None
    byte_fallback: bool = False


class _Engine:
    """The loaded encoders. They are slow to make, so a process shares them between tasks."""

    def __init__(self, spec: str, split_special_tokens: bool) -> None:
        self._spec = spec
        self._split_special_tokens = split_special_tokens

    @cached_property
    def _raw(self) -> dict[str, msgspec.Raw]:
        return msgspec.json.decode(self._spec, type=dict[str, msgspec.Raw])

    @cached_property
    def _unigram(self) -> tuple[Any, NDArray[np.bool_]] | None:
        """Not from JSON, whose reader can move a score by a bit, and so break a tie otherwise."""
        model = msgspec.json.decode(self._raw["model"], type=_Unigram)
        if model.type != "Unigram":
            return None
        vocab = msgspec.json.decode(model.vocab, type=list[tuple[str, float]])
        built = tokenizers.Tokenizer(
            tokenizers.models.Unigram(vocab, model.unk_id, model.byte_fallback)
        )
        # A model takes long to build, so the other stages are read beside an empty one.
        empty = {"model": {"type": "BPE", "vocab": {}, "merges": []}}
        rest = tokenizers.Tokenizer.from_buffer(msgspec.json.encode(self._raw | empty))
        for stage in ("normalizer", "pre_tokenizer", "decoder"):
            setattr(built, stage, getattr(rest, stage))
        built.add_tokens([token for _, token in sorted(rest.get_added_tokens_decoder().items())])
        return built, find_seams(vocab, model.unk_id)

    @cached_property
    def reference(self) -> Any:
        reference = self._unigram[0] if self._unigram else tokenizers.Tokenizer.from_str(self._spec)
        reference.encode_special_tokens = self._split_special_tokens
        return reference

    @cached_property
    def fast(self) -> FastEncoder | None:
        fast = FastEncoder.load(self._spec, self._split_special_tokens, lambda: self.reference)
        added = [token.content for token in self.reference.get_added_tokens_decoder().values()]
        return fast if fast and fast.agrees_with(self.encode_slowly, added) else None

    @cached_property
    def encode_without_fast(self) -> Callable[[list[str]], Encoded]:
        """A distinct word at a time where that is sure to give the same ids."""
        part = self.parts()
        stages = stages_of(part("normalizer")), stages_of(part("pre_tokenizer"))
        if bounds := WordBounds.of(self.reference, *stages):
            plain = self._unigram and PlainWords.of(self.reference, stages[1], self._unigram[1])
            words = WordEncoder(bounds, self.encode_slowly, find_divider(self.reference), plain)
            if words.agrees([token["content"] for token in part("added_tokens")]):
                return words.encode_batch
        return self.encode_slowly

    @cached_property
    def cut_points(self) -> re.Pattern[str] | None:
        return find_cut_points(self.parts())

    @cached_property
    def probed_cuts(self) -> ProbedCuts:
        return ProbedCuts(self.reference, self.parts())

    @cached_property
    def steps(self) -> list[dict[str, Any]]:
        """The normalizers and pre-tokenizers, out of their sequences."""
        part = self.parts()
        return [*stages_of(part("normalizer")), *stages_of(part("pre_tokenizer"))]

    @cached_property
    def unknown_id(self) -> int | None:
        model = self.parts()("model")
        name = model.get("unk_token")
        id_: int | None = self.reference.token_to_id(name) if name else model.get("unk_id")
        return id_

    @cached_property
    def keeps_text(self) -> bool:
        """Whether nothing is dropped or rewritten on the way to tokens, NFC apart."""
        model = self.parts()("model")
        return (
            model.get("type") in ("BPE", "Unigram")
            and not any(map(model.get, ("continuing_subword_prefix", "end_of_word_suffix")))
            and all(map(_keeps_text, self.steps))
        )

    def parts(self) -> Callable[[str], Any]:
        parts = self._raw
        return lambda part: (_model_of if part == "model" else msgspec.json.decode)(parts[part])

    def encode_slowly(self, texts: list[str]) -> Encoded:
        return encode_texts(self.reference, texts)

    def encode_with(self, fast: FastEncoder, texts: list[str]) -> Encoded:
        """Halve a batch that `fast` gives up on, so that only the odd texts go the slow way."""
        if (encoded := fast.encode_batch(texts)) is not None:
            return encoded
        if len(texts) <= 2:
            return self.encode_slowly(texts)
        half = len(texts) // 2
        return self.encode_with(fast, texts[:half]).then(self.encode_with(fast, texts[half:]))


def _model_of(raw: msgspec.Raw) -> dict[str, Any]:
    """Its merges or scores stay JSON: seldom needed, so many lists would set off the collector."""
    fields = msgspec.json.decode(raw, type=dict[str, msgspec.Raw])
    long = "vocab" if "unk_id" in fields else "merges"
    return {key: one if key == long else msgspec.json.decode(one) for key, one in fields.items()}


def _keeps_text(step: dict[str, Any]) -> bool:
    if step["type"] == "Replace":
        return (step["pattern"], step["content"]) == ({"String": " "}, "▁")
    if step["type"] in ("Split", "Punctuation"):
        # An inverted pattern removes what it does not match, and those in use match everything.
        return bool(step.get("behavior") != "Removed" or step.get("invert"))
    return step["type"] in ("NFC", "Prepend", "ByteLevel", "Metaspace", "Digits")


_engine_for = lru_cache(maxsize=4)(_Engine)
