"""A network's PEFT adapters as plain values for a checkpoint, and back."""

import json
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from torch import nn

from ..errors import UserError, first_line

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
            config = _config_from(dict(settings))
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


def _config_from(settings: dict[str, Any]) -> Any:
    from peft import PeftConfig

    if settings.get("megatron_config"):
        raise ValueError("its megatron_config would import a module that the file names")
    for start in _COSTLY_STARTS:
        if str(settings.get("init_lora_weights")).startswith(start):
            settings["init_lora_weights"] = True
            settings.pop(f"{start}_config", None)
    # PEFT sets the name itself, and warns if one was there.
    return PeftConfig.from_peft_type(**settings | {"base_model_name_or_path": None})
