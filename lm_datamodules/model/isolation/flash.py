"""Tell FlashAttention where documents end, which Transformers works out only for a single row.

The ends are supplied at the model, so a batch has the same keys whatever takes it.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from ...loading.batches import flash_guards


def uses_flash(transformer: Any) -> bool:
    return "flash" in (transformer.config._attn_implementation or "")


def supply_document_ends(model: nn.Module) -> None:
    """Hook each part that uses FlashAttention. Inner ones too: PEFT skips the outer one's hooks."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and uses_flash(part):
            flash_guards.add(part)
            is_hooked = _with_document_ends in part._forward_pre_hooks.values()
            parameters = inspect.signature(part.forward).parameters.values()
            if not is_hooked and any(p.kind is p.VAR_KEYWORD for p in parameters):
                part.register_forward_pre_hook(_with_document_ends, with_kwargs=True)


def _with_document_ends(
    transformer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    positions = kwargs.get("position_ids")
    if positions is None or positions.ndim != 2 or not uses_flash(transformer):
        return None
    if any(kwargs.get(name) is not None for name in ("attention_mask", "cu_seq_lens_q")):
        return None
    # Generation is left alone. Its cache goes by several names.
    if any(isinstance(value, Cache) for value in (*args, *kwargs.values())):
        return None
    inputs = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    rows = next((len(given) for given in inputs if isinstance(given, Tensor)), len(positions))
    is_first = positions.expand(rows, -1) == 0
    is_first[:, 0] = True
    starts = is_first.flatten().nonzero()[:, 0]
    ends = torch.nn.functional.pad(starts, (0, 1), value=is_first.numel()).int()
    # An upper bound will do, and one that never changes spares a compiled model new graphs.
    longest = positions.shape[1]
    lengths = {"max_length_q": longest, "max_length_k": longest}
    return args, kwargs | lengths | {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends}
