"""Token losses with the model's head applied in tiles, wherever that gives the same numbers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..errors import UserError
from ..model.losses import precise_losses
from ..model.models import Logits, Model, is_sharded, linear_head
from .deferred import DeferredLogits, Projection

_CHECKED_POSITIONS = 8


class TiledLosses:
    """A `LossFn` whose memory does not grow with window × vocabulary.

    The model's own forward runs, but its head returns `DeferredLogits`. The first call checks that
    against the untouched model. The check takes two short passes whatever it finds, and every
    batch takes one, so the ranks of a sharded model stay in step.
    """

    def __init__(self, model: Model, logits: Logits) -> None:
        self._logits = logits
        self._head = linear_head(model)
        self._is_sharded = is_sharded(model)
        self._is_checked = False

    def __call__(self, inputs: Tensor, targets: Tensor) -> Tensor:
        logits = self.logits(inputs)
        losses = _tiled_losses(logits, targets)
        return whole_losses(logits, targets) if losses is None else losses

    def logits(self, inputs: Tensor) -> Tensor:
        """`DeferredLogits` where they give the same numbers, and otherwise the real ones."""
        if self._head is not None and not self._is_checked:
            self._is_checked = True
            if not self._tiles_agree(self._head, inputs):
                self._head = None
        if self._head is None:
            return self._logits(inputs)
        # Were our head traced by `torch.compile`, training's graphs would change.
        with torch.compiler.set_stance("force_eager"), self._deferring(self._head):
            return self._logits(inputs)

    def _tiles_agree(self, head: nn.Linear, inputs: Tensor) -> bool:
        # Made-up ids are the same on every rank, and so is the verdict.
        positions = torch.arange(min(_CHECKED_POSITIONS, inputs.shape[1]), device=inputs.device)
        ids = positions[None] % head.out_features
        with torch.compiler.set_stance("force_eager"):
            try:
                own = self._logits(ids)
            except (RuntimeError, ValueError, AssertionError):
                return False  # It takes only whole windows. Any other fault will come up again.
            targets = (positions * (own.shape[-1] - 1) // max(len(positions) - 1, 1))[None]
            try:
                with self._deferring(head):
                    deferred = self._logits(ids)
                losses = _tiled_losses(deferred, targets)
            except Exception:
                return False  # The untouched model ran, so it is the stand-in that it cannot take.
        if losses is None:
            return False
        # Another order of addition moves a logit by a few units in its last place.
        precision = max(torch.finfo(dtype).eps for dtype in (own.dtype, _compute_dtype(head)))
        error = 4 * precision * own.nan_to_num(neginf=0).abs().max().item()
        exact = precise_losses(own.cpu().double(), targets.cpu())
        return torch.allclose(losses.cpu().double(), exact, rtol=1e-5, atol=error)

    @contextmanager
    def _deferring(self, head: nn.Linear) -> Iterator[None]:
        def forward(input: Tensor) -> Tensor:
            # Quantized and tensor-parallel weights are subclasses, with arithmetic of their own.
            if not {type(input), type(head.weight)} <= {Tensor, nn.Parameter}:
                return nn.Linear.forward(head, input)
            dtype = _compute_dtype(head)
            # FSDP frees the weights after the forward, and a hook may change them.
            copy = self._is_sharded or bool(head._forward_hooks)
            weight = head.weight.detach().to(dtype, copy=copy)
            bias = None if head.bias is None else head.bias.detach().to(dtype, copy=True)
            return DeferredLogits(Projection(input.to(dtype, copy=True), weight, bias), dtype)

        vars(head)["forward"] = forward
        try:
            yield
        finally:
            del vars(head)["forward"]


def whole_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """The plain path: losses from the logits of a whole batch."""
    check_targets(logits, targets)
    return precise_losses(logits, targets)


def check_targets(logits: Tensor, targets: Tensor, role: str = "model") -> None:
    if (largest := int(targets.max())) >= logits.shape[-1]:
        raise UserError(
            f"The text has the token id {largest:,}, but the {role} gives logits for only "
            f"{logits.shape[-1]:,} ids. Pass the {role}'s own tokenizer."
        )


def _tiled_losses(logits: Tensor, targets: Tensor) -> Tensor | None:
    """None if the logits were built after all, or lack a target, which the plain path reports."""
    if not isinstance(logits, DeferredLogits) or logits.whole is not None:
        return None
    if targets.max() >= logits.shape[-1]:
        return None
    return logits.projection.losses(targets.to(logits.device)).to(targets.device)


def _compute_dtype(head: nn.Linear) -> torch.dtype:
    device, dtype = head.weight.device.type, head.weight.dtype
    is_cast = dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else dtype
