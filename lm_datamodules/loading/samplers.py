"""Sharding rows over ranks. The training and evaluation samplers yield a batch at a time."""

import warnings
from collections.abc import Callable, Iterator
from itertools import chain, count
from typing import Any
from weakref import WeakValueDictionary

from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from .batches import Request
from .dataset import RowDataset, Whole
from .plan import Plan
from .ranks import Ranks
from .state import DataState


class Ticket:
    """An iterator holds one for as long as it may yield."""


class Iterators:
    """The live iterators over some batches. Only the oldest moves the position."""

    def __init__(self) -> None:
        self._tickets: WeakValueDictionary[int, Ticket] = WeakValueDictionary()
        self._numbers = count()

    def __reduce__(self) -> Any:
        # A copy has none of the original's iterators.
        return type(self), ()

    def join(self) -> Ticket:
        self._tickets[next(self._numbers)] = ticket = Ticket()
        return ticket

    def is_oldest(self, ticket: Ticket) -> bool:
        return next(iter(self._tickets.values())) is ticket


class Epochs:
    """Where a DataModule's training loaders stand when no Trainer counts their steps."""

    def __init__(self) -> None:
        self.iterators = Iterators()
        # The next epoch, as the loop counts them.
        self.number = 0
        self.resume_from(None)

    def resume_from(self, saved: DataState | None) -> None:
        self.saved = saved
        # That of the iteration whose batches are counted.
        self.plan: Plan | None = None
        # Whether another loader has taken the batches, so that they could not be counted.
        self.is_bypassed = False
        # Fabric counts epochs from 0 in each process, and Lightning counts a stop as one's end.
        self._offset: int | None = None

    def start(self, plan: Plan, ranks: int, batch_size: int) -> Plan:
        """Move a new plan to the start of this epoch or, if the saved state lies in it, there."""
        if self.plan and self._offset is not None:
            unfinished = self.plan.cursor(self.plan.step).epoch
            if unfinished == self.number + self._offset - 1:
                # The loop cut the last epoch short, so this one takes up where that stopped.
                self.saved, self._offset = self.plan.state(), None
        if self._offset is None:
            self._offset = self.saved.cursor.epoch - self.number if self.saved else 0
        epoch = max(0, self.number + self._offset)
        if self.saved and self.saved.cursor.epoch <= epoch:
            plan.restore(self.saved)
        plan.schedule(plan.pace(ranks, batch_size))
        cursor = plan.cursor(plan.step)
        if cursor.epoch > epoch:  # what was left of it is less than a batch
            self._offset += cursor.epoch - epoch
        elif cursor.epoch < epoch:
            batches = plan.order.epoch_rows // (ranks * batch_size)
            plan.step += plan.batches_left(plan.step) + (epoch - cursor.epoch - 1) * batches
        return plan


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
        self, plan: Plan, batch_size: int, ranks: Callable[[], Ranks], epochs: Epochs
    ) -> None:
        super().__init__(batch_size, ranks)
        self.epochs, self.epoch = epochs, epochs.number
        # That of the iteration which began last.
        self.plan = plan

    def __len__(self) -> int:
        return self.plan.order.epoch_rows // (self.num_replicas * self.batch_size)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = self.epochs.number = epoch

    def __iter__(self) -> Iterator[Any]:
        epoch = self.epochs.number = self.epoch
        fresh = Plan(self.plan.dataset, self.plan.options)
        self.plan = plan = self.epochs.start(fresh, self.num_replicas, self.batch_size)
        yield from chain.from_iterable(plan.steps(plan.step, self.rank))
        self.epoch = self.epochs.number = epoch + 1


class EndlessSampler(RankSampler):
    """Training rows from where `plan` stands, until its stages end or for ever."""

    def __init__(self, plan: Plan, batch_size: int, ranks: Callable[[], Ranks]) -> None:
        super().__init__(batch_size, ranks)
        self._plan = plan

    def __iter__(self) -> Iterator[Any]:
        plan, step = self._plan, self._plan.step
        while not plan.is_over(step):
            for batches in plan.steps(step, self.rank):
                yield from batches
                step += 1


class EvalSampler(RankSampler):
    """Every row exactly once, in as many batches on each rank as on any other."""

    def __init__(self, dataset: RowDataset, batch_size: int, ranks: Callable[[], Ranks]) -> None:
        super().__init__(batch_size, ranks)
        self._dataset, self.rows = dataset, len(dataset)
        # Whether a Trainer that uses it has been made to average unequal shares rightly.
        self.is_guarded = False

    def __len__(self) -> int:
        return -(-self.rows // (self.num_replicas * self.batch_size))

    @property
    def mine(self) -> range:
        return range(self.rank, self.rows, self.num_replicas)

    @property
    def needs_padding(self) -> bool:
        return self.rows // self.num_replicas < len(self)

    def padding_advice(self) -> str:
        fix = "Raise eval_batch_size" if self.rows > self.num_replicas else "Evaluate on more rows"
        return (
            f"{self.rows:,} evaluation rows do not go round {self.num_replicas} ranks, so some get "
            f"a padding row with no target, whose mean loss is NaN. {fix} to avoid it, or sum the "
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
            yield Request(self._dataset.indices_at(taken or [0]), is_padding=not taken)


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
    """As many batches on each rank as on any other, where the rows allow it unpadded."""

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
            if (told := self.sampler.plan.dataset.take_epoch()) is not None:
                self.sampler.set_epoch(told)
        mine = self.sampler.rank % self._shares
        for request in self.sampler:
            for share in range(self._shares):
                yield [Whole(request if share == mine else None)] * self.batch_size
