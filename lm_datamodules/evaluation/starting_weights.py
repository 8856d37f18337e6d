"""The weights that a run started from, as its reference."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from ..errors import UserError
from ..lightning_internals import wraps_weights
from ..loading.ranks import tell
from ..model.models import LogitsFn
from .scorer import LogitsOf, model_logits

_CHECKPOINT_KEY = "perplexity_start_digest"
_PASS_A_COPY = "Pass the starting model itself, as in reference=CausalLM(folder)."


class StartingWeights:
    """A module's weights from before training, kept on the CPU.

    A checkpoint gets only their digest. A resumed run has them if its module, as it was built and
    before the checkpoint was loaded into it, has that digest.
    """

    def __init__(self) -> None:
        self._weights: dict[str, Tensor] = {}
        self._owner: LightningModule | None = None
        self._digest: str | None = None
        self._saved_digest: str | None = None
        # Until then there is nothing to compare with: the module may have been trained elsewhere.
        self.has_trained = False

    def before_loading(self, module: LightningModule) -> None:
        """Copy the weights that a checkpoint may be about to replace."""
        self._saved_digest = None
        if module is not self._owner or self._digest is None:
            self._owner, self._digest, self._weights = module, None, _copied(module)
            self.has_trained = False

    def save(self, checkpoint: dict[str, Any]) -> None:
        if self._digest is not None:
            checkpoint[_CHECKPOINT_KEY] = self._digest

    def load(self, checkpoint: dict[str, Any]) -> None:
        self._saved_digest = checkpoint.get(_CHECKPOINT_KEY)

    def settle(self, trainer: Trainer, module: LightningModule) -> None:
        """Once the module is built and loaded, know the start or refuse."""
        live = _tensors(module)
        if wraps_weights(trainer) or any(
            w.requires_grad and not _is_plain(w) for w in live.values()
        ):
            raise UserError(f'reference="start" cannot copy sharded weights. {_PASS_A_COPY}')
        is_loaded = trainer.ckpt_path is not None
        if self._digest is None and not is_loaded:
            self._weights.clear()  # The module's own setup may have built or changed them since.
            self._weights = _copied(module)
        self.has_trained |= is_loaded or trainer.state.fn == "fit"
        if not self.has_trained:
            tell(f'reference="start" has seen no training, so no KL is logged. {_PASS_A_COPY}')
        digest = self._digest or _digest(self._like(live, torch.device("cpu")))
        if is_loaded and digest != self._saved_digest:
            cause = (
                "the model was built with other weights than that run started from. Build it as "
                "that run did, with the same seed, in its __init__. Or:"
                if self._saved_digest
                else "that run did not note its starting weights."
            )
            raise UserError(
                f'reference="start" cannot go on from {trainer.ckpt_path}: {cause} {_PASS_A_COPY}'
            )
        self._digest = digest

    def logits(self, module: LightningModule, logits_fn: LogitsFn | None) -> LogitsOf:
        """The module's own forward, with these weights in place of its own for each call."""
        weights = {f"module.{name}": w for name, w in self._like(_tensors(module)).items()}
        caller = _Caller(module, model_logits(module, logits_fn))

        def logits_of(inputs: Tensor) -> Any:
            with torch.compiler.set_stance("force_eager"):
                return torch.func.functional_call(caller, weights, (inputs,))

        return logits_of

    def _like(
        self, live: dict[str, Tensor], device: torch.device | None = None
    ) -> dict[str, Tensor]:
        return {
            name: weight.to(device or live[name].device, live[name].dtype)
            for name, weight in self._weights.items()
            if name in live
        }


class _Caller(nn.Module):
    def __init__(self, module: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.module, self.forward = module, function


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters, and the buffers that are not mere caches."""
    buffers = {
        name: buffer
        for name, buffer in module.named_buffers()
        for owner, _, own_name in [name.rpartition(".")]
        if own_name not in module.get_submodule(owner)._non_persistent_buffers_set
    }
    return {**dict(module.named_parameters()), **buffers}


def _is_plain(weight: Tensor) -> bool:
    return type(weight) in (Tensor, nn.Parameter) and not weight.is_meta


def _copied(module: nn.Module) -> dict[str, Tensor]:
    """Quantized weights, which are subclasses, are never trained and need no copy."""
    with torch.inference_mode(False):
        plain = ((name, w) for name, w in _tensors(module).items() if _is_plain(w))
        return {name: weight.detach().to("cpu", copy=True) for name, weight in plain}


def _digest(weights: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for weight in weights.values():
        digest.update(weight.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
