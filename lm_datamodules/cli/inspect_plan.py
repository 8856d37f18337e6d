"""The plan of a run in stages, on the devices that its config names."""

from collections.abc import Iterator
from fractions import Fraction

from ..datamodule import LMDataModule
from ..datamodule.checkpoints import read_data_state
from ..errors import UserError
from ..loading.schedule import Leg
from ..loading.staged_run import StagedRun
from ..reporting import counted, printable
from .inspect_pace import config_devices, refuse_other_pacing
from .run_config import RunConfig

_COLUMNS = (
    *("stage", "first step", "steps", "tokens", "tokens/step", "seq_len", "rows/step"),
    *("ranks", "accumulation", "rows/micro-batch"),
)


def read_plan(run: RunConfig, data: LMDataModule) -> tuple[StagedRun, list[str]]:
    """The run as a fit with this config would plan it, and what the reader should know of how."""
    refuse_other_pacing(run)
    state = None if run.ckpt_path is None else read_data_state(run.ckpt_path)[0]
    plan, last_ranks = StagedRun(data._course()), None
    note = "Worked out from the config. If the run was restarted, pass --ckpt_path."
    if state is not None:
        plan.restore(state)
        ranks_used = [one.pace.ranks for one in state.stretches] + [leg.ranks for leg in plan.legs]
        last_ranks = ranks_used[-1] if ranks_used else None
        note = f"Worked out from the config, going on from the checkpoint at step {plan.step}."
    ranks, accumulation, assumption = config_devices(run, last_ranks)
    plan.begin(ranks, data.batch_size, accumulation)
    for leg in plan.legs:
        if leg.stop > plan.step and accumulation not in (1, leg.accumulation):
            raise UserError(
                f"Stage {leg.stage} accumulates {leg.accumulation} batches a step on "
                f"{counted(ranks, 'device')}, but the Trainer has "
                f"accumulate_grad_batches={accumulation}. Leave that out."
            )
    return plan, [note, *filter(None, [assumption])]


def stops_before(run: RunConfig, step: int, epoch: int, what: str = "this step") -> list[str]:
    """A note for each of the Trainer's limits that ends the run sooner."""
    return [
        f"With {name}={limit}, the run stops before {what}."
        for name, count in {"max_steps": step, "max_epochs": epoch}.items()
        if (limit := run.trainer.get(name)) is not None and 0 <= limit <= count
    ]


def describe_plan(run: RunConfig, data: LMDataModule) -> Iterator[str]:
    """The report's lines. A stage has several if its devices change or it skips steps."""
    plan, notes = read_plan(run, data)
    staged = plan.state().staged
    assert staged is not None
    tokens = staged.credit + sum(map(_tokens, plan.legs))
    yield f"Plan: {counted(plan.total_steps, 'step')}, {counted(tokens, 'token')}."
    yield from notes
    if staged.credit:
        yield f"The {staged.credit:,} tokens from before there were stages count towards them."
    if plan.legs:
        yield from stops_before(run, plan.total_steps - 1, plan.legs[-1].stage, "the plan's end")
    table = [_COLUMNS, *map(_cells, plan.legs)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells, remark in zip(table, ["", *map(_remark, plan.legs)], strict=True):
        yield printable("  ".join(["", *map(str.rjust, cells, widths), remark]).rstrip())
    for name, (rows, passes) in plan.rows_by_source(plan.total_steps).items():
        whose = f"source {name}" if name else "training text"
        tokens = round(rows * data.seq_len * data.train_dataset.by_source[name].fill)
        yield printable(f"  {whose}: {counted(tokens, 'token')}, {passes:,.3f} passes")
    yield ""


def _tokens(leg: Leg) -> int:
    return leg.position_at(leg.stop) - leg.position


def _cells(leg: Leg) -> tuple[str, ...]:
    fewest, extra = divmod(leg.rows, leg.ranks * leg.accumulation)
    counts = leg.stage, leg.step, leg.steps, _tokens(leg), leg.tokens_per_step, leg.seq_len
    cells = (f"{count:,}" for count in (*counts, leg.rows, leg.ranks, leg.accumulation))
    return *cells, f"{fewest:,}-{fewest + 1:,}" if extra else f"{fewest:,}"


def _remark(leg: Leg) -> str:
    parts = [f"{name} {float(Fraction(share)):.1%}" for name, share in (leg.weights or {}).items()]
    skips = [f"after skipping {counted(leg.skipped_steps, 'step')}"] * bool(leg.skipped_steps)
    return ", ".join(parts + skips)
