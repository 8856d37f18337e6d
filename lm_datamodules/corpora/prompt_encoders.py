"""Prompts and targets as tokens, of which only the targets are scored."""

import copy
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..chat import ChatEncoder, ChatTemplate, Conversation, parse_conversation
from ..tokenization import Tokenizer
from ..tokens.record_encoder import BadRecord, Example, RecordEncoder
from ..tokens.store import Shard, TokenStore
from .prompt_records import Record

# A record that is both is noted as `CUT + EMPTY`.
CUT, EMPTY = "cut", "empty"


class _Texts(NamedTuple):
    prompt: str
    target: str
    conversation: Conversation | None = None


@dataclass
class PromptEncoder(RecordEncoder):
    """A document of at most `width` tokens per record."""

    # As cache keys spell it.
    name_in_key: ClassVar = "PromptEncoder"

    bos: int | None
    eos: int | None
    width: int
    template: ChatTemplate | None
    adds_bos_to_conversations: bool

    def description(self) -> object:
        chat = self.template and [self.template.description(), self.adds_bos_to_conversations]
        return [self.name_in_key, self.bos, self.eos, self.width, chat]

    def parse(self, record: dict[str, Any]) -> _Texts:
        prompt, target = Record(**record)
        if isinstance(prompt, str):
            return _Texts(prompt, target)
        assert self.template is not None
        try:
            conversation = parse_conversation(prompt, self.template.edition)
            return _Texts(*self.template.prompt_and_answer(conversation or prompt), conversation)
        except BadRecord as error:
            raise _unskippable(error) from error

    def split_text(self, parsed: _Texts) -> str:
        return parsed.prompt

    def encode(self, parsed: list[_Texts], tokenizer: Tokenizer) -> list[Example | BadRecord]:
        plain = [texts for texts in parsed if not texts.conversation]
        of_plain = zip(
            _encode([texts.prompt for texts in plain], tokenizer),
            map(self._ended, _encode([texts.target for texts in plain], tokenizer)),
            [None] * len(plain),
            strict=True,
        )
        of_chats = self._last_turns([t.conversation for t in parsed if t.conversation], tokenizer)
        examples: list[Example | BadRecord] = []
        for texts in parsed:
            if isinstance(pair := next(of_chats if texts.conversation else of_plain), BadRecord):
                examples.append(pair)
                continue
            prompt, target, remark = pair
            prompt, kept = self._opened(prompt, texts, tokenizer)
            note = CUT * (len(prompt) + len(target) > self.width) + EMPTY * (not texts.target)
            # The prompt gives way to the target, down to half of the row.
            prompt = _shortened(prompt, max(self.width - len(target), self.width // 2), kept)
            example = _joined(prompt, target[: self.width - len(prompt)], note)
            examples.append(example._replace(remark=remark))
        return examples

    def _last_turns(
        self, conversations: list[Conversation], tokenizer: Tokenizer
    ) -> Iterator[tuple[NDArray[Any], NDArray[Any], str | None] | BadRecord]:
        """The ids before each last turn, its own with the end of turn, and its remark."""
        assert self.template is not None
        encoded = ChatEncoder(self.template, "last", sys.maxsize).encode(conversations, tokenizer)
        for conversation, one in zip(conversations, encoded, strict=True):
            if isinstance(one, BadRecord):
                yield _unskippable(one)
            elif conversation.messages[-1]["role"] != "assistant" or not len(one.ids):
                yield BadRecord("the conversation ends with no answer to train on. Add one.")
            else:
                first, last = np.flatnonzero(one.is_target)[[0, -1]]
                yield one.ids[:first], one.ids[first : last + 1], one.remark

    def _opened(
        self, ids: NDArray[Any], texts: _Texts, tokenizer: Tokenizer
    ) -> tuple[NDArray[Any], int]:
        """A prompt's ids with their BOS, and 1 if there is one."""
        if texts.conversation and not self.adds_bos_to_conversations:
            return ids, int(ids[:1].tolist() == [tokenizer.bos_id])
        if self.bos is None:
            return ids, 0
        return ids if ids[:1].tolist() == [self.bos] else np.insert(ids, 0, self.bos), 1

    def _ended(self, ids: NDArray[Any]) -> NDArray[Any]:
        if self.eos is None or ids[-1:].tolist() == [self.eos]:
            return ids
        return np.insert(ids, len(ids), self.eos)


class PredictionEncoder(PromptEncoder):
    """A prompt's ids, and then as targets the bytes of its target's text and a zero."""

    name_in_key: ClassVar = "PredictionEncoder"

    def encode(self, parsed: list[_Texts], tokenizer: Tokenizer) -> list[Example | BadRecord]:
        examples: list[Example | BadRecord] = []
        for texts, ids in zip(parsed, _encode([t.prompt for t in parsed], tokenizer), strict=True):
            if texts.conversation and self.template and self.template.shield.is_in(texts.prompt):
                try:
                    ids = self.template.shield.encode(texts.prompt, tokenizer).ids
                except BadRecord as error:
                    examples.append(_unskippable(error))
                    continue
            prompt, kept = self._opened(ids, texts, tokenizer)
            target = np.frombuffer(texts.target.encode() + b"\0", np.uint8)
            examples.append(_joined(_shortened(prompt, self.width, kept), target))
        return examples


def _unskippable(error: BadRecord) -> BadRecord:
    """Without the advice that only `ChatDM` can follow."""
    return BadRecord(str(error).replace(', or pass on_bad_record="skip"', ""))


def _shortened(ids: NDArray[Any], length: int, kept: int) -> NDArray[Any]:
    """Keep its end, which the target follows on from, and its first `kept` ids."""
    if len(ids) <= length:
        return ids
    return np.concatenate([ids[:kept], ids[len(ids) - length + kept :]])


def _joined(prompt: NDArray[Any], target: NDArray[Any], note: str | None = None) -> Example:
    ids = np.concatenate([prompt, target])
    return Example(ids, np.arange(len(ids)) >= len(prompt), note)


def _encode(texts: list[str], tokenizer: Tokenizer) -> list[NDArray[np.uint32]]:
    ids, offsets = tokenizer.encode_batch(texts)
    return [ids[first:stop] for first, stop in pairwise(offsets.tolist())]


_HASHED_AT_ONCE = 2**22


def prompt_and_target(store: TokenStore, number: int) -> tuple[NDArray[Any], str]:
    """Of a whole store that `PredictionEncoder` wrote."""
    for shard in store.shards:
        if number < (shard.documents or 0):
            break
        number -= shard.documents or 0
    assert shard.ends is not None
    assert shard.loss_mask is not None
    ends = shard.ends()
    span = slice(ends[number - 1] if number else 0, ends[number])
    ids, is_target = shard.tokens()[span], shard.loss_mask()[span].astype(bool)
    return ids[~is_target], ids[is_target][:-1].astype(np.uint8).tobytes().decode()


def as_released(store: TokenStore) -> TokenStore:
    """With the fingerprint that checkpoints hold: a hash of its tokens, its ends and its mask."""
    hasher = xxhash.xxh3_64()
    for shard in store.shards:
        _hash(hasher, shard, shard.tokens)
    for ends in store.document_ends():
        hasher.update(ends.astype(np.int64).tobytes())
    for shard in store.shards:
        _hash(hasher, shard, shard.loss_mask)
    store = copy.copy(store)
    store._checksum = hasher.hexdigest()
    return store


def _hash(hasher: xxhash.xxh3_64, shard: Shard, array: Any) -> None:
    # Mapped anew each time, so that what was read does not stay resident.
    for start in range(0, shard.count, _HASHED_AT_ONCE):
        hasher.update(array()[start : start + _HASHED_AT_ONCE].tobytes())
