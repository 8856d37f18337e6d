"""Networks: built from a config or loaded by name, and serialized for a checkpoint."""

import copy
import json
import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    PretrainedConfig,
    PreTrainedModel,
)

from ..errors import UserError, first_line
from .checkpoints import checkpoint_at, load_shards
from .embeddings import grow_embedding
from .pretrained import download_model, load_pretrained, revision_folder
from .vocabulary import note_tokenizer_source, tokenizer_source


def build_network(model: object, vocab_size: int | None) -> nn.Module:
    """A network that is ready to train, with room for `vocab_size` ids."""
    if isinstance(model, str | os.PathLike):
        # Half-precision weights would round AdamW's small updates away.
        network = load_pretrained(os.fspath(model), torch.float32)
    elif isinstance(model, Mapping):
        settings = dict(model)
        adapters, source = settings.pop("peft", None), settings.pop("own_tokenizer", "")
        network = _untrained(_config_from(settings, vocab_size))
        note_tokenizer_source(network, source)
        if adapters:
            network = add_adapters(network, adapters)
    elif isinstance(model, PretrainedConfig):
        network = _untrained(_with_vocabulary(model, vocab_size))
    elif isinstance(model, nn.Module):
        network = model
    else:
        raise UserError(
            f"model={model!r} is not valid. Pass a Hub name, a folder, a Transformers config or "
            "a torch module."
        )
    # from_pretrained leaves it all in eval mode, and Lightning would train it so. A mix of modes
    # is the user's choice.
    if not any(module.training for module in network.modules()):
        network.train()
    if vocab_size:
        grow_embedding(network, vocab_size)
    return network


def load_model(name: str, dtype: torch.dtype = torch.float32) -> nn.Module:
    """The network of a Hub name, `name@revision`, a folder or a `CausalLM` checkpoint."""
    if (checkpoint := checkpoint_at(name)) is None:
        if (folder := revision_folder(name)) is not None:
            download_model(name.partition("@")[0], folder)
        return load_pretrained(str(folder or name), dtype)
    config = checkpoint.get("hyper_parameters", {}).get("model")
    if not isinstance(config, Mapping):
        raise UserError(
            f"{name} is not from a CausalLM around a Transformers model, so it does not "
            "say what the network is. Load it in Python, and call evaluate_perplexity."
        )
    network = build_network(config, None)
    saved = checkpoint.get("state_dict", {})
    if (path := Path(name).expanduser()).is_dir():
        saved = load_shards(path)
    try:
        network.load_state_dict({key.removeprefix("model."): saved[key] for key in saved})
    except RuntimeError as error:
        raise UserError(
            f"The weights in {name} do not fit the config in it. Load it in Python with "
            "the class that saved it, and call evaluate_perplexity."
        ) from error
    # Not `network.to(dtype)`, which would round the rotary frequencies too.
    for weight in network.parameters():
        weight.data = weight.data.to(dtype)
    return network


def plain_config(network: Any) -> dict[str, Any] | None:
    """The dict from which `build_network` makes the same architecture, if there is one."""
    network, adapters = split_adapters(network)
    if not isinstance(network, PreTrainedModel):
        return None
    if MODEL_FOR_CAUSAL_LM_MAPPING.get(type(network.config), None) is not type(network):
        return None
    config = dict(json.loads(json.dumps(network.config.to_dict(), default=str)))
    config["own_tokenizer"] = tokenizer_source(network)
    return config | {"peft": adapters} if adapters else config


def _untrained(config: Any) -> nn.Module:
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(
            f'model_type "{config.model_type}" has no causal language model. Pass one that has, '
            'such as "gpt2" or "llama".'
        )
    network: nn.Module = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    return network


