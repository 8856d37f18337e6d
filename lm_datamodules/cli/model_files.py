"""A Hub model's files, fetched without loading the model, which may not fit in memory."""

from contextlib import suppress
from pathlib import Path

from transformers import AutoTokenizer
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from ..errors import UserError, first_line
from ..tokenization.adapters import adapter_base

# In the order that `from_pretrained` prefers them.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def revision_folder(name: str, revision: str) -> Path:
    """The Hub cache's folder of a revision, named for its commit, with its config and tokenizer."""
    try:
        config = _optional_file(name, "adapter_config.json", revision)
        folder = Path(config or cached_file(name, "config.json", revision=revision)).parent
    except (OSError, ValueError) as error:
        raise UserError(
            f'Could not fetch "{name}@{revision}" ({first_line(error)}). Pass a path that exists, '
            "or a Hub name and one of its branches, tags or commits."
        ) from error
    with suppress(Exception):  # It may have none. Reading the folder says so, if one is needed.
        AutoTokenizer.from_pretrained(name, revision=folder.name, trust_remote_code=False)
    return folder


def download_model(name: str, revision: str | None = None) -> None:
    """Put what `from_pretrained(name, revision=revision)` reads in the Hub's cache."""
    try:
        saved_at = str(revision_folder(name, revision)) if revision else name
        if (base := adapter_base(saved_at)) is not None:
            if not any(_optional_file(name, weights, revision) for weights in _ADAPTER_WEIGHTS):
                raise FileNotFoundError("the adapter has no weights")
            name, revision = base, None
        cached_file(name, "config.json", revision=revision)
        _optional_file(name, "generation_config.json", revision)
        for weights in _WEIGHTS:
            if path := _optional_file(name, weights, revision):
                if weights.endswith(".json"):
                    get_checkpoint_shard_files(name, path, revision=revision)
                return
        raise FileNotFoundError("it has no weights")
    except (OSError, ValueError) as error:
        raise UserError(
            f'Could not fetch model "{name}" ({first_line(error)}). Pass the Hub name or folder '
            "of a causal language model."
        ) from error


def _optional_file(name: str, file: str, revision: str | None) -> str | None:
    path: str | None = cached_file(
        name, file, revision=revision, _raise_exceptions_for_missing_entries=False
    )
    return path
