"""The entry point. It imports a command only to run it, so that `--help` is instant."""

import argparse
import os
import re
import signal
import sys
import time
from argparse import ArgumentError
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from ..errors import UserError
from ..terminal import printable_lines
from . import PROGRAM

_TRAINER_COMMANDS = {
    "fit": "train a model",
    "validate": "evaluate on the validation split",
    "test": "evaluate on the test split",
    "predict": "continue prompts, or score each test row, into a JSONL file",
}
_OWN_COMMANDS = {
    "prepare": "download and tokenize all that a run needs, so that it runs offline",
    "export": "write a run's tokens to a folder or a bucket",
    "save": "write a checkpoint as a folder that Transformers loads",
    "inspect": "show a run's data, or what the model saw at one step",
    "perplexity": "score a model on standard slices",
    "tasks": "score a model on benchmark tasks",
    "overlap": "find evaluation text in a run's training data",
    "cache": "list the caches, or remove some",
    "verify": "check every byte of an export or a cache entry",
}


def main(argv: list[str] | None = None) -> None:
    """Run the command that `argv` names. By default, the process's own arguments."""
    argv = sys.argv[1:] if argv is None else argv
    command = _parser().parse_args(argv[:1] or ["--help"]).command
    with reported_plainly():
        if command in _TRAINER_COMMANDS:
            import_module(".trainer_commands", __package__).TrainerCLI(command, argv[1:])
        else:
            import_module(f".{command}", __package__).main(argv[1:])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=PROGRAM,
        description="Language-model data and perplexity for PyTorch Lightning.",
        epilog=f"For a command's options, run: {PROGRAM} COMMAND --help",
    )
    commands = parser.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", required=True
    )
    for name, summary in (_TRAINER_COMMANDS | _OWN_COMMANDS).items():
        commands.add_parser(name, help=summary)
    return parser


# How long the other ranks leave it to rank 0 to report a mistake, which they have probably all met.
_GRACE_SECONDS = 10
# An error comes back from a spawned rank as text, after the name of its class.
_SPAWNED = re.compile(r"^(?:lm_datamodules\.\S+Error|\S+\.MisconfigurationException): (.*)", re.M)


@contextmanager
def reported_plainly() -> Iterator[None]:
    """Exit with status 1 and no traceback if the block fails in a way that the user can fix."""
    try:
        yield
    except KeyboardInterrupt:
        print(f"{PROGRAM}: interrupted. Finished work is kept in the cache.", file=sys.stderr)
        raise SystemExit(128 + signal.SIGINT) from None
    except Exception as error:
        message, rank = _message(error), _rank()
        # A rank whose peer has stopped gets a RuntimeError, and the peer's output says why.
        if rank and (message or isinstance(error, RuntimeError)):
            time.sleep(_GRACE_SECONDS)
        if message is None:
            raise
        where = f"rank {rank}: " if rank else ""
        print(printable_lines(f"{PROGRAM}: error: {where}{message}"), file=sys.stderr)
        raise SystemExit(1) from None


def gist(error: Exception) -> str:
    """A parser lists all that it tried, as an outline. The branch that goes deepest got nearest."""
    # That a value is not None is never the cause.
    none = repr(type(None))
    lines = [line for line in str(error).splitlines() if line.strip(" ^") and none not in line]
    depths = [len(line) - len(line.lstrip()) for line in lines]
    deepest = level = max(depths, default=0)
    kept: list[str] = []
    for depth, line in zip(reversed(depths), reversed(lines), strict=True):
        if depth == deepest or (kept and depth < level):
            level = depth
            # A heading of one word says nothing.
            if " " in (text := line.strip().removeprefix("- ")) or depth == deepest:
                kept.insert(0, text)
    return "\n  ".join(dict.fromkeys(kept))


def _message(error: Exception) -> str | None:
    # By name, since importing the classes would load Lightning.
    kind = type(error).__name__
    if isinstance(error, UserError) or kind == "MisconfigurationException":
        return str(error)
    if isinstance(error, ArgumentError):
        return gist(error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if kind == "ProcessRaisedException" and (found := _SPAWNED.search(str(error))):
        return found[1]
    return None


def _rank() -> int:
    names = ("RANK", "LOCAL_RANK", "SLURM_PROCID")
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)
