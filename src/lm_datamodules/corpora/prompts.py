"""Prompts with targets, for fine-tuning and for generation."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from ..chunking import PerDocument
from ..corpus import Corpus, TokenizedCorpus
from ..corpus.portions import Portion
from ..datamodule import LMDataModule
from ..datamodule.feeds import CorpusFeed
from ..datamodule.signature import generated_init
from ..errors import UserError
from ..loading.prompt_batches import PromptBatches
from ..reporting import counted
from ..sources.held_out import hash_falls_in
from ..sources.iterables import IterableSource
from ..sources.prompt_records import Record, load_records
from ..split_names import match_splits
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
        transform: A function from a record to a record or a pair, or to None to drop it.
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

    _default_chunkings = PerDocument(), PerDocument()

    def make_corpus(self) -> Corpus:
        for name in ("data", "val_data", "test_data"):
            # An iterator cannot be read again.
            if isinstance(records := getattr(self, name), Iterator):
                vars(self)[name] = list(records)
        held_out = {"val": self.val_data, "test": self.test_data}
        columns = [self.prompt_column, *filter(None, [self.target_column])]
        return _Prompts(self.data, held_out, columns, self.encoding, self.quoting)

    def predict_dataloader(self) -> DataLoader[Any]:
        """`{"inputs": ..., "targets": [strings]}` for each record to predict.

        Those are the test split, or else the validation data if it was given, or else all of
        `data`. They are in order, each once across the ranks, and `inputs` is ready for `generate`.
        """
        feed = self._feed
        assert isinstance(feed, CorpusFeed)
        job = feed.corpus
        # Records held out only to validate on are no reason to predict for fewer.
        split = "val" if "val" in job.origins and "test" not in job.portions else "test"
        records = _records_in(job, job.portions.get(split, Portion("train")))
        encoding = Encoding(job.tokenizer, job.markers(with_eos=False)[0], None)
        prompts = encode_prompts([record.prompt for record in records], encoding)
        batches = PromptBatches(
            [shorten_prompt(prompt, self.seq_len, encoding) for prompt in prompts],
            [record.target for record in records],
            feed.layout(self._seed).pad,
        )
        return self._predict_loader(batches, len(records))

    def _needed(self, stage: str | None) -> list[str]:
        only_predicts = stage == "predict" or (stage is None and self.target_column is None)
        return [] if only_predicts else super()._needed(stage)


class _Records(IterableSource):
    def __init__(self, records: list[Record], label: str) -> None:
        super().__init__(partial(map, "".join, records), None, label)
        self.all = records


@dataclass
class _Prompts(Corpus):
    data: Any
    held_out: dict[str, Any]
    columns: list[str]
    encoding: str
    quoting: bool | None

    def _origins(self, job: TokenizedCorpus) -> dict[str, _Records]:
        given = {"train": ("data", self.data)}
        if isinstance(self.data, Mapping):
            is_split_again = job.settings.split is not None or self.held_out["val"] is not None
            kept = match_splits(self.data, is_split_again, job.say)
            given = {ours: ("data", self.data[name]) for ours, name in kept.items()}
        given |= {s: (f"{s}_data", data) for s, data in self.held_out.items() if data is not None}
        origins = {}
        for split, (argument, data) in given.items():
            reading = self.columns, self.encoding, self.quoting, job.say, job.transform
            if not (
                records := load_records(data, argument, *reading, job.settings.storage_options)
            ):
                raise UserError(f"{argument}= holds no records. Pass at least one prompt.")
            origins[split] = _Records(records, f"the {split} prompts")
        return origins

    def _tokens(
        self, job: TokenizedCorpus, portion: Portion, limit: int | None, executor: Executor | None
    ) -> TokenStore:
        records = _records_in(job, portion)
        if records and not any(record.target for record in records):
            raise UserError("The records have no targets to train on. Check target_column=.")
        if empty := sum(not record.target for record in records):
            job.say(f"has {counted(empty, 'record')} with no target, which teach EOS alone.")
        encoding, label = Encoding(job.tokenizer, *job.markers()), job.origins[portion.origin].label
        store, shortened = prompt_store(records, encoding, job.settings.longest_record, label)
        if shortened:
            job.say(f"cut {counted(shortened, 'record')} of {len(records):,} to fit seq_len.")
        if limit is not None and len(store) > limit:
            # Half a record would have no target.
            ends = next(store.document_ends())
            store = store.view(0, int(ends[ends <= limit].max(initial=0)))
        return store

    def _cuts_tokens(self, split_by: str | None) -> bool:
        """Never: `_records_in` cuts between records."""
        return False

    def _eval_tokens(self, for_held_out: int | None) -> None:
        return None


def _records_in(job: TokenizedCorpus, portion: Portion) -> list[Record]:
    records: list[Record] = job.origins[portion.origin].all
    if job.settings.split_by == "position":
        return records[slice(*portion.bounds(len(records)))]
    is_kept = hash_falls_in(portion.low, portion.high, job.settings.split_seed)
    return [record for record in records if is_kept(record.prompt)]
