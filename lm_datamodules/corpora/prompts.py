"""Prompts with targets, for fine-tuning and for generation: the encoders and the DataModule."""

import copy
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch.utils.data import DataLoader

from ..chat import ChatEncoder, ChatTemplate, Conversation, parse_conversation
from ..datamodule import LMDataModule
from ..errors import UserError
from ..loading.chunking import PerDocument
from ..reporting import counted
from ..sources.base import Source
from ..sources.formats import has_rows
from ..sources.paths import is_paths
from ..split_names import match_splits
from ..tokenization import Tokenizer
from ..tokens import Recipe, TokenStore, prepare_store
from ..tokens.corpus import Corpus
from ..tokens.encoder import Encoder, Selection
from ..tokens.origins import through
from ..tokens.record_encoder import BadRecord, Example, RecordEncoder
from ..tokens.splits import SplitRange, split_ranges_of
from ..tokens.store import Shard
from ..tokens.tokenized import TokenizedCorpus
from .files import files_by_split
from .prompt_records import CONVERSATIONS, NotingInput, PromptRecords, Record, Spool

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


class PromptDM(LMDataModule):
    """Prompt and target records, or conversations.

    Training, validation and test rows are prompt + target + EOS, one a row, with the loss on the
    target and EOS. The two are tokenized apart, so a target brings its own leading space. A
    conversation's target is its last assistant turn, and its prompt ends in the generation prompt.
    `transform` gives a record or a pair.

    Args:
        data: A list of dicts or pairs, a JSONL, JSON, CSV, Parquet or Arrow file, or a dataset. A
            DatasetDict keeps its splits, and so does a folder of files that are named for them.
        val_data: The same for validation. Without it, `split` holds some records out.
        test_data: The same for testing and prediction.
        prompt_column: The field that holds the prompt.
        target_column: The field that holds the target. None if there are only prompts.
        encoding: Of the files, as Python names it.
        quoting: False if quotes in CSV and TSV files are ordinary text, True if they enclose
            fields. By default they enclose fields, and a file that leaves doubt is refused.
        chat_template: For conversations: a template, as text or a file, if not the tokenizer's.
        template_kwargs: Variables for the template.
        options: The keywords of `LMDataModule`.
    """

    _defaults: ClassVar = {"chunking": PerDocument()}

    def __init__(
        self,
        data: Any,
        *,
        val_data: Any = None,
        test_data: Any = None,
        prompt_column: str = "prompt",
        target_column: str | None = "target",
        encoding: str = "utf-8",
        quoting: bool | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        template_kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self.data, self.val_data, self.test_data = data, val_data, test_data
        self.prompt_column, self.target_column = prompt_column, target_column
        self.encoding, self.quoting = encoding, quoting
        self.chat_template, self.template_kwargs = chat_template, template_kwargs
        super().__init__(**options)

    def make_corpus(self) -> Corpus:
        for name in ("data", "val_data", "test_data"):
            # An iterator cannot be read again.
            if isinstance(records := getattr(self, name), Iterator):
                vars(self)[name] = list(records)
        held_out = {"val": self.val_data, "test": self.test_data}
        columns = [self.prompt_column, *filter(None, [self.target_column])]
        chat = self.chat_template, self.template_kwargs
        return _Prompts(self.data, held_out, columns, self.encoding, self.quoting, *chat)

    def predict_dataloader(self) -> DataLoader[Any]:
        """`{"inputs": ..., "targets": [strings]}` for each record to predict.

        Those are the test split, or else the validation data if it was given, or else all of
        `data`. They are in order, each once across the ranks, and `inputs` is ready for `generate`.
        """
        job = self._mixture.sources[""].corpus
        # Records held out only to validate on are no reason to predict for fewer.
        split = "val" if "val" in job.sources and "test" not in job.split_ranges else "test"
        assert isinstance(job.corpus, _Prompts)
        bos = job.markers(with_eos=False)[0]
        encoder = PredictionEncoder(bos, None, self._options.seq_len, *job.corpus._chat(job))
        store = _encoded(job, job.split_ranges.get(split, SplitRange("train")), encoder, None)
        batches = PromptBatches(store, self._mixture.pad_id)
        return self._predict_loader(batches, store.documents or 0)

    def _needed(self, stage: str | None) -> list[str]:
        only_predicts = stage == "predict" or (stage is None and self.target_column is None)
        return [] if only_predicts else super()._needed(stage)


@dataclass
class _Prompts(Corpus):
    data: Any
    held_out: dict[str, Any]
    columns: list[str]
    encoding: str
    quoting: bool | None
    chat_template: Any
    template_kwargs: Mapping[str, Any] | None

    _keeps_records = True

    def _sources(self, job: TokenizedCorpus) -> dict[str, Spool]:
        """Spools, which hold the records as `transform` left them."""
        given = {"train": ("data", self.data)}
        if isinstance(self.data, Mapping):
            is_split_again = job.settings.split is not None or self.held_out["val"] is not None
            kept = match_splits(self.data, is_split_again, job.say)
            given = {ours: ("data", self.data[name]) for ours, name in kept.items()}
        given |= {s: (f"{s}_data", data) for s, data in self.held_out.items() if data is not None}
        spools = {}
        given |= self._named_files(job)
        is_divided = not all(
            p.is_whole for p in split_ranges_of(given, job.settings.split).values()
        )
        is_hashed = is_divided and job.settings.split_by != "position" and job.settings.edition > 1
        for split, (argument, data) in given.items():
            label, transform = f"the {split} prompts", job.transform
            if transform and is_hashed and split == "train":
                transform = NotingInput(transform, self.columns[0])
            reading = self.columns, self.encoding, self.quoting, transform
            records = PromptRecords(data, argument, *reading, job.settings.storage_options, label)
            with job._reading():
                spools[split] = spool = Spool.of(records, job.cache)
            records.report(len(spool.span), spool.store.skipped, job.say)
        return spools

    def _named_files(self, job: TokenizedCorpus) -> dict[str, tuple[str, Any]]:
        """The files of each split, where `data` has more than those to train on."""

        def is_files(data: Any) -> bool:
            # With no targets, a list of strings may be the prompts themselves.
            is_bare = len(self.columns) == 1 and isinstance(data, list)
            return is_paths(data) and (not is_bare or os.path.exists(data[0]))

        if job.settings.edition == 1 or not is_files(self.data):
            return {}
        held_out = {split: data for split, data in self.held_out.items() if is_files(data)}
        found = files_by_split(job, self.data, held_out, "data", has_rows)
        return {
            split: ("data", files)
            for split, files in found.items()
            if (job.has_some_files and (split in held_out or self.held_out.get(split) is None))
            or (len(found) > 1 and self.held_out.get(split) is None)
        }

    def _texts(self, job: TokenizedCorpus) -> list[Source]:
        return list(job.sources.values())

    def _encoder(self, job: TokenizedCorpus) -> PromptEncoder:
        return PromptEncoder(*job.markers(), job.settings.longest_record, *self._chat(job))

    def _chat(self, job: TokenizedCorpus) -> tuple[ChatTemplate | None, bool]:
        """The template if there are conversations, and whether to add a BOS that it leaves out."""
        if not any(spool.store.notes.get(CONVERSATIONS) for spool in job.sources.values()):
            return None, False
        if job.settings.tokenizer == "char":
            raise UserError('tokenizer="char" has no ids for a template\'s text. Pass "byte".')
        template = ChatTemplate.of(job.tokenizer, self.chat_template, self.template_kwargs)
        return template, bool(job.settings.add_bos)

    def _tokens(
        self,
        job: TokenizedCorpus,
        split_range: SplitRange,
        limit: int | None,
        executor: Executor | None,
    ) -> TokenStore:
        store = _encoded(job, split_range, job.encoder, executor)
        notes, records = Counter(store.notes), store.documents or 0
        empty, cut = (notes[note] + notes[CUT + EMPTY] for note in (EMPTY, CUT))
        if empty and empty >= records:
            raise UserError("The records have no targets to train on. Check target_column=.")
        if empty:
            job.say(f"has {counted(empty, 'record')} with no target, which teach EOS alone.")
        if cut:
            job.say(f"cut {counted(cut, 'record')} of {records:,} to fit seq_len.")
        return as_released(store)

    def _cuts_tokens(self, split_by: str | None) -> bool:
        return False

    def _eval_tokens(self, for_held_out: int | None) -> None:
        return None


def _encoded(
    job: TokenizedCorpus, split_range: SplitRange, encoder: Encoder, executor: Executor | None
) -> TokenStore:
    spool: Spool = job.sources[split_range.origin]
    hashes, selection = (split_range.low, split_range.high, job.settings.split_seed), Selection()
    if job.settings.split_by == "position":
        spool = replace(spool, span=range(*split_range.bounds(len(spool.span))))
    elif isinstance(spool.given.transform, NotingInput) and not split_range.is_whole:
        spool = replace(spool, hashes=hashes)
    else:
        selection = Selection(None, *hashes)
    recipe = Recipe(encoder.select(spool, selection), job.tokenizer, encoder)
    # Other machines cannot see a temporary folder.
    store = prepare_store(recipe, job.cache, None if spool.store.is_temporary else executor)
    # The key holds only the records, which may since have come from other files or lines.
    sources = spool.store.shards[0].origins if spool.store.shards else None
    store.shards = [replace(s, origins=through(s.origins, sources)) for s in store.shards]
    return store


@dataclass
class PromptBatches:
    # As `PredictionEncoder` wrote it.
    store: TokenStore
    pad: int

    def __call__(self, indexes: Sequence[int]) -> dict[str, Any]:
        """Padded on the left, since generation goes on from the last column."""
        prompts, targets = zip(*(prompt_and_target(self.store, n) for n in indexes), strict=True)
        lengths = np.array([len(prompt) for prompt in prompts])
        is_real = np.arange(lengths.max(), 0, -1) <= lengths[:, None]
        ids = np.full(is_real.shape, self.pad, np.int64)
        ids[is_real] = np.concatenate(prompts)
        return {
            "inputs": {
                "input_ids": torch.from_numpy(ids),
                "attention_mask": torch.from_numpy(is_real).long(),
            },
            "targets": list(targets),
        }
