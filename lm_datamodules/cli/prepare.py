"""`prepare`: all the downloading and tokenizing of a run, ahead of it."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

from lightning.pytorch.cli import LightningArgumentParser

from ..datamodule import LMDataModule
from ..errors import UserError, first_line
from ..evaluation.callback import ScoringCallback
from ..model.pretrained import download_model
from ..reporting import log, printable
from .run_config import read_run

_DESCRIPTION = "Download and tokenize all that a run needs, so that it then runs offline."


def main(argv: list[str]) -> None:
    """Run the command."""
    run = read_run(argv, "prepare", _DESCRIPTION, add_scheduler_option)
    with executor_of(run.args.scheduler) as executor:
        if isinstance(run.data, LMDataModule):
            run.data.prepare_data(executor)
            # Says what each split holds.
            run.data.setup()
        elif executor is None:
            run.data.prepare_data()
        else:
            raise UserError(f"{type(run.data).__name__} cannot use --scheduler. Leave it out.")
    for callback in run.callbacks:
        if isinstance(callback, ScoringCallback):
            callback.prepare(run.data)
    model = run.model.get("init_args", {}).get("model")
    if not run.model.get("class_path", "").endswith(".CausalLM"):
        log.info("The data is ready.")
        return
    if isinstance(model, str) and not os.path.isdir(os.path.expanduser(model)):
        log.info("Fetching the model %s", printable(model))
        download_model(model)
    log.info("The run is ready, and needs no network (HF_HUB_OFFLINE=1).")


def add_scheduler_option(parser: LightningArgumentParser) -> None:
    parser.add_argument(
        "--scheduler",
        type=str | None,
        metavar="ADDRESS",
        help="Tokenize on this Dask cluster, such as tcp://host:8786. Its workers must have this "
        "package, and reach the data and the output at the same paths.",
    )


@contextmanager
def executor_of(scheduler: str | None) -> Iterator[Executor | None]:
    """The executor of the Dask cluster at this address, or None with no address."""
    if scheduler is None:
        yield None
        return
    try:
        from distributed import Client, KilledWorker
    except ImportError as error:
        raise UserError(
            '--scheduler needs Dask. Install it: pip install "dask[distributed]".'
        ) from error
    try:
        client = Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Could not reach a Dask scheduler at {scheduler} ({first_line(error)}). Pass the "
            "address that `dask scheduler` prints, such as tcp://host:8786."
        ) from error
    with client:
        if not client.nthreads():
            log.info("The scheduler has no workers yet. Start one: dask worker %s", scheduler)
        try:
            yield client.get_executor()
        except KilledWorker as error:
            raise UserError(
                "A task was given up after its workers kept dying, perhaps for lack of memory. See "
                "their logs, then run again: finished work is kept."
            ) from error
