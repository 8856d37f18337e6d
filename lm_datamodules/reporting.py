"""What the package tells the user: log lines and progress bars, on standard error."""

import logging
import sys
from typing import Any

from tqdm.auto import tqdm

from .terminal import printable as printable
from .terminal import printable_lines


class _Console(logging.Handler):
    """Prints unless the application has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().hasHandlers():
            tqdm.write(record.getMessage(), file=sys.stderr)


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable_lines(record.getMessage()), ()
    return True


log = logging.getLogger("lm_datamodules")
log.addFilter(_make_printable)
log.addHandler(_Console())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


def progress_bar(description: str, total: float | None, unit: str) -> "tqdm[Any]":
    """A bar that appears only once the work has taken a while."""
    return tqdm(
        desc=printable(description),
        total=total,
        unit=unit,
        unit_scale=True,
        delay=2,
        leave=False,
        mininterval=0.2 if sys.stderr.isatty() else 30,
        disable=not log.isEnabledFor(logging.INFO),
    )


def format_bytes(count: float) -> str:
    return tqdm.format_sizeof(count, "B")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
