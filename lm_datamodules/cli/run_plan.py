"""The plan that a fit with a config would follow, found without making a Trainer."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from ..datamodule import LMDataModule
from ..datamodule.staged_fit import refuse_other_pacing
from ..errors import whole_number
from ..loading.plan import Plan
from ..loading.segments import Pace
from ..model.checkpoints import read_data_state, resumed_epoch
from .run_config import RunConfig


def read_plan(run: RunConfig, data: LMDataModule) -> tuple[Plan, list[str]]:
    """The run as its checkpoint records it and its config goes on, and notes for the reader.

    If the config does not tell the steps to come, the plan is not scheduled, and the note says why.
    """
    plan, trainer = data._plan(), run.trainer
    checkpoint: dict[str, Any] = {}
    notes = ["Worked out from the config. If the run was restarted, pass --ckpt_path."]
    if run.ckpt_path is not None:
        state, checkpoint = read_data_state(run.ckpt_path)
        plan.restore(state)
        notes = [f"Worked out from the config, going on from the checkpoint at step {plan.step}."]
    if (ranks := _data_parallel_ranks(trainer)) is None:
        here = max(1, torch.cuda.device_count()) * trainer.get("num_nodes", 1)
        ranks = plan.segments[-1].ranks if plan.segments else here
        notes.append(
            f"The config leaves the number of devices open, so ASSUMING {ranks}, as "
            f"{'in the checkpoint' if plan.segments else 'on machines like this one'}. With "
            "another number the rows differ: pass --trainer.devices N."
        )
    accumulation = trainer.get("accumulate_grad_batches", 1)
    devices = ranks, plan.options.batch_size, whole_number("accumulate_grad_batches", accumulation)
    # As the Trainer reads it: 1 is one batch, 1.0 is all of them and 2.0 is two.
    limit = trainer.get("limit_train_batches")
    limit = 1.0 if limit is None else int(limit) if limit > 1 else limit
    if plan.options.stages:
        refuse_other_pacing(run.callbacks, trainer.get("overfit_batches"), limit)
        plan.schedule(Pace(*devices))
        plan.refuse_accumulation(accumulation)
    elif limit == 0:
        notes = ["With limit_train_batches=0 the run takes no steps. Leave it out."]
    elif cause := _changes_pace(run):
        notes = [
            f"With {cause}, a step's rows are known only once it has run. For a step from "
            f"{plan.step} on, pass a later checkpoint as --ckpt_path."
        ]
    else:
        epoch, epoch_rows = resumed_epoch(plan.state().cursor, checkpoint)
        plan.schedule(Pace.of(plan.order, *devices, limit), epoch=epoch, epoch_rows=epoch_rows)
    return plan, notes


def limits_before(run: RunConfig, step: float, epoch: float, what: str) -> list[str]:
    """A note for each of the Trainer's limits that ends the run sooner."""
    return [
        f"With {name}={limit}, the run stops before {what}."
        for name, count in {"max_steps": step, "max_epochs": epoch}.items()
        if (limit := run.trainer.get(name)) is not None and 0 <= limit <= count
    ]


def _changes_pace(run: RunConfig) -> str | None:
    if any(isinstance(one, GradientAccumulationScheduler) for one in run.callbacks):
        return "GradientAccumulationScheduler"
    return "overfit_batches" if run.trainer.get("overfit_batches") else None


def _data_parallel_ranks(trainer: Mapping[str, Any]) -> int | None:
    nodes = whole_number("num_nodes", trainer.get("num_nodes", 1))
    if (size := _data_parallel_size(trainer.get("strategy"))) is not None:
        # Tensor-parallel peers take the same rows.
        return nodes if size == "auto" else whole_number("data_parallel_size", size)
    devices = trainer.get("devices", "auto")
    if str(devices) in ("auto", "-1"):
        return nodes if trainer.get("accelerator") == "cpu" else None
    if isinstance(devices, str) and "," in devices:
        devices = [index for index in devices.split(",") if index.strip()]
    if isinstance(devices, list | tuple):
        devices = len(devices)
    return nodes * whole_number("devices", int(devices) if str(devices).isdigit() else devices)


def _data_parallel_size(strategy: Any) -> Any:
    """That argument of a ModelParallelStrategy, or None for any other strategy."""
    is_object = isinstance(strategy, Mapping)
    return strategy.get("init_args", {}).get("data_parallel_size") if is_object else None
