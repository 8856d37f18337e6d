"""Which share of the data this process takes, and logging from one process alone."""

import logging
import os
from dataclasses import dataclass, field
from typing import NamedTuple

import torch.distributed as dist

from ..reporting import log


class Ranks(NamedTuple):
    rank: int = 0
    size: int = 1


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def ambient_ranks() -> Ranks:
    """From the process group or, before there is one, from what torchrun sets."""
    if in_process_group():
        return Ranks(dist.get_rank(), dist.get_world_size())
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return Ranks(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    return Ranks()


def tell(message: str, level: int = logging.INFO) -> None:
    """Log what every rank would say, from the first alone."""
    if ambient_ranks().rank == 0:
        log.log(level, "%s", message)


@dataclass
class OnceLogger:
    """Logs each message once, in the name of a DataModule."""

    name: str
    logged: set[str] = field(default_factory=set)

    def __call__(self, message: str, level: int = logging.INFO) -> None:
        if message not in self.logged:
            self.logged.add(message)
            tell(f"{self.name} {message}", level)
