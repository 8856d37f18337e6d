"""`lm-datamodules overlap`: how much of an evaluation text is in a run's training data."""

import json
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import asdict
from math import inf
from multiprocessing import get_context

from ..datamodule import LMDataModule
from ..errors import UserError, whole_number
from ..evaluation.overlap import overlap_of
from .inspect import print_lines
from .run_config import read_run
from .run_plan import limits_before, read_plan

_DESCRIPTION = "Scan a run's training tokens for slices, its own held-out splits, or files."


def main(argv: list[str]) -> None:
    """Run the command."""
    run = read_run(argv, "overlap", _DESCRIPTION, _add_arguments)
    args, data = run.args, run.data
    if not isinstance(data, LMDataModule):
        raise UserError(f"{type(data).__name__} is not an LMDataModule. Pass --data one that is.")
    workers = whole_number("--workers", args.workers)
    plan, notes = read_plan(run, data)
    notes += limits_before(run, inf, inf, "any later steps named here")
    with (
        ProcessPoolExecutor(workers, get_context("spawn")) if workers > 1 else nullcontext() as pool
    ):
        results = overlap_of(data, args.slices, args.n, pool, plan)
    if args.json:
        plain = {name: {"fraction": one.fraction, **asdict(one)} for name, one in results.items()}
        print_lines([json.dumps({"results": plain, "notes": notes}, indent=2)])
    else:
        has_steps = any(one.matches for one in results.values())
        print_lines([*map(str, results.values()), *notes * has_steps])


def _add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--slices",
        nargs="+",
        default=["val"],
        help='Names of slices or tasks, "val", "test", or files.',
    )
    parser.add_argument("--n", type=int, default=13, help="The shortest run of words that counts.")
    parser.add_argument("--workers", type=int, default=1, help="Processes that scan.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")
