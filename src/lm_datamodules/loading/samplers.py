"""Dealing rows out to ranks. The training and evaluation samplers yield a batch at a time."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler, SequentialSampler

from .dataset import FILLER
from .order import Order
from .ranks import Ranks
from .run import Run, pace_for
from .timeline import Cursor, Stretch

# The order is computed for this many rows at a time, which spreads NumPy's overhead thin.
_BLOCK_ROWS = 8192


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
        self, order: Order, batch_size: int, ranks: Callable[[], Ranks], epoch: int = 0
    ) -> None:
        super().__init__(batch_size, ranks)
        self.epoch = epoch
        self._order = order

    def __len__(self) -> int:
        return self._order.epoch_rows // (self.num_replicas * self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        pace = pace_for(self._order, self.num_replicas, self.batch_size)
        stretch = Stretch(Cursor(), pace, self._order.pass_rows)
        epoch = self.epoch
        _, batches = stretch.locate(epoch * len(self))
        yield from deal(self._order, [(stretch, batches)], self.rank)
        self.epoch = epoch + 1


class EndlessSampler(RankSampler):
    """Training rows from where `run` stands, for ever."""

    def __init__(self, run: Run, batch_size: int, ranks: Callable[[], Ranks]) -> None:
        super().__init__(batch_size, ranks)
        self._run = run

    def __iter__(self) -> Iterator[Any]:
        run, step = self._run, self._run.step
        while True:
            for draws in deal(run.order, run.timeline.rest_of_epoch(step), self.rank):
                yield draws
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


def deal(
    order: Order, runs: Iterable[tuple[Stretch, range]], rank: int
) -> Iterator[NDArray[np.int64]]:
    """One rank's draws for each of these global batches."""
    for stretch, batches in runs:
        size, global_size = stretch.pace.batch_size, stretch.pace.global_batch
        mine = np.arange(size) + rank * size
        while batches:
            first = stretch.position_of(batches[0])
            in_this_pass = (stretch.pass_rows - first % stretch.pass_rows) // global_size
            count = min(len(batches), in_this_pass, max(1, _BLOCK_ROWS // size))
            positions = first + np.arange(count)[:, None] * global_size + mine
            yield from order.draws(positions.ravel()).reshape(count, size)
            batches = batches[count:]
