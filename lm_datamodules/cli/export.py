"""`export`: a run's tokens as a folder that needs nothing else."""

from typing import Literal

from lightning.pytorch.cli import LightningArgumentParser

from ..datamodule import LMDataModule
from ..errors import UserError
from .prepare import add_scheduler_option, executor_of
from .run_config import read_run

_DESCRIPTION = "Write a run's tokens to a folder or a bucket, for TokenFilesDM or another tool."


def main(argv: list[str]) -> None:
    """Run the command."""
    run = read_run(argv, "export", _DESCRIPTION, _add_arguments)
    if not isinstance(run.data, LMDataModule):
        raise UserError(f"{type(run.data).__name__} cannot be exported. Pass an LMDataModule.")
    with executor_of(run.args.scheduler) as executor:
        run.data.export(run.args.destination, format=run.args.format, executor=executor)


def _add_arguments(parser: LightningArgumentParser) -> None:
    parser.add_argument("destination", type=str, help="A new folder, or a URL such as s3://b/name.")
    parser.add_argument(
        "--format",
        type=Literal["lm-datamodules", "megatron", "nanogpt"],
        default="lm-datamodules",
        help="Whose layout to write.",
    )
    add_scheduler_option(parser)