def _config_from(settings: dict[str, Any], vocab_size: int | None) -> Any:
    model_type = settings.pop("model_type", None)
    if model_type not in CONFIG_MAPPING:
        raise UserError(
            f"The model's config has model_type={model_type!r}. Pass a type that Transformers "
            'knows, as in {"model_type": "gpt2", "n_layer": 4}.'
        )
    config_class = CONFIG_MAPPING[model_type]
    # A size in the dict is kept if larger: it may be padded, or belong to a checkpoint's weights.
    size = max(settings.get("vocab_size") or 0, vocab_size or 0)
    if size and "text_config" not in settings:
        settings = {**_ids_past(config_class(), size), **settings, "vocab_size": size}
    return config_class(**settings)


def _with_vocabulary(config: Any, vocab_size: int | None) -> Any:
    config = copy.deepcopy(config)
    if vocab_size:
        text = config.get_text_config()
        text.update({**_ids_past(text, vocab_size), "vocab_size": vocab_size})
    return config


def _ids_past(config: Any, vocab_size: int) -> dict[str, None]:
    """Settings that clear the special ids which a smaller vocabulary does not have."""
    ids = {f"{n}_token_id": getattr(config, f"{n}_token_id", None) for n in ("bos", "eos", "pad")}
    return {
        key: None for key, value in ids.items() if isinstance(value, int) and value >= vocab_size
    }


# These only choose LoRA's first weights, from data or at length. A checkpoint replaces them.
_COSTLY_STARTS = ("corda", "eva", "loftq", "lora_ga", "olora", "pissa")


def split_adapters(network: Any) -> tuple[Any, dict[str, Any] | None]:
    """The base model, and what `add_adapters` needs to adapt it again. None if it has none."""
    if not getattr(network, "peft_config", None):
        return network, None
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers = [part for part in network.modules() if isinstance(part, BaseTunerLayer)]
    wrapped = isinstance(network, PeftModel)
    if not (wrapped or layers):
        return network, None  # Unloading can leave the config behind.
    if any(layer.merged or layer.disable_adapters for layer in layers):
        return None, None  # Built again, the adapter would be applied where it should not.
    adapters = {
        "wrapped": wrapped,
        "active": list((layers[0] if layers else network).active_adapters),
        "configs": {name: config.to_dict() for name, config in network.peft_config.items()},
    }
    plain = json.dumps(adapters, default=lambda v: sorted(v) if isinstance(v, set) else str(v))
    return network.get_base_model() if wrapped else network, json.loads(plain)


def add_adapters(network: Any, adapters: Mapping[str, Any]) -> nn.Module:
    """`network` with untrained adapters, whose weights have the names that they had."""
    if find_spec("peft") is None:
        raise UserError("The model has a PEFT adapter. Run `pip install peft` to load it.")
    from peft import get_peft_model

    try:
        for index, (name, settings) in enumerate(adapters["configs"].items()):
            config = _adapter_config(dict(settings))
            if not adapters["wrapped"]:
                network.add_adapter(config, name)
            elif index:
                network.add_adapter(name, config)
            else:
                network = get_peft_model(network, config, name)
        if (active := adapters["active"]) != list(adapters["configs"]) or len(active) > 1:
            if adapters["wrapped"]:
                network.set_adapter(active[0])  # The wrapper takes one, and its tuner several.
            (network.base_model if adapters["wrapped"] else network).set_adapter(active)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"The model's PEFT adapter cannot be built ({first_line(error)}). Build the network "
            "yourself, and pass it to load_from_checkpoint as model=."
        ) from error
    adapted: nn.Module = network
    return adapted


def _adapter_config(settings: dict[str, Any]) -> Any:
    from peft import PeftConfig

    if settings.get("megatron_config"):
        raise ValueError("its megatron_config would import a module that the file names")
    for start in _COSTLY_STARTS:
        if str(settings.get("init_lora_weights")).startswith(start):
            settings["init_lora_weights"] = True
            settings.pop(f"{start}_config", None)
    # PEFT sets the name itself, and warns if one was there.
    return PeftConfig.from_peft_type(**settings | {"base_model_name_or_path": None})
