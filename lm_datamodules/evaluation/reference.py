"""The model that another is compared with."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from ..errors import UserError
from ..model.models import LogitsFn, Model, check_model, device_of, evaluating, submodules
from ..model.vocabulary import check_embedding, check_size_alone, load_own_tokenizer, other_meaning
from ..tokenization import Tokenizer
from .scorer import LogitsOf, model_logits


def check_reference(
    model: Model,
    reference: Model,
    tokenizer: Tokenizer,
    stated: Tokenizer | None,
    seq_len: int | None,
    cache: Path,
) -> None:
    """Refuse a reference that is the model itself, or cannot read the same windows."""
    if _is_same_network(model, reference):
        raise UserError(
            "The reference is the model or a part of it, so the model would be compared with "
            "itself. PEFT changes a base model in place. Load the reference a second time, or "
            "take copy.deepcopy(base) before get_peft_model."
        )
    own = stated or load_own_tokenizer(reference, cache)
    if own is not None and (conflict := other_meaning(tokenizer, own)):
        raise UserError(
            f"The tokenizer of the reference gives other ids than {tokenizer.name} ({conflict}), "
            "and two models can be compared token by token only if they share one. Score each "
            "with its own tokenizer and no reference, and compare bits_per_byte."
        )
    try:
        check_model(reference, seq_len)
        check_embedding(reference, tokenizer)
        if own is None:
            check_size_alone(reference, tokenizer, "Pass reference_tokenizer= if that is its own.")
    except UserError as error:
        raise UserError(f"The reference does not fit. {error}") from None


def _is_same_network(model: Model, reference: Model) -> bool:
    """A frozen teacher that a module holds beside its student is another network."""
    if not isinstance(reference, nn.Module):
        return model == reference
    ours, theirs = (
        {part for part in submodules(one) if list(part.parameters(recurse=False))}
        for one in (model, reference)
    )
    shared = set(submodules(model)) & set(submodules(reference))
    return bool(ours and ours == theirs) or any(hasattr(part, "base_layer") for part in shared)


@contextmanager
def frozen(
    reference: Model, logits_fn: LogitsFn | None, fallback: torch.device
) -> Iterator[LogitsOf]:
    """The reference's logits, in eval mode and on its own device."""
    device, logits_of = device_of(reference, fallback), model_logits(reference, logits_fn)
    with evaluating(reference, device):
        yield lambda inputs: logits_of(inputs.to(device))


@contextmanager
def visiting(reference: Model, device: torch.device) -> Iterator[None]:
    """Move a reference that is on the CPU to `device` and back, so training keeps its memory."""
    is_on_cpu = device_of(reference, device).type == "cpu"
    if not isinstance(reference, nn.Module) or not is_on_cpu or device.type == "cpu":
        yield
    else:
        try:
            with torch.inference_mode(False):
                reference.to(device)
            yield
        finally:
            with torch.inference_mode(False):
                reference.cpu()
