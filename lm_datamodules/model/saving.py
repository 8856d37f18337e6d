"""A Transformers folder: the weights, with the tokenizer and template that they were trained on."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from ..errors import UserError
from ..loading.mixture import Mixture
from ..loading.ranks import tell
from ..tokenization import load_tokenizer
from ..tokenization.saving import describe, to_transformers
from .models import context_length
from .networks import build_network, plain_config, split_adapters
from .vocabulary import own_tokenizer

# Where a checkpoint holds what `trained_with` gave.
CHECKPOINT_KEY = "lm_datamodules_tokenizer"


def trained_with(mixture: Mixture | None) -> dict[str, Any] | None:
    """The data's tokenizer and chat template, and the ids that end an answer, as plain values."""
    if mixture is None or (tokenizer := mixture.known_tokenizer) is None:
        return None
    saved: dict[str, Any] = describe(tokenizer) | {"stop_ids": []}
    trained = [one.corpus for n, one in mixture.sources.items() if n not in mixture.evaluated_only]
    for job in reversed(trained):
        # Tokens that came ready made have no encoder.
        if template := getattr(vars(job).get("encoder"), "template", None):
            saved["chat_templates"] = template.sources(tokenizer)
            saved["stop_ids"] += map(tokenizer.token_to_id, template.ends_of_turn())
        elif job.corpus._is_chat:
            saved["lacks_template"] = True
    return saved


def write_folder(
    network: Any, saved: Mapping[str, Any] | None, folder: str | os.PathLike[str], merge: bool
) -> None:
    """`saved` is from `trained_with`. Without it, the model's own tokenizer is written, if any."""
    base, adapters = split_adapters(network)
    if not isinstance(base, PreTrainedModel):
        raise UserError(f"{type(network).__name__} is no Transformers model. Use torch.save.")
    if (path := Path(folder).expanduser()).is_file() or any(path.glob("*")):
        raise UserError(f"{folder} is not an empty folder. Pass a new one, or remove it.")
    if adapters and not merge and not base.name_or_path:
        raise UserError("The adapter's base model is saved nowhere. Pass merge=True, or --merge.")
    if saved is None and (name := own_tokenizer(network)):
        saved = describe(load_tokenizer(name))
    generation: Any = copy.deepcopy(base.generation_config)
    if generation.max_new_tokens is None:
        # Transformers would otherwise cut every answer at 20 tokens.
        generation.max_length = generation.max_length or context_length(base)
    if saved is not None:
        tokenizer, own = to_transformers(saved), generation.eos_token_id
        # Of the model's own ends, only those that the tokenizer still has as special tokens.
        kept = {*(own if isinstance(own, list) else [own])} & {*tokenizer.added_tokens_decoder}
        ends = [*saved.get("stop_ids", ()), saved["eos_id"], *sorted(kept)]
        generation.eos_token_id = [id_ for id_ in dict.fromkeys(ends) if id_ is not None] or None
        generation.bos_token_id = saved["bos_id"]
        generation.pad_token_id = saved["eos_id" if saved["pad_id"] is None else "pad_id"]
        tokenizer.save_pretrained(path)
        if saved.get("lacks_template") and not saved.get("stop_ids"):
            tell(f"An export has no chat template. Add it and its end of turn to {folder}.")
    if adapters:
        network = _as_peft_model(network, adapters)
        network = copy.deepcopy(network).merge_and_unload() if merge else network
    network.save_pretrained(path)
    generation._from_model_config = False
    generation.to_json_file(path / "generation_config.json")


def _as_peft_model(network: Any, adapters: Mapping[str, Any]) -> Any:
    """Transformers, which may hold adapters itself, can neither merge them nor save tied rows."""
    if adapters["wrapped"]:
        return network
    config = {**(plain_config(network) or {}), "peft": {**adapters, "wrapped": True}}
    wrapped: Any = build_network(config, None)
    wrapped.get_base_model().load_state_dict(network.state_dict())
    return wrapped
