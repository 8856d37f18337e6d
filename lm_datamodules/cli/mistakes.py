"""A user's mistake ends the program with one message. Any other error keeps its traceback."""

import os
import re
import signal
import sys
import time
from argparse import ArgumentError
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import UserError
from ..terminal import printable_lines

PROGRAM = "lm-datamodules"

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
