"""The model that another is compared with."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ..forward.models import LogitsFn, Model, device_of, evaluating
from .scorer import LogitsOf, model_logits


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
