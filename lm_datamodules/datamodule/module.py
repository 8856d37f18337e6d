"""LMDataModule: it holds a mixture of sources, and implements Lightning's hooks."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from operator import itemgetter
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from lightning import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch.utils.data import DataLoader

from .. import filters as _filters  # noqa: F401 (a checkpoint names them by their classes)
from .. import lightning_internals as internals
from ..errors import UserError, check_choice, whole_number
from ..evaluation.overlap import OverlapResult, overlap_of
from ..loading.batches import Batch, collate
from ..loading.chunking import Chunking
from ..loading.dataset import Origin, RowDataset
from ..loading.filtering import Filter
from ..loading.infill import FillInMiddle
from ..loading.loaders import EpochLoader, Workers, batch_loader, predict_loader
from ..loading.mixture import DataSource, Mixture, stand_in
from ..loading.options import KEYWORDS, Options
from ..loading.ordered import OrderedDataset
from ..loading.plan import Plan
from ..loading.ranks import OnceLogger, Ranks, ambient_ranks, in_process_group
from ..loading.samplers import EndlessSampler, EpochSampler, EvalSampler, PredictSampler
from ..loading.stages import Stage
from ..loading.state import DataState
from ..model.checkpoints import read_checkpoint, state_in
from ..split_names import SPLITS
from ..tokenization import Tokenizer, TokenizerLike
from ..tokens.corpus import Corpus
from .agreement import on_all_ranks
from .arguments import Arguments
from .callbacks import ExactMeans, VocabularyCheck
from .export import export_data
from .fit import FitLoader, FitSampler
from .progress import Counted, Progress

_NEEDED = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("test",)}
# These change how rows are served, not what they are. Lightning's tuners set them during a run.
_SERVING = ("batch_size", "eval_batch_size", "num_workers")


class LMDataModule(Arguments, LightningDataModule):
    """The base of every corpus: tokenizes it once, then serves sharded, seeded, resumable rows.

    A subclass implements `make_corpus`. Every DataModule takes these keywords, and None leaves one
    to the corpus's own default, or to a mixture.

    Args:
        tokenizer: A Hub name, a folder, a tokenizer.json, a tokenizer object, "char" or "byte".
            By default, that of the pretrained model in the Trainer's module, or else GPT-2's.
        allow_other_tokenizer: Accept one that gives a pretrained model's ids other meanings.
        seq_len: Tokens in a row. By default, 1024.
        batch_size: Rows in a training batch, per device.
        eval_batch_size: Rows in any other batch, per device. By default, `batch_size`.
        seed: Of the order. By default, the one given to `seed_everything`, or else 0.
        shuffle: Whether training rows come in a new order each pass. By default, they do.
        chunking: How tokens become rows. By default, `Packed()`.
        eval_chunking: The same for evaluation. By default, `chunking` without its randomness.
        drop_targetless_rows: For a run that version 0.1 began: keep the value that it had. In any
            other, rows with nothing to predict are always left out.
        batch_format: "hf", the default, for a dict that `model(**batch)` takes, or "xy" for inputs
            and targets.
        add_bos: Whether a document starts with BOS. By default, if the tokenizer adds one.
        add_eos: Whether a document ends with EOS. By default, it does.
        bos_token: Replaces the tokenizer's.
        eos_token: Replaces the tokenizer's.
        pad_token: Replaces the tokenizer's. Without one, EOS pads.
        special_tokens: Added to the tokenizer, such as ["<|im_start|>", "<|im_end|>"]. `CausalLM`
            grows its embeddings to fit. In a mixture, one source's are added for all.
        transform: A function from a record, a dict of all its columns, to the document's text, or
            to None to drop it.
        cache_key: Stands for `transform` in the cache, in place of its code. Change it when the
            function's results change.
        split: For a source with no validation split: the shares of train, validation and perhaps
            test, such as (0.9, 0.1), which is the default, or "0.8-0.1-0.1".
        split_seed: Of the hash that assigns documents to splits, and of `limit_by="sample"`.
        split_by: "document" assigns each by a hash of its text, and "position" cuts the tokens.
            By default, "position" for plain text and token files, and "document" for the rest.
        max_train_tokens: Stop reading, and downloading, the training text there. A split by
            position still tokenizes everything once, to find where validation starts.
        max_eval_tokens: The same for validation and test. By default 10 million for a split that
            is held out by document and for C4, and no limit for any other.
        limit_by: What those limits keep: the "first" tokens, which is the default, or a "sample"
            drawn by `split_seed`. For a sample, all of the split is downloaded and tokenized once.
        max_eval_samples: Evaluate on a seeded sample of this many rows.
        filters: Drop training documents by these, in order: `Deduplicate`, `Decontaminate` or
            `Exclude`. A mixture's see all its sources at once, after each source's own.
        infill: Rearrange training rows, so that the model learns to fill in the middle.
        stages: The run as a list of `Stage`s, each so many tokens long. They set the Trainer's
            accumulation and its last step.
        max_passes: Refuse stages that go through the text, or a mixture's source, more often.
        token_weighted: Add `num_items_in_batch` to training batches, by which to divide the sum of
            the losses so that every target of a step counts the same. By default, "hf" batches
            have it wherever they can differ in their number of targets.
        with_origin: Add each row's `source_index`, into `source_names`, and its `row_index` in
            that source to the batches.
        skip_steps: Pairs (first, stop). Step `first` takes the rows that step `stop` would have.
        on_data_change: What to do with a checkpoint of other data: "error", or "restart" the data
            in a new shuffle.
        num_workers: Loader processes. Reading a batch is faster than sending it through a pipe.
        storage_options: Credentials and settings for URLs, where the environment's will not do.
            Keys, tokens and headers are never saved.
        cache_dir: By default, $LM_DATAMODULES_CACHE, or else the user's cache folder.
    """

    # For a model that has no tokenizer of its own. None if the data needs none.
    _usual_tokenizer: ClassVar[str | None] = "openai-community/gpt2"

    def __init__(
        self,
        *,
        tokenizer: TokenizerLike | None = None,
        allow_other_tokenizer: bool = False,
        seq_len: int | None = None,
        batch_size: int = 8,
        eval_batch_size: int | None = None,
        seed: int | None = None,
        shuffle: bool | None = None,
        chunking: Chunking | None = None,
        eval_chunking: Chunking | None = None,
        drop_targetless_rows: bool | None = None,
        batch_format: Literal["hf", "xy"] | None = None,
        add_bos: bool | None = None,
        add_eos: bool | None = None,
        bos_token: str | None = None,
        eos_token: str | None = None,
        pad_token: str | None = None,
        special_tokens: Sequence[str] | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        cache_key: str | None = None,
        split: str | Sequence[float] | None = None,
        split_seed: int | None = None,
        split_by: Literal["document", "position"] | None = None,
        max_train_tokens: int | float | None = None,
        max_eval_tokens: int | float | None = None,
        limit_by: Literal["first", "sample"] | None = None,
        max_eval_samples: int | float | None = None,
        filters: Sequence[Filter] = (),
        infill: FillInMiddle | None = None,
        stages: Sequence[Stage] | None = None,
        max_passes: float | None = None,
        token_weighted: bool | None = None,
        with_origin: bool = False,
        skip_steps: Sequence[tuple[int, int]] = (),
        on_data_change: Literal["error", "restart"] = "error",
        num_workers: int = 0,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in KEYWORDS}
        super().__init__()
        if callable(getattr(type(self), "documents", None)):
            raise UserError(
                f"{type(self).__name__}.documents() is never called. Move it to the read() of a "
                "Corpus that make_corpus() returns, or change the text with transform=."
            )
        self.allow_zero_length_dataloader_with_multiple_devices = True
        self._log = OnceLogger(type(self).__name__)
        self._progress = Progress()
        self._tokenizers: dict[Any, Tokenizer] = {}
        self._made_mixture: Mixture | None = None
        self._is_just_prepared = self._is_set_up = False
        self._models_tokenizer: str | None = None
        # See `DataState.tokens_of_edition_1`.
        self._tokens_of_edition_1: frozenset[str] = frozenset()
        # See `DataState.files`.
        self._saved_files: dict[str, list[Any]] = {}
        self._take_keywords(given)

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
        if (
            trainer
            and self._options.stages
            and trainer.state.fn == "fit"
            and trainer.max_epochs is None
        ):
            internals.set_limits(trainer, trainer.max_steps, -1)
        if trainer and self._running:
            # Transformers' models take seconds to import.
            from ..model.vocabulary import own_tokenizer

            if self._named_tokenizer is None and self._usual_tokenizer:
                self._follow_tokenizer(
                    own_tokenizer(trainer.lightning_module, self._options.cache_dir)
                )
            if self._running == "fit":
                internals.on_checkpoint_chosen(trainer, self._follow_checkpoint)

    def make_corpus(self) -> Corpus:
        """Where the text is. It is called again at each `prepare_data`."""
        raise NotImplementedError(f"{type(self).__name__} must implement make_corpus().")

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
        return self._mixture.dataset("train")

    @property
    def val_dataset(self) -> RowDataset:
        """The validation rows."""
        return self._mixture.dataset("val")

    @property
    def test_dataset(self) -> RowDataset:
        """The test rows or, if there is no test split, the validation rows."""
        return self._mixture.dataset("test")

    def prepare_data(self, executor: Executor | None = None) -> None:
        """Download and tokenize what the running stage needs or, outside a Trainer, everything.

        Args:
            executor: Runs the tasks, such as Dask's `client.get_executor()`. Its workers must see
                the data and the cache at the same paths. By default they run in this process.
        """
        self._is_set_up = False
        self._mixture.refresh(lists_again=True)
        if self.trainer and self._running:
            self._check_vocabulary(self.trainer.lightning_module, is_whole=False)
        for split in self._needed(self._running):
            self._mixture.open(split, executor)
        self._is_just_prepared = True

    def setup(self, stage: str | None = None) -> None:
        """Open the splits that `stage` needs or, with no stage, all of them."""
        if not self._is_just_prepared:
            self._mixture.refresh(lists_again=False)
        self._is_just_prepared = False
        if self._running and in_process_group():
            on_all_ranks(partial(self._open, stage))
            internals.add_callback(self.trainer, ExactMeans)
        else:
            self._open(stage)
        if not (self.trainer and self._running):
            return
        self._is_set_up, mixture = True, self._mixture
        internals.hide_warnings_with_no_remedy()
        # Before a callback copies the weights, or a strategy shards them.
        if make_room := getattr(self.trainer.lightning_module, "_make_room_for", None):
            make_room(mixture.known_tokenizer)
        datasets = map(mixture.dataset, self._needed(stage))
        if any(dataset.isolates for dataset in datasets):
            # Transformers' models take seconds to import.
            from ..model.isolation_guard import guard_isolation

            guard_isolation(self.trainer, self._options.seq_len)
        internals.add_callback(self.trainer, VocabularyCheck).check = self._check_vocabulary
        if self._running == "fit":
            if self.trainer.enable_validation and "val" in mixture.splits and not mixture.is_old:
                self._rows_to_evaluate("val")
            fit = self._progress.start_fit(self._plan(), self.trainer)
            fit.prepare(self._ranks().size, self._options.batch_size)

    def teardown(self, stage: str) -> None:
        """Options may be changed again."""
        self._is_set_up = False

    def train_dataloader(self) -> DataLoader[Any]:
        """This rank's share of each global batch. An epoch drops its last incomplete one."""
        options, dataset = self._options, self.train_dataset
        if self._running == "fit" and (fit := self._progress.fit):
            sampler = FitSampler(fit, partial(getattr, self, "batch_size"), self._ranks)
            return batch_loader(dataset, sampler, self._workers(), FitLoader)
        if options.stages or options.skip_steps:
            raise UserError(
                f"A loader alone cannot follow {'stages' if options.stages else 'skip_steps'}. "
                "Give the Trainer the DataModule itself, as datamodule=, or loop over "
                + (
                    "iter_steps(), or hand over ordered_dataset()."
                    if options.stages
                    else "iter_batches()."
                )
            )
        plan = self._plan()
        plan.pace(self._ranks().size, options.batch_size)
        epochs = EpochSampler(plan, options.batch_size, self._ranks, self._progress.epochs)
        loader = batch_loader(dataset, epochs, self._workers(), EpochLoader)
        vars(loader)["_mixture"] = self._mixture
        return loader

    def val_dataloader(self) -> Any:
        """Every validation row once across the ranks, in equal numbers of batches."""
        if self._running == "fit" and not ("val" in self._mixture.splits and len(self.val_dataset)):
            return []
        return self._eval_loaders(self._rows_to_evaluate("val"))

    def test_dataloader(self) -> Any:
        """Every test row once across the ranks, in equal numbers of batches."""
        return self._eval_loaders(self._rows_to_evaluate("test"))

    def predict_dataloader(self) -> Any:
        """Every test row once across the ranks, with no padding batch."""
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
        if split == "train":
            return map(itemgetter(0), self._follow(rank, world_size, peek, fetch_ahead))
        ranks = self._ranks_given(rank, world_size)
        loader = self._eval_loader(self._rows_to_evaluate(split), lambda: ranks)
        return chain.from_iterable(repeat(loader))

    def iter_steps(
        self, *, rank: int | None = None, world_size: int | None = None, peek: bool = False
    ) -> Iterator[list[Batch]]:
        """As `iter_batches`, with the batches of each optimizer step in a list."""
        return _in_steps(self._follow(rank, world_size, peek))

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
        return OrderedDataset(self._plan(), self._options.batch_size, size)

    @property
    def collator(self) -> Callable[[Sequence[Any]], Batch]:
        """A function that makes a batch of rows from any of the datasets, padded as needed."""
        return partial(collate, pad=self._mixture.pad_id)

    @property
    def source_names(self) -> list[str]:
        """What a batch's `source_index` refers to. One corpus alone has the empty name."""
        return list(self._mixture.sources)

    @property
    def tokens_seen(self) -> int:
        """The tokens trained on so far, over all ranks and restarts. Padding does not count."""
        return state.tokens_seen if (state := self._progress.state()) else 0

    @property
    def total_steps(self) -> int | None:
        """The optimizer steps of all the stages, or None if there are no stages."""
        if self._running == "fit" and self._is_set_up and self._progress.fit:
            return self._progress.fit.plan.total_steps
        return self._plan_ahead().total_steps if self._options.stages else None

    def locate(
        self, row_index: int, source: str | int | None = None, *, pass_: int | None = None
    ) -> list[Origin]:
        """The `(source, file, line)` of each document in a training row.

        Args:
            row_index: An index into `train_dataset` or, with `source`, into that source's rows.
            source: A name or a number. For a row of a batch, pass its `source_index`.
            pass_: The pass, if `random_offset` makes a row differ from one to the next.
        """
        return self.train_dataset.locate(row_index, source, pass_)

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
        export_data(self._mixture, destination, format, executor)

    def overlap(
        self, slices: Any, *, n: int = 13, executor: Executor | None = None
    ) -> dict[str, OverlapResult]:
        """How much of each text is in the training tokens, and where, by the text's name.

        Args:
            slices: A slice's or a task's name, a `Slice`, "val", "test" or a file, or a list.
            n: The shortest run of words that counts as a match. A word is five letters or digits.
            executor: Runs the scan. Its workers must see the tokens at the same paths.
        """
        has_steps = len(self.train_dataset) >= self._ranks().size * self._options.batch_size
        plan = self._plan_ahead() if has_steps or self._options.stages else None
        return overlap_of(self, slices, n, executor, plan)

    def state_dict(self) -> dict[str, Any]:
        """Where training stands in the data, as plain values."""
        return state.to_dict() if (state := self._progress.state()) else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make training go on from a `state_dict`."""
        state = DataState.from_dict(state_dict) if state_dict else None
        checkpoint = internals.checkpoint_being_loaded(self.trainer)
        if checkpoint is None:
            self._progress.load(state)
            self._follow_state(state)
        elif state and self.trainer and self._running == "fit" and self._progress.fit:
            if self._follow_state(state):  # the checkpoint could not be read beforehand
                self.teardown("fit")
                self.setup("fit")
                internals.forget_loaders(self.trainer)
            self._progress.restore_fit(state)
            self._progress.fit.realign(checkpoint, self._ranks().size, self._options.batch_size)

    def __str__(self) -> str:
        # Lightning's own makes every loader, and so would download the corpus.
        opened = self._made_mixture.datasets if self._made_mixture else {}
        lines = [f"{split}: {dataset.summary()}" for split, dataset in opened.items()]
        return "\n  ".join([type(self).__name__, *lines])

    @property
    def _mixture(self) -> Mixture:
        if self._made_mixture is None:
            # An export that decides some options may have been written meanwhile.
            self._configure()
            self._made_mixture = self._make_mixture()
        return self._made_mixture

    def _configure(self) -> None:
        super()._configure()
        for number, stage in enumerate(self._options.stages or ()):
            if stage.weights is not None:
                self._check_weights(stage.weights, f"Stage {number}")

    def _check_weights(self, weights: Any, whose: str) -> None:
        raise UserError(f"{whose} has weights, which only a MixtureDM can use.")

    def _make_mixture(self) -> Mixture:
        return Mixture({"": self._as_source(self._options, self, "")}, self._options, self._log)

    def _as_source(self, options: Options, owner: "LMDataModule", name: str) -> DataSource:
        """`owner` is the DataModule that the Trainer has: this one, or a mixture of it."""

        def source(edition: int, tokenizer: Any) -> DataSource:
            usual = self._usual_tokenizer and (tokenizer or self._usual_tokenizer)
            own = replace(options, tokenizer=options.tokenizer or usual, edition=edition)
            own.special_tokens = own.special_tokens or owner._special_tokens
            made = DataSource(self.make_corpus, own, owner._tokenizers, self._log)
            made.corpus.saved_files = owner._saved_files.get(name, [])
            made.corpus.other_files = [*filter(None, owner._saved_files.values())]
            made.corpus.may_restart = owner._options.on_data_change == "restart"
            return made

        if owner._tokens_of_edition_1:
            # Only the very tokens of the saved run keep the old defaults.
            with suppress(UserError):
                old = source(1, owner._named_tokenizer)
                if old.corpus.store("train").fingerprint in owner._tokens_of_edition_1:
                    self._log("goes on under the defaults of the version that began this run.")
                    return old
        return source(options.edition, owner._named_tokenizer or owner._models_tokenizer)

    @property
    def _named_tokenizer(self) -> Any:
        return self._options.tokenizer

    @property
    def _special_tokens(self) -> Sequence[str] | None:
        return self._options.special_tokens

    def _follow_tokenizer(self, name: str | None) -> None:
        """Take the tokenizer of the model that is to be run, unless one was named."""
        if name != self._models_tokenizer and self._named_tokenizer is None:
            self._models_tokenizer, self._made_mixture = name, None
            self._save_argument("tokenizer", name)
            if name:
                self._log(f"uses the model's tokenizer, {name}.")

    def _follow_checkpoint(self, path: Any) -> None:
        """Look at a checkpoint before any text is read, since its state may say how to read it."""
        self._progress.coming = None
        if path is not None:
            with suppress(UserError):
                checkpoint = read_checkpoint(Path(path).expanduser())
                self._follow_state(state := state_in(checkpoint))
                self._progress.coming = (state, checkpoint.get("global_step", 0)) if state else None
        else:
            self._follow_state(self._progress.earlier(self.trainer))

    def _follow_state(self, state: DataState | None) -> bool:
        """Whether the data must be opened again, to be read as that of `state` was."""
        past = (state.tokens_of_edition_1, state.files) if state else (frozenset(), {})
        if has_changed := past != (self._tokens_of_edition_1, self._saved_files):
            (self._tokens_of_edition_1, self._saved_files), self._made_mixture = past, None
        return has_changed

    def _check_vocabulary(self, module: LightningModule, is_whole: bool = True) -> None:
        """Before the module is whole, only a tokenizer that can never fit it is refused."""
        from ..model import vocabulary

        mixture, cache = self._mixture, self._options.cache_dir
        is_allowed = self._options.allow_other_tokenizer or mixture.is_old
        if (tokenizer := mixture.known_tokenizer) is not None:
            own = None if is_whole or is_allowed else vocabulary.load_own_tokenizer(module)
            if is_whole or (own and vocabulary.other_meaning(tokenizer, own)):
                vocabulary.check_vocabulary(module, tokenizer, is_allowed, cache)
        if is_whole and (size := vocabulary.ids_taken(module, is_allowed)):
            for dataset in mixture.datasets.values():
                for name, rows in dataset.by_source.items():
                    if mixture.sources[name].options.tokenizer is None:
                        rows.store.limit_ids(size)

    def _apply_change(self, name: str) -> None:
        if name in _SERVING and self._made_mixture:
            self._made_mixture.options = self._options
        elif self._running and self._is_set_up:
            raise UserError(
                f"{name} cannot change while the Trainer runs. Stop, and resume from a checkpoint "
                "with the new value."
            )
        else:
            self._made_mixture = None
        self._progress.is_stale = True

    @property
    def _tokenizer(self) -> Tokenizer:
        return self._mixture.tokenizer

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
            return Workers(self._options.num_workers, torch.cuda.is_initialized())
        return Workers(self._options.num_workers, self.trainer.strategy.root_device.type == "cuda")

    def _needed(self, stage: str | None) -> list[str]:
        splits, wanted = self._mixture.splits, _NEEDED[TrainerFn(stage).value] if stage else SPLITS
        return [s for s in dict.fromkeys(stand_in(one, splits) for one in wanted) if s in splits]

    def _open(self, stage: str | None) -> dict[str, dict[str, Any]]:
        """Make the splits' datasets afresh, and describe them for comparing with other ranks."""
        mixture, needed = self._mixture, self._needed(stage)
        mixture.datasets = {
            key: rows for key, rows in mixture.datasets.items() if key not in needed
        }
        names = "shuffle", "batch_size", "stages", "token_weighted"
        settings = {name: getattr(self._options, name) for name in names}
        settings["seed"] = self._options.run_seed
        return {split: mixture.dataset(split).identity() | settings for split in needed}

    def _rows_to_evaluate(self, split: str) -> RowDataset:
        if not len(dataset := self._mixture.dataset(split)):
            raise UserError(
                f"The {split} split is too short for one row of seq_len={self._options.seq_len}: "
                f"{dataset.summary()}. Hold out more with split=, cut long documents with "
                'split_by="position", or pass eval_chunking=Packed(keep_tail=True).'
            )
        return dataset

    def _eval_loaders(self, dataset: RowDataset) -> Any:
        """A mixture has a loader for each source that has rows, by name."""
        if "" in dataset.by_source:
            return self._eval_loader(dataset, self._ranks)
        return {name: self._eval_loaders(one) for name, one in dataset.sources.items() if len(one)}

    def _eval_loader(self, dataset: RowDataset, ranks: Callable[[], Ranks]) -> DataLoader[Any]:
        size = self._options.eval_batch_size or self._options.batch_size
        sampler = EvalSampler(dataset, size, ranks)
        sampler.is_guarded = self._running is not None
        return batch_loader(dataset, sampler, self._workers())

    def _predict_loader(self, make_batch: Any, rows: int) -> DataLoader[Any]:
        size, ranks = self._options.eval_batch_size or self._options.batch_size, self._ranks().size
        is_sharded = self.trainer and self._running and internals.shards_weights(self.trainer)
        if is_sharded and rows // ranks < -(-rows // (ranks * size)):
            raise UserError(
                f"With sharded weights all ranks must predict as many batches, and {rows:,} rows "
                f"in batches of {size} do not go round {ranks} ranks. "
                + ("Raise eval_batch_size." if rows > ranks else "Predict on fewer devices.")
            )
        return predict_loader(make_batch, PredictSampler(rows, self._ranks), size, self._workers())

    def _plan(self) -> Plan:
        self._save_argument("seed", self._options.run_seed)
        return self._mixture.plan()

    def _plan_ahead(self) -> Plan:
        """The run so far, going on at its last pace, or else at its Trainer's or this process's."""
        plan = self._progress.going_on(self._plan())
        ranks, accumulation = self._ranks().size, 1
        if self.trainer is not None:
            ranks = (self.trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
            accumulation = self.trainer.accumulate_grad_batches
        last = plan.segments[-1] if plan.segments else None
        pace = plan.pace(last.ranks if last else ranks, self._options.batch_size, accumulation)
        plan.schedule(pace if self._options.stages else getattr(last, "pace", pace))
        return plan

    def _follow(
        self, rank: int | None, world_size: int | None, peek: bool, fetch_ahead: bool = False
    ) -> Counted:
        ranks = self._ranks_given(rank, world_size)

        def batches_of(plan: Plan) -> Iterator[Batch]:
            plan.schedule(plan.pace(ranks.size, size := self._options.batch_size))
            plan.refuse_if_uneven()
            sampler = EndlessSampler(plan, size, lambda: ranks)
            return iter(batch_loader(plan.dataset, sampler, self._workers()))

        return self._progress.follow(self._plan, batches_of, peek, fetch_ahead)

    def _ranks_given(self, rank: int | None, world_size: int | None) -> Ranks:
        if (rank, world_size) == (None, None):
            return self._ranks()
        rank = whole_number("rank", rank, minimum=0)
        return Ranks(rank, whole_number("world_size", world_size, minimum=rank + 1))


def _in_steps(batches: Counted) -> Iterator[list[Batch]]:
    step = []
    for batch, is_last in batches:
        step.append(batch)
        if is_last:
            yield step
            step = []
