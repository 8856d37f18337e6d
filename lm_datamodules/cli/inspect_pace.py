"""The pace at which a config's Trainer would take rows, found without making the Trainer."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from ..errors import UserError, whole_number
from ..loading.order import Order
from ..loading.run import pace_for
from ..loading.timeline import Pace
from .run_config import RunConfig


def config_pace(
    run: RunConfig, order: Order, batch_size: int, last_ranks: int | None
) -> tuple[Pace, str | None]:
    """The pace, and what had to be assumed. `last_ranks` is what a checkpoint's run last used."""
    trainer = run.trainer
    if cause := _changes_pace(run):
        raise UserError(
            f"With {cause}, a step's rows are known only once it has run. Pass a checkpoint from "
            "after that step as --ckpt_path."
        )
    ranks, accumulation, assumption = config_devices(run, last_ranks)
    limit = trainer.get("limit_train_batches")
    if limit == 0:
        raise UserError("With limit_train_batches=0 the run takes no steps. Leave it out.")
    # As the Trainer reads it: 1 is one batch, 1.0 is all of them and 2.0 is two.
    limit = 1.0 if limit is None else int(limit) if limit > 1 else limit
    return pace_for(order, ranks, batch_size, accumulation, limit), assumption


def config_devices(run: RunConfig, last_ranks: int | None) -> tuple[int, int, str | None]:
    """The ranks, the Trainer's own accumulation, and what had to be assumed."""
    trainer = run.trainer
    ranks, assumption = _data_parallel_ranks(trainer), None
    if ranks is None:
        here = max(1, torch.cuda.device_count()) * trainer.get("num_nodes", 1)
        ranks = last_ranks or here
        assumption = (
            f"The config leaves the number of devices open, so ASSUMING {ranks}, as "
            f"{'in the checkpoint' if last_ranks else 'on machines like this one'}. With another "
            "number the rows differ: pass --trainer.devices N."
        )
    accumulation = trainer.get("accumulate_grad_batches", 1)
    return ranks, whole_number("accumulate_grad_batches", accumulation), assumption


def refuse_other_pacing(run: RunConfig) -> None:
    """As a fit in stages does."""
    limit = run.trainer.get("limit_train_batches")
    is_limited = limit is not None and (isinstance(limit, int) or limit != 1)
    if name := _changes_pace(run) or "limit_train_batches" * is_limited:
        raise UserError(f"The stages say what each step takes, so {name} cannot. Leave it out.")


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
