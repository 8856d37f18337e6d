"""`lm-datamodules inspect`: what a run's data is, and what the model saw at a step."""

import os
import sys
from argparse import ArgumentParser
from collections.abc import Iterable
from itertools import chain

from ..datamodule import LMDataModule
from ..errors import UserError, whole_number
from .inspect_find import describe_text
from .inspect_plan import describe_plan
from .inspect_rows import RowPrinter
from .inspect_splits import describe_splits
from .inspect_step import describe_step
from .run_config import read_run

_DESCRIPTION = "Show a run's plan, its splits and some rows or, with --step, that step's batches."
_SAMPLE_ROWS = 3


def main(argv: list[str]) -> None:
    """Run the command."""
    run = read_run(argv, "inspect", _DESCRIPTION, _add_arguments)
    args, data = run.args, run.data
    if not isinstance(data, LMDataModule):
        raise UserError(
            f"{type(data).__name__} is not an LMDataModule or a MixtureDM, so its rows cannot be "
            "traced. Pass --data one that is."
        )
    for name in ("step", "rank", "rows"):
        if (value := getattr(args, name)) is not None:
            whole_number(f"--{name}", value, minimum=0)
    printer = RowPrinter(None if args.ids or not hasattr(data, "_tokenizer") else data)
    lines: Iterable[str]
    if args.find is not None:
        if (args.step, args.rank) != (None, None):
            raise UserError("--find looks through all steps. Leave --step and --rank out.")
        lines = describe_text(run, data, args.find, args.rows)
    elif args.step is not None:
        lines = describe_step(run, data, printer, args.step, args.rank, args.rows)
    elif args.rank is None:
        lines = describe_splits(data, printer, _SAMPLE_ROWS if args.rows is None else args.rows)
        lines = chain(describe_plan(run, data) if data.stages else (), lines)
    else:
        raise UserError("--rank picks one rank's share of a step. Pass --step too.")
    print_lines(lines)


def print_lines(lines: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        for line in lines:
            print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        # `head` has seen enough. Without this, Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--step",
        type=int,
        help="An optimizer step. Steps count from 0, as trainer.global_step does. For a run that "
        "was restarted, pass its latest checkpoint as --ckpt_path.",
    )
    parser.add_argument("--rank", type=int, help="With --step, only this data-parallel rank.")
    parser.add_argument(
        "--rows",
        type=int,
        help=f"Rows to show of each split ({_SAMPLE_ROWS} by default) or micro-batch (all).",
    )
    parser.add_argument(
        "--find",
        metavar="TEXT",
        help="Show where training has this text (20 places, or --rows), and at which steps.",
    )
    parser.add_argument("--ids", action="store_true", help="Show token ids in place of text.")
