"""Prompts with targets, for fine-tuning and for generation."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import KW_ONLY
from functools import cached_property, partial
from typing import Any

from torch.utils.data import DataLoader

from ..chunking import Chunking, PerDocument
from ..datamodule import LMDataModule
from ..datamodule.signature import generated_init
from ..datamodule.splits import Share, match_splits
from ..errors import UserError, check_flags
from ..loading.loaders import predict_loader
from ..loading.prompt_batches import PromptBatches
from ..loading.samplers import PredictSampler
from ..reporting import counted
from ..sources.base import Source
from ..sources.held_out import hash_falls_in
from ..sources.iterables import IterableSource
from ..sources.prompt_records import Record, load_records
from ..store import TokenStore
from ..store.prompt_store import encode_prompts, prompt_store, shorten_prompt
from ..store.recipe import Encoding


@generated_init()
class PromptDM(LMDataModule):
    """Prompt and target records, held in memory.

    Training, validation and test rows are prompt + target + EOS, one a row, with the loss on the
    target and EOS. The two are tokenized apart, so a target brings its own leading space.

    Args:
        data: A list of dicts or pairs, a JSONL, JSON, CSV, Parquet or Arrow file, or a dataset. A
            DatasetDict keeps its splits.
        val_data: The same for validation. Without it, `split` holds some records out.
        test_data: The same for testing and prediction.
        prompt_column: The field that holds the prompt.
        target_column: The field that holds the target. None if there are only prompts.
        encoding: Of the files, as Python names it.
        quoting: False if quotes in CSV and TSV files are ordinary text, True if they enclose
            fields. By default they enclose fields, and a file that leaves doubt is reported.
    """

    data: Any
    _: KW_ONLY
    val_data: Any = None
    test_data: Any = None
    prompt_column: str = "prompt"
    target_column: str | None = "target"
    encoding: str = "utf-8"
    quoting: bool | None = None

    def __post_init__(self) -> None:
        if self.quoting is not None:
            check_flags(self, "quoting")
        super().__post_init__()

    def predict_dataloader(self) -> DataLoader[Any]:
        """`{"inputs": ..., "targets": [strings]}` for each record to predict.

        Those are the test split, or else the validation data if it was given, or else all of
        `data`. They are in order, each once across the ranks, and `inputs` is ready for `generate`.
        """
        # Records held out only to validate on are no reason to predict for fewer.
        split = "val" if "val" in self._records and "test" not in self._splits() else "test"
        records = self._share_of_records(self._shares().get(split, Share("train")))
        encoding = Encoding(self._tokenizer, self._markers(with_eos=False)[0], None)
        prompts = encode_prompts([record.prompt for record in records], encoding)
        batches = PromptBatches(
            [shorten_prompt(prompt, self.seq_len, encoding) for prompt in prompts],
            [record.target for record in records],
            self._layout().pad,
        )
        sampler = PredictSampler(len(records), self._ranks)
        return predict_loader(batches, sampler, self._eval_batch_size, self._workers())

    @cached_property
    def _records(self) -> dict[str, list[Record]]:
        given = {"train": self.data}
        if isinstance(self.data, Mapping):
            is_split_again = self.split is not None or self.val_data is not None
            kept = match_splits(self.data, is_split_again, self._say_once)
            given = {ours: self.data[name] for ours, name in kept.items()}
        arguments = dict.fromkeys(given, "data")
        for split, data in (("val", self.val_data), ("test", self.test_data)):
            if data is not None:
                given[split], arguments[split] = data, f"{split}_data"
        columns = [self.prompt_column, *filter(None, [self.target_column])]
        records = {}
        for split, data in given.items():
            records[split] = load_records(
                data, arguments[split], columns, self.encoding, self.quoting, self._say_once
            )
            if not records[split]:
                raise UserError(f"{arguments[split]}= holds no records. Pass at least one prompt.")
        return records

    def _find_sources(self) -> dict[str, Source]:
        return {
            split: IterableSource(partial(map, "".join, records), None, f"the {split} prompts")
            for split, records in self._records.items()
        }

    def _needed(self, stage: str | None) -> list[str]:
        only_predicts = stage == "predict" or (stage is None and self.target_column is None)
        return [] if only_predicts else super()._needed(stage)

    def _forget(self) -> None:
        super()._forget()
        # An iterator cannot be read again.
        if not any(
            isinstance(data, Iterator) for data in (self.data, self.val_data, self.test_data)
        ):
            vars(self).pop("_records", None)
            self._uncached = {}

    def _share_of_records(self, share: Share) -> list[Record]:
        records = self._records[share.origin]
        if self.split_by == "position":
            return records[slice(*share.bounds(len(records)))]
        is_kept = hash_falls_in(share.low, share.high, self.split_seed)
        return [record for record in records if is_kept(record.prompt)]

    def _default_chunking(self, split: str) -> Chunking:
        return PerDocument()

    def _default_eval_tokens(self, share: Share) -> None:
        return None

    def _is_cut_by_position(self, share: Share) -> bool:
        """Tokens never are: `_tokens` cuts between records."""
        return False

    def _tokens(self, share: Share, limit: int | None, executor: Executor | None) -> TokenStore:
        if (store := self._uncached.get((share, limit))) is not None:
            return store
        records = self._share_of_records(share)
        if records and not any(record.target for record in records):
            raise UserError("The records have no targets to train on. Check target_column=.")
        if empty := sum(not record.target for record in records):
            self._say_once(f"has {counted(empty, 'record')} with no target, which teach EOS alone.")
        encoding = Encoding(self._tokenizer, *self._markers())
        label = self._sources[share.origin].label
        store, shortened = prompt_store(records, encoding, self._layout().width, label)
        if shortened:
            self._say_once(
                f"cut {counted(shortened, 'record')} of {len(records):,} to fit seq_len."
            )
        if limit is not None and len(store) > limit:
            # Half a record would have no target.
            ends = next(store.document_ends())
            store = store.view(0, int(ends[ends <= limit].max(initial=0)))
        self._uncached[share, limit] = store
        return store
