"""lm-datamodules, through its public API."""

from pathlib import Path
from typing import Any

from lm_datamodules import BestFit, ChatDM

PACKAGES = ("lm-datamodules", "fastokens", "tokenizers", "transformers")


def prepare(path: str, tokenizer: Any, seq_len: int, output: Path, packed: bool = False) -> Any:
    """From the file to rows that can be read."""
    options = {"chunking": BestFit()} if packed else {}
    data = ChatDM(
        path, tokenizer=tokenizer, seq_len=seq_len, split=(1, 0), cache_dir=output, **options
    )
    data.prepare_data()
    data.setup("fit")
    return data.train_dataset
