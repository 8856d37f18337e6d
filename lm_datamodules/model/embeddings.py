"""Growing a Transformers model's embeddings, and training the new rows under an adapter."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import logging as transformers_logging

from ..errors import UserError
from ..reporting import log
from .models import embedding_size, find_transformer


def grow_embedding(network: nn.Module, vocab_size: int) -> None:
    """The new rows start near the mean of the others, the same in every process."""
    transformer, size = find_transformer(network), embedding_size(network)
    if transformer is None or size is None or size >= vocab_size:
        return
    if any(_is_adapted(layer) for layer in _embeddings(transformer)):
        raise UserError(
            f"The adapter wraps the model's embeddings, which must grow to {vocab_size:,} tokens. "
            f"Call resize_token_embeddings({vocab_size}) before adding the adapter."
        )
    log.info("Growing the model's embedding from %d to %d tokens", size, vocab_size)
    # Transformers would warn about an argument of this call, which the user cannot reach.
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            transformer.resize_token_embeddings(vocab_size)
    finally:
        transformers_logging.set_verbosity(verbosity)


def train_rows(network: Any, ids: list[int]) -> None:
    """Make these rows of frozen embeddings a part of the adapter, if there is one."""
    transformer = find_transformer(network)
    if transformer is None or not getattr(network, "peft_config", None):
        return
    from peft.utils.other import set_additional_trainable_modules

    active = network.active_adapters  # A method in Transformers, and a list in PEFT.
    config = network.peft_config[adapter := (active() if callable(active) else active)[0]]
    layers = _embeddings(transformer)
    if layers[0].weight is layers[-1].weight:
        layers = layers[:1]  # PEFT ties the head's rows to these.
    frozen = [one for one in layers if not (_is_adapted(one) or one.weight.requires_grad)]
    names = [name for name, part in transformer.named_modules() if part in frozen]
    if not names or getattr(config, "trainable_token_indices", None):
        return
    if not hasattr(config, "trainable_token_indices"):
        raise UserError(
            f"The adapter would not train the new tokens. Give it modules_to_save={names}."
        )
    config.trainable_token_indices = dict.fromkeys(names, ids)
    rows_only = copy.copy(config)
    rows_only.modules_to_save = None
    set_additional_trainable_modules(transformer, rows_only, transformer.config.to_dict(), adapter)


def _embeddings(transformer: Any) -> list[Any]:
    layers = transformer.get_input_embeddings(), transformer.get_output_embeddings()
    return [layer for layer in layers if layer is not None]


def _is_adapted(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith("peft.")
