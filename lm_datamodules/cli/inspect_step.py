"""The batches of one optimizer step, by arithmetic on the config and the checkpoint."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from ..datamodule import LMDataModule
from ..datamodule.checkpoints import read_data_state
from ..datamodule.fit import resumed_epoch
from ..errors import UserError
from ..loading.dealing import deal
from ..loading.order import Order
from ..loading.run import Run as DataRun
from ..loading.schedule import leg_at
from ..loading.timeline import Stretch
from ..reporting import counted
from .inspect_pace import config_pace
from .inspect_plan import read_plan, stops_before
from .inspect_rows import LEGEND, RowPrinter
from .run_config import RunConfig

_RECORDED = "As recorded in the checkpoint."


class _Step(NamedTuple):
    place: str
    ranks: int
    size: str
    batches_of: Callable[[int], list[Any]]
    notes: list[str]


def describe_step(
    run: RunConfig,
    data: LMDataModule,
    printer: RowPrinter,
    step: int,
    only_rank: int | None,
    rows: int | None,
) -> Iterator[str]:
    """The report's lines, with up to `rows` rows of each micro-batch."""
    found = (_staged_step if data.stages else _plain_step)(run, data, step)
    if only_rank is not None and only_rank >= found.ranks:
        raise UserError(
            f"Step {step} has {counted(found.ranks, 'rank')}. Pass a --rank below {found.ranks}."
        )
    count = len(found.batches_of(0))
    yield (
        f"Step {step}, in {found.place}: {counted(found.ranks, 'rank')} x {count} "
        f"micro-batch{'es' * (count > 1)}{found.size}."
    )
    yield f"All numbers count from 0: trainer.global_step is {step} while these batches run."
    yield from found.notes
    yield LEGEND
    for rank in range(found.ranks) if only_rank is None else [only_rank]:
        for number, asked in enumerate(found.batches_of(rank)):
            yield f"\nrank {rank}, micro-batch {number}"
            yield from printer.lines(data.train_dataset, asked, rows)


def _plain_step(run: RunConfig, data: LMDataModule, step: int) -> _Step:
    course = data._progress.going_on(data._course())
    assert isinstance(course, DataRun)
    notes = _plan_up_to(step, course, run, data.batch_size)
    return _step_of(course.timeline.stretch_at(step), course.order, step, notes)


def _step_of(stretch: Stretch, order: Order, step: int, notes: list[str]) -> _Step:
    pace, (cursor, batches) = stretch.pace, stretch.locate(step)
    return _Step(
        f"epoch {cursor.epoch}",
        pace.ranks,
        f" x {counted(pace.batch_size, 'row')}",
        lambda rank: list(deal(order, stretch, batches[: pace.accumulation], rank)),
        notes,
    )


def _staged_step(run: RunConfig, data: LMDataModule, step: int) -> _Step:
    plan, notes = read_plan(run, data)
    if plan.is_over(step):
        last = plan.total_steps - 1
        raise UserError(f"The stages end with step {last}. Pass a --step up to that.")
    state, legs = plan.state(), plan.legs
    if step < plan.step:
        notes = [_RECORDED]
    # The steps from before there were stages.
    stretches = [stretch for stretch in state.stretches if stretch.start.step <= step]
    staged_from = legs[0].step if legs else plan.step
    # Where the position falls back, other data took over, and the rows before are not known.
    starts = [0 if stretches else staged_from]
    starts += [leg.step for leg in legs if not leg.position]
    starts += [b.step for a, b in pairwise(legs) if b.position < a.position_at(a.stop)]
    starts += [plan.step] if state.staged and not state.staged.position else []
    if step < max(starts):
        raise _too_early(run, max(starts), step)
    if step < staged_from:
        return _step_of(stretches[-1], plan.order, step, notes)
    leg = leg_at(legs, step)
    if step >= plan.step:
        notes += stops_before(run, step, leg.stage)
    size = f", which share {counted(leg.rows, 'row')} of {leg.seq_len:,} tokens"
    return _Step(
        f"stage {leg.stage}", leg.ranks, size, lambda rank: next(plan.steps(step, rank)), notes
    )


def _plan_up_to(step: int, course: DataRun, run: RunConfig, batch_size: int) -> list[str]:
    """Make `course`'s timeline cover `step`, and return what the reader should know of how."""
    if run.ckpt_path is None:
        notes = ["Worked out from the config. If the run was restarted, pass --ckpt_path."]
        return notes + _go_on(step, course, run, batch_size, {})
    state, checkpoint = read_data_state(run.ckpt_path)
    course.restore(state)
    if step >= course.step:
        notes = [f"Worked out from the config, going on from the checkpoint at step {course.step}."]
        return notes + _go_on(step, course, run, batch_size, checkpoint)
    recorded = course.timeline.stretches
    if step < (first := recorded[0].start.step if recorded else course.step):
        raise _too_early(run, first, step)
    return [_RECORDED]


def _too_early(run: RunConfig, first: int, step: int) -> UserError:
    return UserError(
        f"With {run.ckpt_path}, this data starts at step {first}. For step {step}, pass the "
        "config and a checkpoint of that time."
    )


def _go_on(
    step: int, course: DataRun, run: RunConfig, batch_size: int, checkpoint: dict[str, Any]
) -> list[str]:
    """Plan the rest of `course` as a fit with this config would."""
    state = course.state()
    last_ranks = state.stretches[-1].pace.ranks if state.stretches else None
    pace, assumption = config_pace(run, course.order, batch_size, last_ranks)
    epoch, epoch_rows = resumed_epoch(state.cursor, checkpoint)
    course.go_on(pace, epoch=epoch, epoch_rows=epoch_rows)
    return [
        *filter(None, [assumption]),
        *stops_before(run, step, course.timeline.cursor(step).epoch),
    ]
