"""A file per contender. Only a worker imports one, so each may live in a venv of its own."""

from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any, Protocol, cast

from numpy.typing import NDArray

from ..job import Job

OURS = "ours"
BARE_ENCODER = "bare_encoder"
OWN_ENCODER = "own_encoder"
BARE_GATHER = "bare_gather"
PEERS = {
    "datasets_stock": "datasets, stock",
    "datasets_arrow": "datasets, tuned Arrow",
    "litdata": "litdata",
    "mosaic": "MosaicML streaming",
    "datatrove": "datatrove",
}
NAMES = {
    OURS: "lm-datamodules",
    BARE_ENCODER: "bare encoder",
    OWN_ENCODER: "its own encode_batch",
    BARE_GATHER: "bare NumPy gather",
    **PEERS,
}


class Contender(Protocol):
    """What a contender's file defines. It does its imports at the top, outside the timing.

    A yardstick defines only what its rows need. `preload(job, tokenizer)`, if there is one, runs
    before the clock starts, and `prepare` gets its result in place of the tokenizer.
    """

    # The distributions whose versions are saved with the results.
    PACKAGES: tuple[str, ...]

    def prepare(self, job: Job, tokenizer: Any) -> Any:
        """Go from `job.files` to data in `job.output` that is ready to load."""

    def tokens(self, prepared: Any) -> Iterable[NDArray[Any]]:
        """The ids of all documents in order, each followed by EOS, in pieces of any size."""

    def loader(self, job: Job, tokenizer: Any) -> Iterable[Mapping[str, Any]]:
        """Shuffled "hf" batches of what an earlier process prepared, a pass per iteration."""


def load_contender(name: str) -> Contender:
    """Import a contender, and with it its libraries."""
    return cast(Contender, import_module(f"{__name__}.{name}"))
