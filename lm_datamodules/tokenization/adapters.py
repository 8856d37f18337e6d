"""A PEFT adapter is saved without the model and the tokenizer that it was trained on."""

import json
import os
from pathlib import Path

from ..errors import UserError


def model_file(name: str, file: str) -> str | None:
    """The path of a file of a model's folder or Hub repository, if it can be had."""
    from transformers.utils.hub import cached_file

    if os.path.isfile(name := os.path.expanduser(name)):
        return None
    try:
        path: str | None = cached_file(name, file)
    except (OSError, ValueError):
        return None
    return path


def adapter_base(name: str) -> str | None:
    """The model that the adapter `name` goes on, or None if `name` is no adapter."""
    if (path := model_file(name, "adapter_config.json")) is None:
        return None
    try:
        base = json.loads(Path(path).read_bytes())["base_model_name_or_path"]
    except (KeyError, TypeError, ValueError):
        base = None
    if not base or not isinstance(base, str):
        raise UserError(
            f'{path} names no base model. Set its "base_model_name_or_path" to the Hub name or '
            "folder of the model that the adapter was trained on."
        )
    return base
