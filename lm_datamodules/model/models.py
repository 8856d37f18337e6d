"""What we need from any kind of model: its logits and its limits."""

import inspect
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from ..errors import UserError

Model = Callable[..., Any]
LogitsFn = Callable[[Any, Tensor], Any]

_USE_LOGITS_FN = "To score it, pass logits_fn=lambda model, input_ids: ..."


def submodules(model: Model) -> list[nn.Module]:
    """The modules of `model`, parents first. A plain function has none."""
    owner = getattr(model, "__self__", model)
    return list(owner.modules()) if isinstance(owner, nn.Module) else []


def find_transformer(model: Model) -> Any:
    """The outermost Transformers model in `model`, or None. One that generates comes first."""
    found = [part for part in submodules(model) if isinstance(part, PreTrainedModel)]
    return min(found, key=lambda part: not part.can_generate(), default=None)


def device_of(model: Model, fallback: torch.device) -> torch.device:
    """Where the model's first weights are."""
    weights = (weight for part in submodules(model) for weight in part.parameters(recurse=False))
    # Weights that are offloaded to disk show as "meta".
    return next((weight.device for weight in weights if not weight.is_meta), fallback)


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


def context_length(model: Model) -> int | None:
    """The most positions that the model takes, if it says."""
    if (transformer := find_transformer(model)) is None:
        return None
    config = transformer.config.get_text_config()
    limits = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    return next((limit for limit in limits if limit and limit > 0), None)


def embedding_size(model: Model) -> int | None:
    """The most token ids that the model takes, if that can be seen."""
    transformer = find_transformer(model)
    parts = submodules(transformer.get_input_embeddings() if transformer is not None else model)
    sizes = (part.num_embeddings for part in parts if isinstance(part, nn.Embedding))
    return max(sizes, default=None)


def linear_head(model: Model) -> nn.Linear | None:
    """The layer that seems to make the logits, if it computes what `nn.Linear` does."""
    head = None
    if (transformer := find_transformer(model)) is not None:
        # Uncompiled, as the tiled path would run it, this builds the whole attention matrix.
        if transformer.config._attn_implementation == "flex_attention":
            return None
        head = transformer.get_output_embeddings()
    if head is None and (size := embedding_size(model)):
        layers = (part for part in reversed(submodules(model)) if isinstance(part, nn.Linear))
        head = next((layer for layer in layers if layer.out_features >= size), None)
    if not isinstance(head, nn.Linear) or "forward" in vars(head):
        return None
    return head if type(head).forward is nn.Linear.forward else None


def is_sharded(model: Model) -> bool:
    """Whether FSDP manages any of the model's weights."""
    return any(getattr(part, "_is_fsdp_managed_module", False) for part in submodules(model))


def sees_ahead(model: Model) -> bool:
    """Whether it is a masked or an encoder-decoder model."""
    if (transformer := find_transformer(model)) is None:
        return False
    config = transformer.config
    is_masked = type(transformer).__name__.endswith("ForMaskedLM") or (
        config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
        and not getattr(config, "is_decoder", False)
    )
    return is_masked or getattr(config, "is_encoder_decoder", False)


def has_forward(module: nn.Module) -> bool:
    stubs = ("LightningModule.forward", "_forward_unimplemented")
    return getattr(module.forward, "__qualname__", None) not in stubs


def check_model(model: Model, seq_len: int | None = None) -> None:
    """Refuse a model that is not causal, or is too small for the window."""
    if sees_ahead(model):
        raise UserError(
            f"{type(find_transformer(model)).__name__} is a masked or encoder-decoder model: it "
            "sees the tokens that it should predict. Pass a causal language model, such as GPT-2 "
            "or Llama."
        )
    if seq_len and (context := context_length(model)) and seq_len > context:
        raise UserError(
            f"seq_len={seq_len} is longer than the model's context of {context} tokens. "
            f"Pass seq_len={context} or less."
        )


