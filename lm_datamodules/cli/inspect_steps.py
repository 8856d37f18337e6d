"""What `inspect` says of a run's steps: the plan, one step's batches, and who sees a text."""

from collections.abc import Iterator
from fractions import Fraction
from math import inf

import numpy as np
from tabulate import tabulate

from ..datamodule import LMDataModule
from ..errors import UserError
from ..evaluation.scan import find_text
from ..loading.lookup import Steps
from ..loading.plan import Plan
from ..loading.segments import EpochSegment
from ..reporting import counted, printable
from ..tokens.filtered import FilteredStore
from .inspect_rows import LEGEND, RowPrinter
from .run_config import RunConfig
from .run_plan import limits_before, read_plan

_PLACES, _STEPS, _RUN, _CONTEXT = 20, 5, 13, 8
_COLUMNS = (
    *("stage", "first step", "steps", "tokens", "tokens/step", "seq_len", "rows/step"),
    *("ranks", "accumulation", "rows/micro-batch", ""),
)


def describe_plan(run: RunConfig, data: LMDataModule) -> Iterator[str]:
    """The run's segments: a line for each stage, and each change of devices, data or skip."""
    plan, notes = read_plan(run, data)
    staged, steps = plan.state().staged, plan.total_steps
    if staged and steps is not None:
        tokens = staged.credit + sum(one.end - one.position for one in plan.stages)
        yield f"Plan: {counted(steps, 'step')}, {counted(tokens, 'token')}."
    yield from notes
    if staged and staged.credit:
        yield f"The {staged.credit:,} tokens from before there were stages count towards them."
    if steps and plan.stages:
        yield from limits_before(run, steps - 1, plan.stages[-1].stage, "the plan's end")
    table = tabulate(
        [_cells(plan, at) for at in range(len(plan.segments))], _COLUMNS, "plain", intfmt=","
    )
    yield from (printable(f"  {line}") for line in table.splitlines())
    for name, turn in plan.turns_at_end().items() if staged else ():
        whose = f"source {name}" if name else "training text"
        tokens = round(turn * plan.options.seq_len * plan.dataset.by_source[name].fill)
        passes = plan.order.sources[name].passes(turn)
        yield printable(f"  {whose}: {counted(tokens, 'token')}, {passes:,.3f} passes")
    yield ""


def describe_step(
    run: RunConfig,
    data: LMDataModule,
    printer: RowPrinter,
    step: int,
    only_rank: int | None,
    rows: int | None,
) -> Iterator[str]:
    """One step's batches, with up to `rows` rows of each."""
    plan, notes = read_plan(run, data)
    if step < (known := plan.known_steps()).start:
        raise UserError(
            f"With {run.ckpt_path}, this data starts at step {known.start}. For step {step}, pass "
            "the config and a checkpoint of that time."
        )
    if step >= known.stop:
        ends = f"The stages end with step {known.stop - 1}. Pass a --step up to that."
        raise UserError(ends if plan.is_over(step) else notes[0])
    segment, epoch = plan.segment_at(step), plan.cursor(step).epoch
    ranks, steps = segment.ranks, range(step, step + 1)
    if only_rank is not None and only_rank >= ranks:
        raise UserError(f"Step {step} has {counted(ranks, 'rank')}. Pass a --rank below {ranks}.")
    if isinstance(segment, EpochSegment):
        place, size = "epoch", f" x {counted(segment.pace.batch_size, 'row')}"
    else:
        place = "stage"
        size = f", which share {counted(segment.rows, 'row')} of {segment.seq_len:,} tokens"
    count = len(segment.batches(steps))
    yield (
        f"Step {step}, in {place} {epoch}: {counted(ranks, 'rank')} x {count} "
        f"micro-batch{'es' * (count > 1)}{size}."
    )
    yield f"All numbers count from 0: trainer.global_step is {step} while these batches run."
    if step < plan.step:
        yield "As recorded in the checkpoint."
    else:
        yield from notes + limits_before(run, step, epoch, "this step")
    yield LEGEND
    for rank in range(ranks) if only_rank is None else [only_rank]:
        for number, request in enumerate(next(segment.shard(plan.indices, steps, rank))):
            yield f"\nrank {rank}, micro-batch {number}"
            yield from printer.lines(plan.dataset, request, rows)


def describe_text(run: RunConfig, data: LMDataModule, text: str, most: int | None) -> Iterator[str]:
    """Where a text is, up to `most` places in each source, and the steps that see it."""
    if not text.strip():
        raise UserError("--find is empty. Pass the text to look for.")
    tokenizer, (plan, notes) = data._tokenizer, read_plan(run, data)
    yield from notes + limits_before(run, inf, inf, "any later steps named here")
    steps = Steps(plan)
    for source, rows in plan.dataset.by_source.items():
        # With what filters drop, which earlier steps may have seen.
        store = (kept := FilteredStore.of(rows.store)).whole
        spans, is_all = find_text(text, tokenizer, store)
        count = f"{'' if is_all else 'at least '}{counted(len(spans), 'time')}"
        yield printable(f"{source or store.label}: found {count}.")
        for start, stop in spans[: _PLACES if most is None else most]:
            # It may begin with the marker that ends the document before.
            document = f"{store.place_at(stop - 1)}, " if store.has_documents else ""
            around = tokenizer.decode(
                store.read(max(0, start - _CONTEXT), stop + _CONTEXT).tolist()
            )
            dropped = "" if kept.kept_in(np.array(stop - 1), 1) else " (dropped by a filter)"
            yield printable(f"  {document}token {start:,}{dropped}: {around!r}")
            seen = steps.sightings(source, [start], stop - start, _RUN, _STEPS + 1, is_whole=True)
            shown = [
                f"{one.step}" + " (a part)" * (one.stop - one.start < stop - start)
                for one in seen[:_STEPS]
            ]
            more = ", ..." * (len(seen) > _STEPS)
            yield f"    at steps {', '.join(shown)}{more}" if seen else "    in no step"


def _cells(plan: Plan, at: int) -> list[int | str | None]:
    one, later = plan.segments[at], plan.segments[at + 1 : at + 2]
    remarks = plan.order.edits_at(one.step, one.cursor(one.step).position)
    if one.skipped_steps:
        remarks.append(f"after skipping {counted(one.skipped_steps, 'step')}")
    if isinstance(one, EpochSegment):
        steps, seq_len = later[0].step - one.step if later else None, plan.options.seq_len
        stage, tokens, rows = None, None, one.pace.global_batch * one.accumulation
    else:
        stage, steps, tokens = one.stage, one.steps, one.end - one.position
        seq_len, rows = one.seq_len, one.rows
        shares = [f"{n} {float(Fraction(share)):.1%}" for n, share in (one.weights or {}).items()]
        remarks = shares + [remark for remark in remarks if not remark.startswith("the rows are")]
    fewest, extra = divmod(rows, one.ranks * one.accumulation)
    each = f"{fewest:,}-{fewest + 1:,}" if extra else fewest
    sizes = rows * seq_len, seq_len, rows, one.ranks, one.accumulation, each
    return [stage, one.step, steps, tokens, *sizes, ", ".join(remarks)]
