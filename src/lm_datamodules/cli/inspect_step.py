"""The batches of one optimizer step, by arithmetic on the config and the checkpoint."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..datamodule import LMDataModule
from ..datamodule.fit import resumed_epoch
from ..errors import UserError
from ..loading.dealing import deal
from ..loading.run import Run as DataRun
from ..loading.state import DataState
from ..reporting import counted
from .checkpoints import read_checkpoint
from .inspect_pace import config_pace
from .inspect_rows import LEGEND, RowPrinter
from .run_config import RunConfig


def describe_step(
    run: RunConfig,
    data: LMDataModule,
    printer: RowPrinter,
    step: int,
    only_rank: int | None,
    rows: int | None,
) -> Iterator[str]:
    """The report's lines, with up to `rows` rows of each micro-batch."""
    course = data._progress.going_on(data._course())
    notes = _plan_up_to(step, course, run, data.batch_size)
    stretch = course.timeline.stretch_at(step)
    pace = stretch.pace
    if only_rank is not None and only_rank >= pace.ranks:
        raise UserError(
            f"Step {step} has {counted(pace.ranks, 'rank')}. Pass a --rank below {pace.ranks}."
        )
    cursor, batches = stretch.locate(step)
    batches = batches[: pace.accumulation]
    ranks = range(pace.ranks) if only_rank is None else [only_rank]
    dealt = {rank: list(deal(course.order, stretch, batches, rank)) for rank in ranks}
    yield (
        f"Step {step}, in epoch {cursor.epoch}: {counted(pace.ranks, 'rank')} x {len(batches)} "
        f"micro-batch{'es' * (len(batches) > 1)} x {counted(pace.batch_size, 'row')}."
    )
    yield f"All numbers count from 0: trainer.global_step is {step} while these batches run."
    yield from notes
    yield LEGEND
    for rank, micro_batches in dealt.items():
        for number, draws in enumerate(micro_batches):
            yield f"\nrank {rank}, micro-batch {number}"
            yield from printer.lines(data.train_dataset, draws, rows)


def _plan_up_to(step: int, course: DataRun, run: RunConfig, batch_size: int) -> list[str]:
    """Make `course`'s timeline cover `step`, and return what the reader should know of how."""
    if run.ckpt_path is None:
        notes = ["Worked out from the config. If the run was restarted, pass --ckpt_path."]
        return notes + _go_on(step, course, run, batch_size, {})
    checkpoint = read_checkpoint(Path(run.ckpt_path).expanduser())
    saved = next(filter(DataState.is_one, checkpoint.values()), None)
    if saved is None:
        raise UserError(
            f"{run.ckpt_path} has no data state. Pass a checkpoint that a fit on this DataModule "
            "saved without save_weights_only."
        )
    course.restore(DataState.from_dict(saved))
    if step >= course.step:
        notes = [f"Worked out from the config, going on from the checkpoint at step {course.step}."]
        return notes + _go_on(step, course, run, batch_size, checkpoint)
    recorded = course.timeline.stretches
    if step < (first := recorded[0].start.step if recorded else course.step):
        raise UserError(
            f"With {run.ckpt_path}, this data starts at step {first}. For step {step}, pass the "
            "config and a checkpoint of that time."
        )
    return ["As recorded in the checkpoint."]


def _go_on(
    step: int, course: DataRun, run: RunConfig, batch_size: int, checkpoint: dict[str, Any]
) -> list[str]:
    """Plan the rest of `course` as a fit with this config would."""
    state = course.state()
    last_ranks = state.stretches[-1].pace.ranks if state.stretches else None
    pace, assumption = config_pace(run, course.order, batch_size, last_ranks)
    epoch, epoch_rows = resumed_epoch(state.cursor, checkpoint)
    course.go_on(pace, epoch=epoch, epoch_rows=epoch_rows)
    reached = {"max_steps": step, "max_epochs": course.timeline.cursor(step).epoch}
    return [*filter(None, [assumption])] + [
        f"With {name}={limit}, the run stops before this step."
        for name, count in reached.items()
        if (limit := run.trainer.get(name)) is not None and 0 <= limit <= count
    ]
