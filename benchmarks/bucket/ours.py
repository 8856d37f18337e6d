"""lm-datamodules: an export, read in place with the default settings."""

from itertools import islice
from pathlib import Path
from typing import Any

from lm_datamodules import TokenFilesDM

from .corpus import BATCH_SIZE, FILE, SEQ_LEN, rows

PACKAGES = ("lm-datamodules", "obstore", "torch")


def write(folder: Path) -> None:
    TokenFilesDM(FILE, split=(1, 0), cache_dir=folder.with_name("cache")).export(folder)


def open_loader(url: str, cache: str, state: Any) -> tuple[Any, Any]:
    data = TokenFilesDM(url, seq_len=SEQ_LEN, batch_size=BATCH_SIZE, seed=0, cache_dir=cache)
    if state:
        data.load_state_dict(state)
    # One pass, as the peers' loaders give.
    return islice(data.iter_batches(), len(rows()) // BATCH_SIZE), data.state_dict
