"""What the package tells the user: log lines and progress bars, on standard error."""

import logging
import sys
from typing import Any

from tqdm.auto import tqdm


class _Console(logging.Handler):
    """Prints unless the application has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().hasHandlers():
            tqdm.write(record.getMessage(), file=sys.stderr)


log = logging.getLogger("lm_datamodules")
log.addHandler(_Console())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


def progress_bar(description: str, total: float | None, unit: str) -> "tqdm[Any]":
    """A bar that appears only once the work has taken a while."""
    return tqdm(
        desc=description,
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


def printable(text: str) -> str:
    """`text` with control codes spelled out, so that none takes effect in a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
