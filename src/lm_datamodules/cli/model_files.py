"""A Hub model's files, fetched without loading the model, which may not fit in memory."""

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


def download_model(name: str) -> None:
    """Put what `from_pretrained(name)` reads in the Hub's cache."""
    try:
        if (base := adapter_base(name)) is not None:
            if not any(_optional_file(name, weights) for weights in _ADAPTER_WEIGHTS):
                raise FileNotFoundError("the adapter has no weights")
            name = base
        cached_file(name, "config.json")
        _optional_file(name, "generation_config.json")
        for weights in _WEIGHTS:
            if path := _optional_file(name, weights):
                if weights.endswith(".json"):
                    get_checkpoint_shard_files(name, path)
                return
        raise FileNotFoundError("it has no weights")
    except (OSError, ValueError) as error:
        raise UserError(
            f'Could not fetch model "{name}" ({first_line(error)}). Pass the Hub name or folder '
            "of a causal language model."
        ) from error


def _optional_file(name: str, file: str) -> str | None:
    path: str | None = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    return path
