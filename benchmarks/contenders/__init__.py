"""A file per contender. Only a worker imports one, so each may live in a venv of its own."""

import pkgutil
from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any, Protocol, cast

from numpy.typing import NDArray

from ..job import Job

OURS = "ours"
PEERS = [module.name for module in pkgutil.iter_modules(__path__) if module.name != OURS]


class Contender(Protocol):
    """What a contender's file defines. It does its imports at the top, outside the timing."""

    # The distributions whose versions are saved with the results.
    PACKAGES: tuple[str, ...]

    def prepare(self, job: Job, tokenizer: Any) -> Any:
        """Go from `job.path` to data that is ready to load, reusing what `job.output` holds."""

    def tokens(self, prepared: Any) -> Iterable[NDArray[Any]]:
        """The ids of all documents in order, each followed by EOS, in pieces of any size."""

    def loader(self, prepared: Any, job: Job) -> Iterable[Mapping[str, Any]]:
        """Shuffled batches of `input_ids`, `labels` and `attention_mask`, a pass per iteration."""


def load_contender(name: str) -> Contender:
    """Import a contender, and with it its libraries."""
    return cast(Contender, import_module(f"{__name__}.{name}"))
