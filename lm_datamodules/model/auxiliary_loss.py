"""What a Transformers model adds to its cross-entropy, such as the loss of its routers."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from ..errors import UserError
from ..loading.batches import IGNORED
from .models import Logits, find_transformer


def may_add_a_loss(network: nn.Module) -> bool:
    """No other model is given labels, since a fused loss would then withhold the logits."""
    if (transformer := find_transformer(network)) is None:
        return False
    config = transformer.config.get_text_config()
    author = next(kind for kind in type(transformer).__mro__ if "forward" in vars(kind))
    is_custom = vars(transformer).get("_loss_function", ForCausalLMLoss) is not ForCausalLMLoss
    return (
        is_custom
        or not author.__module__.startswith("transformers.")
        or any(
            getattr(config, name, None) for name in ("output_router_logits", "z_loss_coefficient")
        )
    )


class AuxiliaryLoss:
    """The model works out its own loss, less the cross-entropy that we compute."""

    def __init__(self, targets: Tensor) -> None:
        self._labels = nn.functional.pad(targets[:, :-1], (1, 0), value=IGNORED)
        self.value: Tensor | None = None

    def logits(
        self, network: nn.Module, ids: Tensor, mask: Tensor | None, positions: Tensor | None
    ) -> Tensor:
        transformer, is_replaced = find_transformer(network), False
        own = transformer.loss_function

        def without_entropy(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_replaced
            if is_replaced:
                return own(*args, **kwargs)  # That of another head.
            is_replaced = True
            if own is ForCausalLMLoss or (self._labels == IGNORED).all():
                return torch.zeros((), device=self._labels.device)
            return own(*args, **kwargs) - ForCausalLMLoss(*args, **kwargs)

        call, transformer.loss_function = Logits(network), without_entropy
        try:
            output = call.output(ids, mask, positions, self._labels)
        finally:
            transformer.loss_function = own
        if is_replaced:
            self.value = getattr(output, "loss", None)
        if self.value is None and getattr(output, "aux_loss", None) is not None:
            raise UserError(
                f"CausalLM cannot tell how {type(transformer).__name__} weighs its aux_loss. "
                "Train it in a LightningModule of your own, on self.model(**batch).loss."
            )
        return call.logits_in(output, ids)
