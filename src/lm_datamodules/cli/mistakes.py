"""A user's mistake ends the program with one message. Any other error keeps its traceback."""

import os
import re
import signal
import sys
import time
from argparse import ArgumentError
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_tb

from ..errors import UserError

PROGRAM = "lm-datamodules"

# How long the other ranks leave it to rank 0 to report a mistake, which they have probably all met.
_GRACE_SECONDS = 10
_LOST_PEER = re.compile("Connection (closed|reset) by peer")
# These refuse a setting, such as val_check_interval or ckpt_path, with a plain ValueError.
_CHECKS_SETTINGS = (
    "lightning.pytorch.loops.fit_loop",
    "lightning.pytorch.trainer.connectors.checkpoint_connector",
    "torch.optim.adam",
)
# All that is left of an error in a spawned rank is the text of its traceback.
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
        if (message := _message(error)) is None:
            raise
        from ..reporting import printable

        if rank := _rank():
            time.sleep(_GRACE_SECONDS)
            message = f"rank {rank}: {message}"
        lines = map(printable, f"{PROGRAM}: error: {message}".split("\n"))
        print(*lines, sep="\n", file=sys.stderr)
        raise SystemExit(1) from None


def _message(error: Exception) -> str | None:
    # By name, since importing the classes would load Lightning.
    kind = type(error).__name__
    if isinstance(error, UserError | ArgumentError) or kind == "MisconfigurationException":
        return str(error)
    *_, (raiser, _line) = walk_tb(error.__traceback__)
    if isinstance(error, ValueError) and raiser.f_globals.get("__name__") in _CHECKS_SETTINGS:
        return str(error).strip()
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if kind == "ProcessRaisedException" and (found := _SPAWNED.search(str(error))):
        return found[1]
    if isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)):
        return "Another rank has stopped. Its own output says why."
    return None


def _rank() -> int:
    names = ("RANK", "LOCAL_RANK", "SLURM_PROCID")
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)