@contextmanager
def evaluating(model: Model, device: torch.device) -> Iterator[None]:
    """Eval mode with no gradients. Every submodule's mode and the RNGs are then put back."""
    modes = [(module, module.training) for module in submodules(model)]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    accelerators = [] if device.type == "cpu" else [device]
    try:
        # A table that the model builds lazily in inference mode could not be trained with later.
        with (
            torch.random.fork_rng(accelerators, device_type=device.type),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            for root, _ in modes[:1]:
                root.eval()
            yield
    finally:
        for module, training in modes:
            if module.training != training:
                module.train(training)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class Logits:
    """Calls a model with the arguments that it takes, and returns `[rows, positions, ids]`."""

    def __init__(self, model: Model, logits_fn: LogitsFn | None = None) -> None:
        self._model = model if logits_fn else _part_with_forward(model)
        self._logits_fn = logits_fn
        inner = getattr(self._model, "_orig_mod", self._model)  # torch.compile hides the signature
        self._name = getattr(inner, "__name__", type(inner).__name__)
        parameters = inspect.signature(getattr(inner, "forward", inner)).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._keywords = {p.name for p in named}
        if any(p.kind is p.VAR_KEYWORD for p in parameters) and find_transformer(inner) is not None:
            self._keywords |= {"attention_mask", "position_ids", "use_cache", "labels"}
        self._ids_by_name = "input_ids" in self._keywords or all(
            p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) for p in parameters
        )
        required = {p.name for p in named[1:] if p.default is p.empty}
        self._needs_mask = "attention_mask" in required
        if not logits_fn and (missing := required - {"input_ids", "attention_mask"}):
            raise UserError(
                f"{self._name} needs {', '.join(sorted(missing))} besides the token ids. "
                f"{_USE_LOGITS_FN}"
            )

    def __call__(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> Tensor:
        if self._logits_fn:
            return self.logits_in(self._logits_fn(self._model, input_ids), input_ids)
        return self.logits_in(self.output(input_ids, attention_mask, position_ids), input_ids)

    def output(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        labels: Tensor | None = None,
    ) -> Any:
        """All that the model returns."""
        if position_ids is not None and "position_ids" not in self._keywords:
            raise UserError(
                f"The batch isolates documents, but {self._name} takes no position_ids. "
                "Add that argument to its forward, or pass isolate_documents=False."
            )
        if attention_mask is None and self._needs_mask:
            attention_mask = torch.ones_like(input_ids)
        # Padding is on the right, so a causal model that takes no mask loses nothing.
        given = {"attention_mask": attention_mask, "position_ids": position_ids, "use_cache": False}
        given["labels"] = labels
        options = {k: v for k, v in given.items() if v is not None and k in self._keywords}
        if self._ids_by_name:
            return self._model(input_ids=input_ids, **options)
        return self._model(input_ids, **options)

    def logits_in(self, output: Any, input_ids: Tensor) -> Tensor:
        found = getattr(output, "logits", output)
        if isinstance(found, Mapping):
            found = found.get("logits")
        fitting = [
            value
            for value in (found if isinstance(found, tuple | list) else [found])
            if isinstance(value, Tensor) and value.shape[:-1] == input_ids.shape
        ]
        if len(fitting) > 1:
            # Hidden states have this shape too, and may come first.
            size = embedding_size(self._model)
            fitting.sort(key=lambda value: value.shape[-1] != size)
        if fitting:
            return fitting[0]
        raise UserError(
            f"{self._name} returned no logits of shape [{len(input_ids)}, {input_ids.shape[1]}, "
            "vocabulary], bare, in a tuple or as .logits. It needs a language-model head and "
            f"logits for every position. {_USE_LOGITS_FN}"
        )


def _part_with_forward(model: Model) -> Model:
    """`model`, or the network inside a LightningModule that defines no forward."""
    if not isinstance(model, nn.Module) or has_forward(model):
        return model
    networks = [child for child in model.children() if next(child.parameters(), None) is not None]
    if len(networks) != 1:
        raise UserError(f"{type(model).__name__} has no forward method. {_USE_LOGITS_FN}")
    return _part_with_forward(networks[0])
