"""Pretrained weights: fetched, and loaded whole or refused, as Transformers would fill gaps."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from ..errors import UserError, first_line
from ..loading.ranks import tell
from ..tokenization.loading import adapter_base
from .embeddings import grow_embedding
from .vocabulary import note_tokenizer_source

_NAMES_SHOWN = 3
_WAY_OUT = (
    "Save the model again with plain weights and the config that fits them, or load it yourself "
    "and pass the module in Python."
)


def load_pretrained(name: str, dtype: torch.dtype) -> nn.Module:
    """The network of a Hub name or a folder. A PEFT adapter is put on its base model."""
    path = os.path.expanduser(name)
    if (base := adapter_base(name)) is None:
        return _load_whole(name, dtype)
    if find_spec("peft") is None:
        raise UserError(f'"{name}" is a PEFT adapter. Run `pip install peft` to load it.')
    if os.path.exists(os.path.join(path, "config.json")):
        return _load_whole(name, dtype)  # The base model is in the folder too.
    # In one call, Transformers would report on the adapter's weights alone.
    network: Any = _load_whole(base, dtype, f'"{base}", the base model of "{name}",')
    with _explained(f'the adapter "{name}"', f'Check that it is whole, and made for "{base}".'):
        from peft import PeftConfig

        rows = getattr(PeftConfig.from_pretrained(path), "trainable_token_indices", None) or [0]
        grow_embedding(
            network, 1 + max(map(max, rows.values()) if isinstance(rows, dict) else rows)
        )
        with _frozen_and_tied(network):
            loaded = network.load_adapter(path, is_trainable=True)
        report = _adapter_report(network, path) if loaded is None else vars(loaded)
    _check_weights(f'The adapter "{name}"', network, report, is_adapter=True)
    note_tokenizer_source(network, path)
    adapted: nn.Module = network.eval()
    return adapted


@contextmanager
def _frozen_and_tied(network: nn.Module) -> Iterator[None]:
    """Embeddings that were saved with an adapter would come back trainable, and untied."""
    weights = [
        (part, *one) for part in network.modules() for one in part.named_parameters("", False)
    ]
    yield
    loaded: dict[nn.Parameter, nn.Parameter] = {}
    for part, name, old in weights:
        new = getattr(part, name).requires_grad_(old.requires_grad)
        if (first := loaded.setdefault(old, new)) is not new and first.equal(new):
            setattr(part, name, first)


def _adapter_report(network: Any, path: str) -> dict[str, Any]:
    """What Transformers 5.2 only logs. It raises on a weight of another shape itself."""
    from peft import get_peft_model_state_dict, load_peft_weights

    saved = {key.removeprefix("base_model.model.") for key in load_peft_weights(path, "cpu")}
    wanted = get_peft_model_state_dict(network, save_embedding_layers=False).keys()
    unused = saved - wanted - network.state_dict().keys()
    return {"missing_keys": wanted - saved, "unexpected_keys": unused, "mismatched_keys": ()}


def _load_whole(name: str, dtype: torch.dtype, label: str | None = None) -> nn.Module:
    label = label or f'"{name}"'
    with _explained(f"model {label}", "Pass the Hub name or folder of a causal language model."):
        network, report = AutoModelForCausalLM.from_pretrained(
            os.path.expanduser(name),
            dtype=dtype,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # They are refused below, by name.
        )
    _check_weights(f"Model {label}", network, report)
    whole: nn.Module = network
    return whole


@contextmanager
def _explained(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UserError(
            f"Could not load {what} since it needs a package that is missing, such as a "
            f"quantization back end ({' '.join(str(error).split())}). Install that, or pass a "
            "model that does without."
        ) from error
    except Exception as error:  # Back ends and damaged files raise nearly anything.
        raise UserError(f"Could not load {what} ({first_line(error)}). {advice}") from error


def _check_weights(
    label: str, network: Any, report: Mapping[str, Any], is_adapter: bool = False
) -> None:
    missing, unused = report["missing_keys"], report["unexpected_keys"]
    if is_adapter and getattr(network.config, "tie_word_embeddings", False):
        # PEFT saves a copy of the embedding's trained rows under the head's name.
        unused = [key for key in unused if not key.endswith("adapter.trainable_tokens_delta")]
    if missing:
        instead = f" It has {_listed(unused)} instead." if unused else ""
        raise UserError(
            f"{label} lacks {_listed(missing)}, which would be left random.{instead} {_WAY_OUT}"
        )
    if misshapen := [key for key, *_ in report["mismatched_keys"]]:
        raise UserError(
            f"{label} has {_listed(misshapen)} in another shape than its config says. {_WAY_OUT}"
        )
    # A scale or a bias beside a layer's weight changes what the layer computes. A back end knows
    # which of its own it can do without.
    layers = {
        name
        for root in (network, network.base_model)
        for name, module in root.named_modules()
        if isinstance(getattr(module, "weight", None), torch.Tensor)
    }
    # So does a block beyond those that the config counts.
    kinds = set(map(_unnumbered, layers))
    needed = [key for key in unused if is_adapter or _unnumbered(key.rpartition(".")[0]) in kinds]
    if needed and not getattr(network, "is_quantized", False):
        raise UserError(f"{label} has {_listed(needed)}, which its layers would ignore. {_WAY_OUT}")
    if unused:
        tell(f"{label} has {_listed(unused)}, which {type(network).__name__} does not use.")


def _unnumbered(name: str) -> str:
    return re.sub(r"\.\d+\b", ".N", name)


def _listed(keys: Collection[str]) -> str:
    more = len(keys) - _NAMES_SHOWN
    return ", ".join(sorted(keys)[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


# In the order that `from_pretrained` prefers them.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def revision_folder(given: str) -> Path | None:
    """The Hub cache's folder of `name@revision`, with its config and tokenizer. Else None."""
    name, _, revision = given.partition("@")
    if not revision or os.path.exists(os.path.expanduser(given)):
        return None
    try:
        config = _optional_file(name, "adapter_config.json", revision)
        folder = Path(config or cached_file(name, "config.json", revision=revision)).parent
    except (OSError, ValueError) as error:
        raise UserError(
            f'Could not fetch "{given}" ({first_line(error)}). Pass a path that exists, '
            "or a Hub name and one of its branches, tags or commits."
        ) from error
    with suppress(Exception):  # It may have none. Reading the folder says so, if one is needed.
        AutoTokenizer.from_pretrained(name, revision=folder.name, trust_remote_code=False)
    return folder


def download_model(name: str, folder: Path | None = None) -> None:
    """Put a model's files in the Hub's cache without loading it, by default the latest revision."""
    revision = None if folder is None else folder.name  # the commit
    try:
        if (base := adapter_base(str(folder or name))) is not None:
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
