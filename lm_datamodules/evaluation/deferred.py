"""Logits that are never built whole, unless something needs them so.

`DeferredLogits` stands in for a linear head's output and notes what the model goes on to do with
it. Arithmetic that treats every logit alike, such as scaling and soft-capping, is replayed on each
tile. Anything else gets the real logits, so no behaviour of the model is guessed or left out.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..loading.batches import IGNORED

# Positions by token ids. A CPU's tile stays in its cache, and a GPU's hides the kernel launches.
_CPU_TILE = (1024, 512)
_ACCELERATOR_TILE = (2048, 16384)

_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "tanh", "sigmoid", "clamp")
_CASTS = ("to", "float", "double", "half", "bfloat16", "contiguous", "clone")
_ELEMENTWISE = {
    getattr(owner, name)
    for owner in (torch, Tensor)
    for stem in _ARITHMETIC + _CASTS
    for name in (stem, f"{stem}_", f"__{stem}__", f"__i{stem}__")
    if callable(getattr(owner, name, None))
} | {Tensor.__rmul__, Tensor.__radd__}
_METADATA = {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad")
} | {Tensor.size, Tensor.dim, Tensor.is_floating_point, torch.is_floating_point}


def tile_shape(device: torch.device) -> tuple[int, int]:
    return _CPU_TILE if device.type == "cpu" else _ACCELERATOR_TILE


@dataclass(frozen=True)
class Projection:
    """A linear layer's operands, and the elementwise steps that follow it."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()

    def logits(self, hidden: Tensor, ids: slice = slice(None)) -> Tensor:
        """The logits of these token ids, at the precision that the model had."""
        bias = None if self.bias is None else self.bias[ids]
        with torch.autocast(hidden.device.type, enabled=False):
            logits = torch.nn.functional.linear(hidden, self.weight[ids], bias)
            for step in self.steps:
                logits = step(logits)
        return logits

    def losses(self, targets: Tensor) -> Tensor:
        """The loss of each target in `[rows, positions]`, and 0 where it is ignored."""
        positions, ids = tile_shape(self.hidden.device)
        losses = torch.zeros_like(targets, dtype=self._loss_dtype())
        # No tile spans two windows, so the batch size cannot change how sums are rounded.
        for hidden, wanted, row in zip(self.hidden, targets, losses, strict=True):
            for scored in (wanted != IGNORED).nonzero()[:, 0].split(positions):
                if len(scored):
                    row[scored] = self._online_losses(hidden[scored], wanted[scored], ids)
        return losses

    def _loss_dtype(self) -> torch.dtype:
        return torch.promote_types(self.logits(self.hidden[:0], slice(1)).dtype, torch.float32)

    def _online_losses(self, hidden: Tensor, targets: Tensor, width: int) -> Tensor:
        dtype = self._loss_dtype()
        peaks, sums, candidates = [], [], []
        columns = (targets % width)[:, None]
        for start in range(0, len(self.weight), width):
            tile = self.logits(hidden, slice(start, start + width)).to(dtype)
            candidates.append(tile.gather(1, columns.clamp(max=tile.shape[1] - 1)))
            # A bias may set a whole tile to -inf.
            peaks.append(tile.amax(1, keepdim=True).clamp_(min=torch.finfo(dtype).min))
            sums.append(tile.sub_(peaks[-1]).exp_().sum(1, keepdim=True))
        chosen = torch.cat(candidates, 1).gather(1, (targets // width)[:, None])
        tile_peaks = torch.cat(peaks, 1)
        peak = tile_peaks.amax(1, keepdim=True)
        total = (torch.cat(sums, 1) * (tile_peaks - peak).exp()).sum(1, keepdim=True)
        return (peak - chosen + total.log())[:, 0]


class DeferredLogits(Tensor):
    """A tensor with no storage. `whole` is None until something has needed its values."""

    projection: Projection
    whole: Tensor | None

    @staticmethod
    def __new__(cls: type[Self], projection: Projection, dtype: torch.dtype) -> Self:  # type: ignore[misc]
        shape = (*projection.hidden.shape[:-1], len(projection.weight))
        self = Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=projection.hidden.device
        )
        self.projection, self.whole = projection, None
        return self

    def built(self) -> Tensor:
        """The real logits. They are kept, so that a change in place lasts."""
        if self.whole is None:
            self.whole = self.projection.logits(self.projection.hidden)
        return self.whole

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Iterable[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if (
            func in _ELEMENTWISE
            and args
            and isinstance(args[0], cls)
            and args[0].whole is None
            and all(map(_is_scalar, [*args[1:], *kwargs.values()]))
            and (deferred := args[0]._followed_by(func, args[1:], kwargs)) is not None
        ):
            return deferred
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Iterable[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls.built, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _followed_by(self, func: Any, args: Any, kwargs: Any) -> Self | None:
        # A learned scale may be freed or changed before the step is replayed.
        args, kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))

        def step(logits: Tensor) -> Any:
            return func(logits, *args, **kwargs)

        before = torch.empty((0,) * self.ndim, dtype=self.dtype, device=self.device)
        after = step(before)
        if after.device != self.device:
            return None
        projection = replace(self.projection, steps=(*self.projection.steps, step))
        if after is not before:
            return type(self)(projection, after.dtype)
        self.projection = projection
        return self


def _is_scalar(value: object) -> bool:
    if isinstance(value, Tensor):
        return type(value) in (Tensor, torch.nn.Parameter) and value.ndim == 0
    return isinstance(value, int | float | torch.dtype | torch.device | None)
