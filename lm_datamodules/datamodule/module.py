"""LMDataModule: it holds a corpus, and implements Lightning's hooks."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from copy import copy
from functools import partial
from importlib import import_module
from itertools import chain, repeat
from operator import itemgetter
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch.utils.data import DataLoader

from .. import lightning_internals as internals
from ..errors import UserError, check_choice, whole_number
from ..evaluation.overlap.result import OverlapResult
from ..loading.batches import Batch, collate
from ..loading.chunking import Chunking, Packed
from ..loading.dataset import RowDataset
from ..loading.loaders import EpochLoader, Workers, batch_loader, predict_loader
from ..loading.ordered import OrderedDataset
from ..loading.ranks import Ranks, ambient_ranks, in_process_group
from ..loading.run import BaseRun, Course, pace_for
from ..loading.samplers import EndlessSampler, EpochSampler, EvalSampler, PredictSampler
from ..loading.staged_run import StagedRun
from ..loading.state import DataState
from ..model.isolation import guard_if_isolated
from ..split_names import SPLITS
from ..tokenization import Tokenizer
from ..tokens.corpus import Corpus
from ..tokens.tokenized import Settings
from .agreement import on_all_ranks
from .arguments import Arguments
from .checkpoints import read_checkpoint, state_in
from .feeds import CorpusFeed, MixedFeed, Speaker, existing, stand_in
from .fit import FitLoader, FitSampler, add_callback
from .means import ExactMeans
from .model_checks import VocabularyCheck
from .options import GPT2, Options
from .progress import Progress
from .signature import RecordsCall, generated_init, overridable
from .text import Documents

_NEEDED = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("test",)}
# These change how rows are served, not what they are. Lightning's tuners set them during a run.
_SERVING = ("batch_size", "eval_batch_size", "num_workers")


@generated_init()
class LMDataModule(LightningDataModule, Arguments, metaclass=RecordsCall):
    """The base of every corpus: tokenizes it once, then serves sharded, seeded, resumable rows.

    A subclass implements `make_corpus`. For text that one function can yield, `documents` and
    `corpus_key` will do instead.
    """

    #: The splits that `documents` knows, of "train", "val" and "test".
    corpus_splits: ClassVar[tuple[str, ...]] = ("train",)
    # For training and for evaluation.
    _default_chunkings: ClassVar[tuple[Chunking, Chunking]] = Packed(), Packed()
    # For a model that has no tokenizer of its own. None if the data needs none.
    _usual_tokenizer: ClassVar[str | None] = GPT2

    def __post_init__(self) -> None:
        LightningDataModule.__init__(self)
        self.allow_zero_length_dataloader_with_multiple_devices = True
        self._say = Speaker(type(self).__name__)
        self._progress = Progress()
        self._tokenizers: dict[Any, Tokenizer] = {}
        self._made_feed: CorpusFeed | MixedFeed | None = None
        self._datasets: dict[str, RowDataset] = {}
        self._is_just_prepared = self._is_set_up = False
        self._models_tokenizer: str | None = None
        # See `DataState.tokens_of_edition_1`.
        self._tokens_of_edition_1: frozenset[str] = frozenset()

    save_hyperparameters = Arguments.save_hyperparameters

    @property
    def trainer(self) -> Trainer | None:
        """The Trainer that it was last given to."""
        return vars(self).get("trainer")

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        if any(kind.__module__.startswith("pytorch_lightning.") for kind in type(trainer).__mro__):
            raise UserError(
                f"{type(self).__name__} needs the Trainer of lightning, not of pytorch_lightning. "
                'Write "import lightning.pytorch as pl", for the model and the callbacks too.'
            )
        vars(self)["trainer"] = trainer
        # Before Lightning warns that nothing says when the fit ends.
        if trainer and self.stages and trainer.state.fn == "fit" and trainer.max_epochs is None:
            internals.set_limits(trainer, trainer.max_steps, -1)
        if trainer and self._running:
            # Transformers' models take seconds to import.
            from ..model.vocabulary import own_tokenizer

            if self._named_tokenizer is None and self._usual_tokenizer:
                self._follow_tokenizer(own_tokenizer(trainer.lightning_module, self.cache_dir))
            if self._running == "fit":
                internals.on_checkpoint_chosen(trainer, self._follow_checkpoint)

    def make_corpus(self) -> Corpus | None:
        """Where the text is. It is called again at each `prepare_data`."""
        return None

    def documents(self, split: str) -> Iterable[str]:
        """The text of each document of one of the corpus's own splits, in one order every time."""
        if (corpus := self.make_corpus()) is None:
            raise NotImplementedError(f"{type(self).__name__} must implement documents(split).")
        return filter(None, corpus._sources(self._corpus_feed().corpus)[split].rows())

    def corpus_key(self) -> str | None:
        """Text that changes whenever `documents` does. With None, each run tokenizes afresh."""
        return None

    @property
    def vocab_size(self) -> int:
        """One more than the largest id, added tokens included."""
        return self._tokenizer.vocab_size

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with no special tokens added."""
        return self._tokenizer.encode(text)

    def decode(self, ids: Sequence[int] | torch.Tensor) -> str:
        """The text of a row of ids, special tokens included. Ignored labels are left out."""
        known = [id_ for id_ in map(int, ids) if id_ >= 0]
        if known and max(known) >= self.vocab_size:
            raise UserError(f"The id {max(known)} is outside the vocabulary of {self.vocab_size}.")
        return self._tokenizer.decode(known)

    @property
    def train_dataset(self) -> RowDataset:
        """The training rows, unshuffled. For a mixture with weights, an epoch of its order."""
        return self._dataset("train")

    @property
    def val_dataset(self) -> RowDataset:
        """The validation rows."""
        return self._dataset("val")

    @property
    def test_dataset(self) -> RowDataset:
        """The test rows or, if there is no test split, the validation rows."""
        return self._dataset("test")

    def prepare_data(self, executor: Executor | None = None) -> None:
        """Download and tokenize what the running stage needs or, outside a Trainer, everything.

        Args:
            executor: Runs the tasks, such as Dask's `client.get_executor()`. Its workers must see
                the data and the cache at the same paths. By default they run in this process.
        """
        self._is_set_up = False
        self._feed.refresh(lists_again=True)
        if self.trainer and self._running:
            self._check_vocabulary(self.trainer.lightning_module, is_whole=False)
        for split in self._needed(self._running):
            self._feed.dataset(split, self._seed, executor)
        self._is_just_prepared = True

    def setup(self, stage: str | None = None) -> None:
        """Open the splits that `stage` needs or, with no stage, all of them."""
        if not self._is_just_prepared:
            self._feed.refresh(lists_again=False)
        self._is_just_prepared = False
        if self._running and in_process_group():
            on_all_ranks(partial(self._open, stage))
            add_callback(self.trainer, ExactMeans)
        else:
            self._open(stage)
        if self._running:
            self._is_set_up = True
            internals.hide_warnings_with_no_remedy()
            guard_if_isolated(self.trainer, map(self._dataset, self._needed(stage)), self.seq_len)
            add_callback(self.trainer, VocabularyCheck).check = self._check_vocabulary
        if self._running == "fit":
            assert self.trainer is not None
            is_new = all(feed.edition > 1 for feed in self._source_feeds.values())
            if is_new and self.trainer.enable_validation and "val" in self._feed.splits:
                self._rows_to_evaluate("val")
            run = self._progress.start_fit(self._course(), self.trainer)
            run.prepare(self._ranks().size, self.batch_size)

    def teardown(self, stage: str) -> None:
        """Options may be changed again."""
        self._is_set_up = False

    def train_dataloader(self) -> DataLoader[Any]:
        """This rank's share of each global batch. An epoch drops its last incomplete one."""
        if self._running == "fit" and (run := self._progress.fit):
            sampler = FitSampler(run, partial(getattr, self, "batch_size"), self._ranks)
            return batch_loader(self.train_dataset, sampler, self._workers(), FitLoader)
        if self.stages:
            raise UserError(
                "A loader alone cannot follow stages. Give the Trainer the DataModule itself, as "
                "datamodule=, loop over iter_steps(), or hand over ordered_dataset()."
            )
        course = self._course()
        pace_for(course.order, self._ranks().size, self.batch_size)
        if self.skip_steps:
            raise UserError(
                "A loader alone cannot follow skip_steps. Give the Trainer the DataModule itself, "
                "as datamodule=, or loop over iter_batches()."
            )
        epochs = EpochSampler(course, self.batch_size, self._ranks, self._progress.epochs)
        return batch_loader(self.train_dataset, epochs, self._workers(), EpochLoader)

    def val_dataloader(self) -> Any:
        """Every validation row once across the ranks, in equal numbers of batches."""
        if self._running == "fit" and not ("val" in self._feed.splits and len(self.val_dataset)):
            return []
        return self._eval_loaders(self._rows_to_evaluate("val"))

    def test_dataloader(self) -> Any:
        """Every test row once across the ranks, in equal numbers of batches."""
        return self._eval_loaders(self._rows_to_evaluate("test"))

    def predict_dataloader(self) -> Any:
        """Every test row once across the ranks, with no filler."""
        dataset = self._rows_to_evaluate("test")
        return self._predict_loader(dataset.batch, len(dataset))

    def iter_batches(
        self,
        split: str = "train",
        *,
        rank: int | None = None,
        world_size: int | None = None,
        peek: bool = False,
        fetch_ahead: bool = False,
    ) -> Iterator[Batch]:
        """Batches for a loop with no Trainer, until the stages end or else for ever.

        Training goes on from the last batch yielded, which `state_dict` records. Evaluation goes
        round its rows in order.

        Args:
            split: "train", "val" or "test".
            rank: With `world_size`, the share to take. By default, the process's own.
            world_size: The number of shares.
            peek: Look at the training batches from here on, and move nothing.
            fetch_ahead: The loop holds one batch that it has not yet trained on, as nanoGPT's
                does, so `state_dict` leaves the last one out.
        """
        check_choice("split", split, SPLITS)
        ranks = self._ranks_given(rank, world_size)
        if split == "train":
            return map(itemgetter(0), self._follow(ranks, peek, fetch_ahead))
        loader = self._eval_loader(self._rows_to_evaluate(split), lambda: ranks)
        return chain.from_iterable(repeat(loader))

    def iter_steps(
        self, *, rank: int | None = None, world_size: int | None = None, peek: bool = False
    ) -> Iterator[list[Batch]]:
        """As `iter_batches`, with the batches of each optimizer step in a list."""
        return _in_steps(self._follow(self._ranks_given(rank, world_size), peek, False))

    def ordered_dataset(self, *, world_size: int | None = None) -> OrderedDataset:
        """The training rows of all ranks in the run's own order, for a loop with its own loader.

        Read it in order, `batch_size` rows at a time, with `collator`.

        Args:
            world_size: The ranks that share it. By default, all the processes.
        """
        size = self._ranks().size if world_size is None else whole_number("world_size", world_size)
        if self._progress.saved:
            raise UserError(
                "ordered_dataset() starts from the first row, and cannot go on from the state that "
                "was loaded. Loop over iter_batches(), or drop the state: load_state_dict({})."
            )
        return OrderedDataset(self._course(), self.batch_size, size)

    @overridable
    def collator(self) -> Callable[[Sequence[Any]], Batch]:
        """A function that makes a batch of rows from any of the datasets, padded as needed."""
        return partial(collate, pad=next(iter(self._source_feeds.values())).layout(self._seed).pad)

    @overridable
    def source_names(self) -> list[str]:
        """What a batch's `source_index` refers to. One corpus alone has the empty name."""
        return list(self._source_feeds)

    @overridable
    def tokens_seen(self) -> int:
        """The tokens trained on so far, over all ranks and restarts. Padding does not count."""
        return state.tokens_seen if (state := self._progress.state()) else 0

    @overridable
    def total_steps(self) -> int | None:
        """The optimizer steps of all the stages, or None if there are no stages."""
        run: Any = self._progress.fit if self._running == "fit" and self._is_set_up else None
        if self.stages and run is None:
            run = self._progress.going_on(self._course())
            run.begin(self._ranks().size, self.batch_size)
        return int(run.total_steps) if self.stages else None

    def export(
        self,
        destination: str | os.PathLike[str],
        *,
        format: str = "lm-datamodules",
        executor: Executor | None = None,
    ) -> None:
        """Write every split's tokens to a folder that `TokenFilesDM` reads with nothing else.

        Args:
            destination: A folder or a URL. An interrupted export to it is resumed.
            format: Or "megatron" or "nanogpt", for those tools' own readers.
            executor: Its workers write straight to the destination, and need no shared disk.
        """
        from .export import export_data

        export_data(self, destination, format, executor)

    def overlap(
        self, slices: Any, *, n: int = 13, executor: Executor | None = None
    ) -> dict[str, OverlapResult]:
        """How much of each text is in the training tokens, and where, by the text's name.

        Args:
            slices: A slice's name, a `Slice`, "val", "test" or a file, or a list of them.
            n: The shortest run of tokens that counts as a match.
            executor: Runs the scan. Its workers must see the tokens at the same paths.
        """
        # Slices are a layer above this one, as they may be made of a DataModule.
        glue = import_module("..evaluation.overlap.texts", __package__)
        return dict(glue.overlap_of(self, slices, n, executor, glue.steps_of(self)))

    def state_dict(self) -> dict[str, Any]:
        """Where training stands in the data, as plain values."""
        return state.to_dict() if (state := self._progress.state()) else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make training go on from a `state_dict`."""
        checkpoint = internals.checkpoint_being_loaded(self.trainer)
        if checkpoint is None:
            self._progress.load(state_dict)
            self._follow_edition(self._progress.saved)
        elif self.trainer and self._running == "fit" and self._progress.fit:
            state = DataState.from_dict(state_dict)
            if self._follow_edition(state):  # the checkpoint could not be read beforehand
                self.teardown("fit")
                self.setup("fit")
                internals.forget_loaders(self.trainer)
            self._progress.fit.restore(state)
            self._progress.fit.realign(checkpoint, self._ranks().size, self.batch_size)

    def __str__(self) -> str:
        # Lightning's own makes every loader, and so would download the corpus.
        lines = [f"{split}: {dataset.summary()}" for split, dataset in self._datasets.items()]
        return "\n  ".join([type(self).__name__, *lines])

    @property
    def _feed(self) -> CorpusFeed | MixedFeed:
        self._made_feed = self._made_feed or self._corpus_feed()
        return self._made_feed

    @property
    def _source_feeds(self) -> dict[str, CorpusFeed]:
        return feed.sources if isinstance(feed := self._feed, MixedFeed) else {"": feed}

    def _corpus_feed(
        self, options: Options | None = None, mixture: "LMDataModule | None" = None
    ) -> CorpusFeed:
        """A mixture passes its own keywords, and itself for what its sources share."""
        given, owner = options or self._options(), mixture or self

        def feed_of(edition: int, tokenizer: Any) -> CorpusFeed:
            options = copy(given)
            if options.tokenizer is None and self._usual_tokenizer:
                options.tokenizer = tokenizer or self._usual_tokenizer
            chunkings, shared = self._default_chunkings, owner._tokenizers
            return CorpusFeed(self._corpus, options, chunkings, shared, self._say, edition)

        if owner._tokens_of_edition_1:
            # Only the very tokens of the saved run keep the old defaults.
            with suppress(UserError):
                feed = feed_of(1, owner._named_tokenizer)
                if feed.corpus.store("train").fingerprint in owner._tokens_of_edition_1:
                    self._say("goes on under the defaults of the version that began this run.")
                    return feed
        return feed_of(Settings.edition, owner._named_tokenizer or owner._models_tokenizer)

    @property
    def _named_tokenizer(self) -> Any:
        return self.tokenizer

    def _follow_tokenizer(self, name: str | None) -> None:
        """Take the tokenizer of the model that is to be run, unless one was named."""
        if name != self._models_tokenizer and self._named_tokenizer is None:
            self._models_tokenizer, self._made_feed, self._datasets = name, None, {}
            self._save_argument("tokenizer", name)
            if name:
                self._say(f"uses the model's tokenizer, {name}.")

    def _follow_checkpoint(self, path: Any) -> None:
        """Look at a checkpoint before any text is read, since its state may say how to read it."""
        self._progress.coming = None
        if path is not None:
            with suppress(UserError):
                checkpoint = read_checkpoint(Path(path).expanduser())
                self._follow_edition(state := state_in(checkpoint))
                self._progress.coming = (state, checkpoint.get("global_step", 0)) if state else None
        elif not (self._progress.saved or (self.trainer and self.trainer.global_step)):
            self._follow_edition(None)

    def _follow_edition(self, state: DataState | None) -> bool:
        """Whether the data must be opened again, to be read as that of `state` was."""
        tokens = state.tokens_of_edition_1 if state else frozenset()
        if has_changed := tokens != self._tokens_of_edition_1:
            self._tokens_of_edition_1, self._made_feed, self._datasets = tokens, None, {}
        return has_changed

    def _check_vocabulary(self, module: LightningModule, is_whole: bool = True) -> None:
        """Before the module is whole, only a tokenizer that can never fit it is refused."""
        from ..model import vocabulary

        feeds = self._source_feeds.values()
        is_allowed = self.allow_other_tokenizer or any(feed.edition == 1 for feed in feeds)
        if any(feed.options.tokenizer is not None for feed in feeds):
            own = None if is_whole or is_allowed else vocabulary.load_own_tokenizer(module)
            if is_whole or (own and vocabulary.other_meaning(self._tokenizer, own)):
                vocabulary.check_vocabulary(module, self._tokenizer, is_allowed, self.cache_dir)
        if is_whole and (size := vocabulary.ids_taken(module, is_allowed)):
            for dataset in self._datasets.values():
                for name, rows in dataset.by_source.items():
                    if self._source_feeds[name].options.tokenizer is None:
                        rows.store.limit_ids(size)

    def _corpus(self) -> Corpus:
        corpus = self.make_corpus()
        if corpus is not None and type(self).documents is LMDataModule.documents:
            return corpus
        return Documents(type(self), self.documents, self.corpus_key(), corpus, self.corpus_splits)

    def _apply_change(self, name: str) -> None:
        if name not in _SERVING:
            if self._running and self._is_set_up:
                raise UserError(
                    f"{name} cannot change while the Trainer runs. Stop, and resume from a "
                    "checkpoint with the new value."
                )
            self._made_feed, self._datasets = None, {}
        self._progress.is_stale = True

    @property
    def _tokenizer(self) -> Tokenizer:
        return self._feed.tokenizer

    @property
    def _seed(self) -> int:
        return int(os.environ.get("PL_GLOBAL_SEED", 0)) if self.seed is None else self.seed

    @property
    def _running(self) -> str | None:
        """What the Trainer is running now, if anything."""
        if self.trainer is None or self.trainer.state.fn is None:
            return None
        running = self.trainer.state.status == "running"
        return TrainerFn(self.trainer.state.fn).value if running else None

    def _ranks(self) -> Ranks:
        if self.trainer is None or self._running is None:
            return ambient_ranks()
        # Not the global rank: tensor-parallel peers need the same rows.
        shares = self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        return Ranks(shares["rank"], shares["num_replicas"])

    def _workers(self) -> Workers:
        if self.trainer is None or self._running is None:
            # Pinning would start CUDA, after which no process could be forked to use it.
            return Workers(self.num_workers, torch.cuda.is_initialized())
        return Workers(self.num_workers, self.trainer.strategy.root_device.type == "cuda")

    def _needed(self, stage: str | None) -> list[str]:
        splits, wanted = self._feed.splits, _NEEDED[TrainerFn(stage).value] if stage else SPLITS
        return [s for s in dict.fromkeys(stand_in(one, splits) for one in wanted) if s in splits]

    def _open(self, stage: str | None) -> dict[str, dict[str, Any]]:
        """Make the splits' datasets afresh, and describe them for comparing with other ranks."""
        needed = self._needed(stage)
        self._datasets = {key: rows for key, rows in self._datasets.items() if key not in needed}
        settings = {"seed": self._seed, "shuffle": self.shuffle, "batch_size": self.batch_size}
        settings |= {"stages": repr(self.stages), "token_weighted": self.token_weighted}  # type: ignore[dict-item]
        return {split: self._dataset(split).identity() | settings for split in needed}

    def _dataset(self, wanted: str) -> RowDataset:
        if (split := existing(wanted, self._feed.splits, self._say)) not in self._datasets:
            dataset = self._datasets[split] = self._feed.dataset(split, self._seed)
            self._say(f"{split}: {dataset.summary()}")
            dataset.tells_origin = self.with_origin
            for name, rows in dataset.by_source.items():
                rows.tells_origin, rows.number = self.with_origin, [*self._source_feeds].index(name)
            dataset.is_training = split == "train"
            dataset.has_stages = dataset.is_training and bool(self.stages)
        return self._datasets[split]

    def _rows_to_evaluate(self, split: str) -> RowDataset:
        if not len(dataset := self._dataset(split)):
            raise UserError(
                f"The {split} split is too short for one row of seq_len={self.seq_len}: "
                f"{dataset.summary()}. Hold out more with split=, cut long documents with "
                'split_by="position", or pass eval_chunking=Packed(keep_tail=True).'
            )
        return dataset

    def _eval_loaders(self, dataset: RowDataset) -> Any:
        """A mixture has a loader for each source that has rows, by name."""
        if (sources := getattr(dataset, "sources", None)) is None:
            return self._eval_loader(dataset, self._ranks)
        return {name: self._eval_loaders(rows) for name, rows in sources.items() if len(rows)}

    def _eval_loader(self, dataset: RowDataset, ranks: Any) -> DataLoader[Any]:
        sampler = EvalSampler(len(dataset), self.eval_batch_size or self.batch_size, ranks)
        sampler.is_guarded = self._running is not None
        return batch_loader(dataset, sampler, self._workers())

    def _predict_loader(self, make_batch: Any, rows: int) -> DataLoader[Any]:
        size = self.eval_batch_size or self.batch_size
        is_sharded = self.trainer and self._running and internals.shards_weights(self.trainer)
        if is_sharded and EvalSampler(rows, size, self._ranks).needs_filler:
            ranks = self._ranks().size
            raise UserError(
                f"With sharded weights all ranks must predict as many batches, and {rows:,} rows "
                f"in batches of {size} do not go round {ranks} ranks. "
                + ("Raise eval_batch_size." if rows > ranks else "Predict on fewer devices.")
            )
        return predict_loader(make_batch, PredictSampler(rows, self._ranks), size, self._workers())

    def _course(self) -> Course:
        feed, dataset = self._feed, self.train_dataset
        most = {name: source.options.max_passes for name, source in self._source_feeds.items()}
        if any(most.values()) and not self.stages:
            raise UserError("max_passes= checks a plan, and there is none. Pass stages= too.")
        self._save_argument("seed", self._seed)
        settings = self.on_data_change == "restart", self.token_weighted, self.stages or (), most
        return Course(feed.order(dataset, self._seed), dataset, self.skip_steps, *settings)

    def _ranks_given(self, rank: int | None, world_size: int | None) -> Ranks:
        if (rank, world_size) == (None, None):
            return self._ranks()
        rank = whole_number("rank", rank, minimum=0)
        return Ranks(rank, whole_number("world_size", world_size, minimum=rank + 1))

    def _follow(self, ranks: Ranks, peek: bool, fetch_ahead: bool) -> Iterator[tuple[Batch, bool]]:
        def batches_of(run: BaseRun) -> Iterator[Batch]:
            run.begin(ranks.size, self.batch_size)
            if isinstance(run, StagedRun):
                run.refuse_if_uneven()
            sampler = EndlessSampler(run, self.batch_size, lambda: ranks)
            return iter(batch_loader(self.train_dataset, sampler, self._workers()))

        return self._progress.follow(self._course, batches_of, peek, fetch_ahead)


def _in_steps(batches: Iterator[tuple[Batch, bool]]) -> Iterator[list[Batch]]:
    step = []
    for batch, is_last in batches:
        step.append(batch)
        if is_last:
            yield step
            step = []
