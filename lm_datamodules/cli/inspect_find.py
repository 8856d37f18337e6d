"""Where a text is in the training data, and the steps that see it."""

from collections.abc import Iterator

from ..datamodule import LMDataModule
from ..datamodule.checkpoints import read_data_state
from ..datamodule.fit import resumed_epoch
from ..errors import UserError
from ..evaluation.overlap.steps import Steps
from ..evaluation.overlap.text import find_text
from ..evaluation.overlap.texts import stores_of
from ..loading.run import Run
from ..reporting import counted, printable
from .inspect_pace import config_pace
from .inspect_plan import read_plan
from .run_config import RunConfig

_PLACES, _STEPS, _RUN, _CONTEXT = 20, 5, 13, 8


def read_steps(run: RunConfig, data: LMDataModule) -> tuple[Steps, list[str]]:
    """The run as its checkpoint records it and its config goes on, and notes for the reader."""
    limits = [
        f"The run stops at {name}={limit}, and later steps are those of a longer run."
        for name in ("max_steps", "max_epochs")
        if (limit := run.trainer.get(name)) is not None and limit >= 0
    ]
    if data.stages:
        staged, notes = read_plan(run, data)
        return Steps(staged), notes + limits
    plan, checkpoint = Run(data._course()), {}  # type: ignore[var-annotated]
    note = "Steps are worked out from the config. If the run was restarted, pass --ckpt_path."
    if run.ckpt_path is not None:
        state, checkpoint = read_data_state(run.ckpt_path)
        plan.restore(state)
        note = f"Steps before {plan.step} are as the checkpoint records, the rest from the config."
    state = plan.state()
    last_ranks = state.stretches[-1].pace.ranks if state.stretches else None
    try:
        pace, assumption = config_pace(run, plan.order, data.batch_size, last_ranks)
    except UserError as error:
        return Steps(plan, plan.step), [f"No step from {plan.step} on is known. {error}"]
    epoch, epoch_rows = resumed_epoch(state.cursor, checkpoint)
    plan.go_on(pace, epoch=epoch, epoch_rows=epoch_rows)
    return Steps(plan), [note, *filter(None, [assumption]), *limits]


def describe_text(run: RunConfig, data: LMDataModule, text: str, most: int | None) -> Iterator[str]:
    """The report's lines, with up to `most` places in each source."""
    if not text.strip():
        raise UserError("--find is empty. Pass the text to look for.")
    tokenizer, (steps, notes) = data._tokenizer, read_steps(run, data)
    yield from notes
    for source, store in stores_of(data).items():
        spans, is_all = find_text(text, tokenizer, store)
        count = f"{'' if is_all else 'at least '}{counted(len(spans), 'time')}"
        yield printable(f"{source or store.label}: found {count}.")
        for start, stop in spans[: _PLACES if most is None else most]:
            document = (
                f"document {store.documents_before(start):,}, " if store.has_documents else ""
            )
            around = tokenizer.decode(
                store.read(max(0, start - _CONTEXT), stop + _CONTEXT).tolist()
            )
            yield printable(f"  {document}token {start:,}: {around!r}")
            seen = steps.sightings(source, [start], stop - start, _RUN, _STEPS + 1)
            shown = [
                f"{one.step}" + " (a part)" * (one.stop - one.start < stop - start)
                for one in seen[:_STEPS]
            ]
            more = ", ..." * (len(seen) > _STEPS)
            yield f"    at steps {', '.join(shown)}{more}" if seen else "    in no step"
