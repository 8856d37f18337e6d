"""One copy of the tokenizer for all tasks, which a scheduler would otherwise hold once for each."""

from functools import lru_cache
from pathlib import Path

from ..cache import read_json, write_json
from ..errors import UserError
from ..tokenization import load_tokenizer
from ..tokenization.loading import snapshot
from .recipe import Encoding


def share_encoding(encoding: Encoding, folder: Path) -> Encoding | Path:
    """The file in `folder` that now holds it, or itself if its tokenizer has no plain form."""
    if (tokenizer := snapshot(encoding.tokenizer)) is None:
        return encoding
    path = folder / "encoding.json"
    write_json(path, {"tokenizer": tokenizer, "bos": encoding.bos, "eos": encoding.eos})
    return path


@lru_cache(maxsize=4)
def read_encoding(path: Path) -> Encoding:
    """Cached by path, which holds the store's key and so changes when the encoding does."""
    if (saved := read_json(path)) is None:
        raise unshared_cache(path)
    return Encoding(load_tokenizer(saved["tokenizer"]), saved["bos"], saved["eos"])


def unshared_cache(path: Path) -> UserError:
    return UserError(
        f"{path} is not there for all processes. Pass a cache_dir= that this machine and every "
        "worker see at the same path, and remove nothing from it during the build."
    )
