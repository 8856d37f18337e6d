"""What a score was made with, besides its windows."""

from collections import Counter
from importlib.metadata import version
from typing import NamedTuple

import torch

from ..model.models import Model, find_transformer, submodules


class Provenance(NamedTuple):
    """The fields of a result that have these names."""

    model: str
    reference: str | None
    precision: str | None
    device: str


def name_of(model: Model) -> str:
    """Where the model came from, or else its class or function."""
    named = find_transformer(model) or model
    return str(
        getattr(named, "name_or_path", "") or getattr(named, "__name__", type(named).__name__)
    )


def precision_of(model: Model, device: torch.device) -> str | None:
    """The weights' types, commonest first, and any autocast that is on. None for a function."""
    sizes: Counter[torch.dtype] = Counter()
    for part in submodules(model):
        for weight in part.parameters(recurse=False):
            sizes[weight.dtype] += weight.numel()
        # PyTorch's own quantized layers keep their weights packed, and not as parameters.
        if isinstance(part, torch.ao.nn.quantized.Linear):
            sizes[part._packed_params.dtype] += part.in_features * part.out_features
    names = [str(dtype) for dtype, _ in sizes.most_common()]
    if torch.is_autocast_enabled(device.type):
        names.append(f"autocast to {torch.get_autocast_dtype(device.type)}")
    return ", ".join(names).replace("torch.", "") or None


def device_name(device: torch.device) -> str:
    """The kind of device, with no index, so that all ranks give the same."""
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("lm-datamodules", "torch", "transformers")}
