"""The Lightning hooks, over any datasets of rows."""

import warnings
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch.utils.data import DataLoader

from ..errors import UserError, check_choice, whole_number
from ..isolation import guard_if_isolated
from ..loading.batches import Batch
from ..loading.dataset import RowDataset
from ..loading.loaders import Workers, batch_loader, predict_loader
from ..loading.order import Order, PassOrder
from ..loading.ranks import Ranks, ambient_ranks, in_process_group
from ..loading.run import Run, pace_for
from ..loading.samplers import EndlessSampler, EpochSampler, EvalSampler, PredictSampler
from ..loading.state import DataState
from .agreement import on_all_ranks
from .fit import FitLoader, FitRun, FitSampler, checkpoint_being_loaded
from .means import ExactMeans
from .members import SplitsDataModule
from .splits import SPLITS

_NEEDED = {
    None: SPLITS,
    "fit": ("train", "val"),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("test",),
}


class RowsDataModule(SplitsDataModule):
    """Serves the splits' rows to a Trainer, or to a loop without one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.allow_zero_length_dataloader_with_multiple_devices = True
        # Kept apart, so that a look at `iter_batches` never moves a Trainer's position.
        self._fit: FitRun | None = None
        self._loop: Run | None = None
        # Loaded by hand, for the next run to go on from.
        self._saved: DataState | None = None
        self._epochs: EpochSampler | None = None

    def prepare_data(self, executor: Executor | None = None) -> None:
        """Download and tokenize what the running stage needs or, outside a Trainer, everything.

        Args:
            executor: Runs the tasks, such as Dask's `client.get_executor()`. Its workers must see
                the data and the cache at the same paths. By default they run in this process.
        """
        for split in self._needed(self._stage):
            self._make_dataset(split, executor)

    def setup(self, stage: str | None = None) -> None:
        """Open the splits that `stage` needs or, with no stage, all of them."""
        if self._stage:
            _hide_warnings_with_no_remedy()
        if self._stage and in_process_group():
            on_all_ranks(lambda: self._open(stage))
        else:
            self._open(stage)
        if self._stage:
            guard_if_isolated(self.trainer, map(self._dataset, self._needed(stage)), self.seq_len)
            callbacks = self.trainer.callbacks  # type: ignore[union-attr]
            if in_process_group() and not any(isinstance(one, ExactMeans) for one in callbacks):
                callbacks.insert(0, ExactMeans())
        if self._stage == "fit":
            pace_for(self._start_run(self.trainer).order, self._ranks().size, self.batch_size)

    def train_dataloader(self) -> DataLoader[Any]:
        """This rank's share of each global batch. An epoch drops its last incomplete one."""
        if self._stage == "fit" and self._fit:
            sampler = FitSampler(self._fit, self.batch_size, self._ranks)
            return batch_loader(self.train_dataset, sampler, self._workers(), FitLoader)
        order = self._order()
        pace_for(order, self._ranks().size, self.batch_size)
        # A loop that asks for a new loader each epoch must not get the same order each time.
        epoch = self._epochs.epoch if self._epochs is not None else 0
        self._epochs = EpochSampler(order, self.batch_size, self._ranks, epoch)
        return batch_loader(self.train_dataset, self._epochs, self._workers())

    def val_dataloader(self) -> Any:
        """Every validation row once across the ranks, in equal numbers of batches."""
        if self._stage == "fit" and "val" not in self._splits():
            return []
        if self._stage == "fit" and not len(self.val_dataset):
            warnings.warn(f"{self._no_rows('val')} Training goes on without it.", stacklevel=1)
            return []
        return self._eval_loader(self._rows_to_evaluate("val"), self._ranks)

    def test_dataloader(self) -> Any:
        """Every test row once across the ranks, in equal numbers of batches."""
        return self._eval_loader(self._rows_to_evaluate("test"), self._ranks)

    def predict_dataloader(self) -> Any:
        """Every test row once across the ranks, with no filler."""
        dataset = self._rows_to_evaluate("test")
        sampler = PredictSampler(len(dataset), self._ranks)
        return predict_loader(dataset.batch, sampler, self._eval_batch_size, self._workers())

    def iter_batches(
        self, split: str = "train", *, rank: int | None = None, world_size: int | None = None
    ) -> Iterator[Batch]:
        """Batches without end, for a loop with no Trainer.

        Training goes on from the last batch yielded, which `state_dict` records. Evaluation goes
        round its rows in order.

        Args:
            split: "train", "val" or "test".
            rank: With `world_size`, the share to take. By default, the process's own.
            world_size: The number of shares.
        """
        check_choice("split", split, SPLITS)
        ranks = self._ranks()
        if (rank, world_size) != (None, None):
            ranks = Ranks(whole_number("rank", rank, 0), whole_number("world_size", world_size))
            whole_number("world_size", ranks.size, minimum=ranks.rank + 1)
        if split == "train":
            return self._train_for_ever(ranks)
        return _for_ever(self._eval_loader(self._rows_to_evaluate(split), lambda: ranks))

    def state_dict(self) -> dict[str, Any]:
        """Where training stands in the data, as plain values."""
        run = self._fit or self._loop
        state = self._saved or (run and run.state())
        return state.to_dict() if state else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make training go on from a `state_dict`."""
        checkpoint = checkpoint_being_loaded(self.trainer)
        if checkpoint is None:
            self._saved = DataState.from_dict(state_dict) if state_dict else None
            self._fit = self._loop = None
        elif self._stage == "fit" and self._fit:
            self._fit.restore(DataState.from_dict(state_dict))
            self._fit.realign(checkpoint, self._ranks().size, self.batch_size)

    @property
    def _stage(self) -> str | None:
        """What the Trainer is running now, if anything."""
        if self.trainer is None or self.trainer.state.fn is None:
            return None
        running = self.trainer.state.status == "running"
        return TrainerFn(self.trainer.state.fn).value if running else None

    @property
    def _eval_batch_size(self) -> int:
        return self.eval_batch_size or self.batch_size

    def _ranks(self) -> Ranks:
        if self.trainer is None or self._stage is None:
            return ambient_ranks()
        # Not the global rank: tensor-parallel peers need the same rows.
        shares = self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        return Ranks(shares["rank"], shares["num_replicas"])

    def _workers(self) -> Workers:
        if self.trainer is None or self._stage is None:
            return Workers(self.num_workers, torch.cuda.is_available())
        return Workers(self.num_workers, self.trainer.strategy.root_device.type == "cuda")

    def _needed(self, stage: str | None) -> list[str]:
        wanted = dict.fromkeys(map(self._stand_in, _NEEDED[stage and TrainerFn(stage).value]))
        return [split for split in wanted if split in self._splits()]

    def _open(self, stage: str | None) -> dict[str, dict[str, Any]]:
        """Open the splits afresh, and describe them for comparing with other ranks."""
        needed = self._needed(stage)
        for split in needed:
            self._datasets.pop(split, None)
        settings = {"seed": self._seed, "shuffle": self.shuffle, "batch_size": self.batch_size}
        return {split: self._dataset(split).identity() | settings for split in needed}

    def _no_rows(self, split: str) -> str:
        return (
            f"The {split} split is too short for one row of seq_len={self.seq_len}: "
            f"{self._dataset(split).summary()}. Hold out more with split=, cut long documents "
            'with split_by="position", or pass eval_chunking=Packed(keep_tail=True).'
        )

    def _rows_to_evaluate(self, split: str) -> RowDataset:
        if not len(dataset := self._dataset(split)):
            raise UserError(self._no_rows(split))
        return dataset

    def _eval_loader(self, dataset: RowDataset, ranks: Any) -> Any:
        sampler = EvalSampler(len(dataset), self._eval_batch_size, ranks)
        sampler.is_guarded = self._stage is not None
        return batch_loader(dataset, sampler, self._workers())

    def _order(self) -> Order:
        dataset = self.train_dataset
        return PassOrder(len(dataset), self._seed, self.shuffle, dataset.identity())

    def _start_run(self, trainer: Trainer | None) -> Run:
        """It goes on from a state loaded by hand, or from a fit that is not another Trainer's."""
        earlier, fit = self._saved, self._fit
        if fit is not None and trainer in (None, fit.trainer) and fit.step:
            earlier = fit.state()
        settings = self._order(), self.skip_steps, self.on_data_change == "restart"
        run = Run(*settings) if trainer is None else FitRun(trainer, *settings)
        if earlier:
            run.restore(earlier)
        if "seed" in self.hparams:
            self.hparams["seed"] = self._seed
        self._saved = None
        if isinstance(run, FitRun):
            self._fit, self._loop = run, None
        else:
            self._loop = run
        return run

    def _train_for_ever(self, ranks: Ranks) -> Iterator[Batch]:
        while True:
            run = self._loop or self._start_run(None)
            run.go_on(pace_for(run.order, ranks.size, self.batch_size))
            sampler = EndlessSampler(run, self.batch_size, lambda: ranks)
            for batch in batch_loader(self.train_dataset, sampler, self._workers()):
                run.steps_taken = step = run.steps_taken + 1
                yield batch
                # A state may have been loaded meanwhile, or another iterator may have moved on.
                if self._loop is not run or run.steps_taken != step:
                    break


def _hide_warnings_with_no_remedy() -> None:
    # A batch is read faster than a worker could send it.
    warnings.filterwarnings("ignore", "The '.*' does not have many workers")
    # The way to say that there is no validation split.
    warnings.filterwarnings("ignore", "Total length of `list` across ranks is zero")
    # Lightning's own call into torch, for every loader.
    warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)` is deprecated")


def _for_ever(loader: DataLoader[Any]) -> Iterator[Batch]:
    while True:
        yield from loader
