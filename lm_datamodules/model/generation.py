"""Greedy continuations of left-padded prompts."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError
from ..loading.ranks import in_process_group
from .models import Logits, context_length, is_sharded


def continue_prompts(
    network: Any, inputs: Mapping[str, Tensor], max_new_tokens: int, eos_id: int | None
) -> list[list[int]]:
    """The new ids of each prompt, up to EOS and without it."""
    ids = inputs["input_ids"]
    mask = inputs.get("attention_mask", torch.ones_like(ids))
    # A pass through sharded weights waits for all ranks, so none may stop before the others.
    in_step = is_sharded(network) and in_process_group()
    if not hasattr(network, "generation_config"):
        prompts = [row[kept.bool()] for row, kept in zip(ids, mask, strict=True)]
        most = torch.tensor(len(prompts), device=ids.device)
        if in_step:
            torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
        prompts += prompts[:1] * (int(most) - len(prompts))
        stop_id, logits = None if in_step else eos_id, Logits(network)
        rows = [_continue_one(logits, row, max_new_tokens, stop_id) for row in prompts]
        return [list(takewhile(lambda i: i != eos_id, row)) for row in rows[: len(ids)]]

    width = ids.shape[1]
    if (context := context_length(network)) and width + max_new_tokens > context:
        raise UserError(
            f"A prompt of {width} tokens and max_new_tokens={max_new_tokens} do not fit the "
            f"model's context of {context}. Lower max_new_tokens, or the DataModule's seq_len."
        )
    own = network.generation_config.eos_token_id
    ends = [end for end in (eos_id, *(own if isinstance(own, list) else [own])) if end is not None]
    generated = network.generate(
        input_ids=ids,
        attention_mask=mask,
        max_new_tokens=max_new_tokens,
        do_sample=False,
        synced_gpus=in_step or None,
        eos_token_id=ends or None,
        pad_token_id=ends[0] if ends else None,
    )
    return [list(takewhile(lambda i: i not in ends, row)) for row in generated[:, width:].tolist()]


def _continue_one(logits: Logits, prompt: Tensor, count: int, eos_id: int | None) -> list[int]:
    """One prompt at a time, since a plain module may not know how to skip left padding."""
    ids = prompt
    for _ in range(count):
        best = logits(ids[None])[0, -1].argmax(dim=-1, keepdim=True)
        if best.item() == eos_id:
            break
        ids = torch.cat([ids, best])
    return ids[len(prompt) :].tolist()
