"""Dealing rows out to ranks. The training and evaluation samplers yield a batch at a time."""

import warnings
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from .dealing import FILLER, Whole
from .epochs import Epochs
from .ranks import Ranks
from .run import BaseRun, Course, Run


class RankSampler(DistributedSampler[Any], SequentialSampler):
    """The two bases keep Lightning from wrapping it, and from replacing it when overfitting.

    The ranks are looked up at each use, since a loader may be made before the process group.
    """

    def __init__(self, batch_size: int, ranks: Callable[[], Ranks]) -> None:
        self.batch_size = batch_size
        self.epoch = 0
        self._ranks = ranks

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._ranks().rank

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._ranks().size


class EpochSampler(RankSampler):
    """Training rows with no Trainer: each full iteration is the next epoch, unless one is set."""

    def __init__(
        self,
        course: Course,
        batch_size: int,
        ranks: Callable[[], Ranks],
        epochs: Epochs | None = None,
    ) -> None:
        super().__init__(batch_size, ranks)
        self.epochs = epochs or Epochs()
        self.epoch = self.epochs.number
        # That of the iteration which began last.
        self.run: Run | None = None
        self.course = course

    def __len__(self) -> int:
        return self.course.order.epoch_rows // (self.num_replicas * self.batch_size)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = self.epochs.number = epoch

    def __iter__(self) -> Iterator[Any]:
        epoch = self.epochs.number = self.epoch
        run = self.run = self.epochs.start(self.course, self.num_replicas, self.batch_size)
        yield from chain.from_iterable(run.steps(run.step, self.rank))
        self.epoch = self.epochs.number = epoch + 1


class EndlessSampler(RankSampler):
    """Training rows from where `run` stands, until its stages end or for ever."""

    def __init__(self, run: BaseRun, batch_size: int, ranks: Callable[[], Ranks]) -> None:
        super().__init__(batch_size, ranks)
        self._run = run

    def __iter__(self) -> Iterator[Any]:
        run, step = self._run, self._run.step
        while not run.is_over(step):
            for batches in run.steps(step, self.rank):
                yield from batches
                step += 1


class EvalSampler(RankSampler):
    """Every row exactly once, in as many batches on each rank as on any other."""

    def __init__(self, rows: int, batch_size: int, ranks: Callable[[], Ranks]) -> None:
        super().__init__(batch_size, ranks)
        self.rows = rows
        # Whether a Trainer that uses it has been made to average unequal shares rightly.
        self.is_guarded = False

    def __len__(self) -> int:
        return -(-self.rows // (self.num_replicas * self.batch_size))

    @property
    def mine(self) -> range:
        return range(self.rank, self.rows, self.num_replicas)

    @property
    def needs_filler(self) -> bool:
        return self.rows // self.num_replicas < len(self)

    def filler_advice(self) -> str:
        fix = "Raise eval_batch_size" if self.rows > self.num_replicas else "Evaluate on more rows"
        return (
            f"{self.rows:,} evaluation rows do not go round {self.num_replicas} ranks, so some get "
            f"a filler row with no target, whose mean loss is NaN. {fix} to avoid it, or sum the "
            "loss over targets, as TokenPerplexity does."
        )

    def set_epoch(self, epoch: int) -> None:
        """A Trainer calls this, and a loop that sums for itself has no reason to."""
        if not self.is_guarded and self.rows % self.num_replicas and self.rank == 0:
            warnings.warn(
                f"{self.num_replicas} ranks hold unequal shares of {self.rows:,} evaluation rows, "
                "which self.log(sync_dist=True) averages wrongly. Give the Trainer this DataModule "
                "as datamodule=, not its loader, or set max_eval_samples= to a multiple of "
                f"{self.num_replicas}.",
                stacklevel=1,
            )

    def __iter__(self) -> Iterator[Any]:
        mine = self.mine
        for later_batches in reversed(range(len(self))):
            # Hold a row back for each batch to come, as far as the rows go.
            taken = mine[: max(1, min(self.batch_size, len(mine) - later_batches))]
            mine = mine[len(taken) :]
            yield np.array(taken or [FILLER], np.int64)


class PredictSampler(RankSampler):
    """Single rows, each once, so that Lightning can tell a prediction writer which they were."""

    def __init__(self, rows: int, ranks: Callable[[], Ranks]) -> None:
        super().__init__(1, ranks)
        self.rows = rows

    def __len__(self) -> int:
        return len(range(self.rank, self.rows, self.num_replicas))

    def __iter__(self) -> Iterator[Any]:
        return iter(range(self.rank, self.rows, self.num_replicas))


class PredictBatches(BatchSampler):
    """As many batches on each rank as on any other, where the rows allow it with no filler."""

    sampler: PredictSampler

    def __len__(self) -> int:
        rows = self.sampler
        return min(len(rows), -(-rows.rows // (rows.num_replicas * self.batch_size)))

    def __iter__(self) -> Iterator[list[int]]:
        rows, left = iter(self.sampler), len(self.sampler)
        for later_batches in reversed(range(len(self))):
            left -= (size := min(self.batch_size, left - later_batches))
            yield [next(rows) for _ in range(size)]


class WholeBatches:
    """A sampler in the form of a `batch_sampler`, for those who rebuild a loader around one."""

    def __init__(self, sampler: RankSampler, **_: Any) -> None:
        self.sampler, self.batch_size = sampler, sampler.batch_size
        self._shares = 1

    @property
    def drop_last(self) -> bool:
        """Accelerate asks this when it is about to keep one batch in every so many for its rank."""
        self._shares = self.sampler.num_replicas
        return True

    def set_epoch(self, epoch: int) -> None:
        if isinstance(self.sampler, EpochSampler):
            self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.sampler) * self._shares

    def __iter__(self) -> Iterator[list[Whole]]:
        if isinstance(self.sampler, EpochSampler):
            self.sampler.epochs.is_bypassed = True
            if (told := self.sampler.course.dataset.take_epoch()) is not None:
                self.sampler.set_epoch(told)
        mine = self.sampler.rank % self._shares
        for asked in self.sampler:
            for share in range(self._shares):
                yield [Whole(asked if share == mine else None)] * self.batch_size
