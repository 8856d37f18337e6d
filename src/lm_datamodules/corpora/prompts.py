"""Prompts with targets, for fine-tuning and for generation."""

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from typing import Any

from torch.utils.data import DataLoader

from ..chunking import Chunking, PerDocument
from ..datamodule import LMDataModule
from ..datamodule.splits import Share
from ..errors import UserError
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

_SPLIT_NAMES = {"train": "train", "validation": "val", "val": "val", "test": "test"}


@dataclass(eq=False, repr=False)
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
    """

    data: Any
    _: KW_ONLY
    val_data: Any = None
    test_data: Any = None
    prompt_column: str = "prompt"
    target_column: str | None = "target"
    encoding: str = "utf-8"

    def predict_dataloader(self) -> DataLoader[Any]:
        """`{"inputs": ..., "targets": [strings]}` for each test record, or else all of `data`.

        The records are in order, each once across the ranks, and `inputs` is ready for `generate`.
        """
        records = self._records.get("test", next(iter(self._records.values())))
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
        if isinstance(self.data, Mapping) and (named := _SPLIT_NAMES.keys() & self.data.keys()):
            given = {ours: self.data[name] for name, ours in _SPLIT_NAMES.items() if name in named}
            if "test" in given:
                given.setdefault("val", given["test"])
        arguments = dict.fromkeys(given, "data")
        for split, data in (("val", self.val_data), ("test", self.test_data)):
            if data is not None:
                given[split], arguments[split] = data, f"{split}_data"
        columns = [self.prompt_column, *filter(None, [self.target_column])]
        records = {}
        for split, data in given.items():
            records[split] = load_records(data, arguments[split], columns, self.encoding)
            if not records[split]:
                raise UserError(f"{arguments[split]}= holds no records. Pass at least one prompt.")
        return records

    def _find_sources(self) -> dict[str, Source]:
        return {
            split: IterableSource(partial(map, "".join, records), None, f"the {split} prompts")
            for split, records in self._records.items()
        }

    def _needed(self, stage: str | None) -> list[str]:
        return [] if stage == "predict" else super()._needed(stage)

    def _default_chunking(self, split: str) -> Chunking:
        return PerDocument()

    def _default_eval_tokens(self, share: Share) -> None:
        return None

    def _is_cut_by_position(self, share: Share) -> bool:
        """Tokens never are: `_tokens` cuts between records."""
        return False

    def _tokens(self, share: Share, limit: int | None, executor: Executor | None) -> TokenStore:
        if (store := self._uncached.get((share, None))) is not None:
            return store
        records = self._records[share.origin]
        if self.split_by == "position":
            records = records[slice(*share.bounds(len(records)))]
        else:
            is_kept = hash_falls_in(share.low, share.high, self.split_seed)
            records = [record for record in records if is_kept(record.prompt)]
        encoding = Encoding(self._tokenizer, *self._markers())
        label = self._sources[share.origin].label
        store, shortened = prompt_store(records, encoding, self._layout().width, label)
        if shortened:
            self._say_once(
                f"cut {counted(shortened, 'record')} of {len(records):,} to fit seq_len."
            )
        self._uncached[share, None] = store
        return store
