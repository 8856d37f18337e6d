"""A model's losses and divergences, with its head applied in tiles so that no logits are built.

`DeferredLogits` stands in for a linear head's output and notes what the model goes on to do with
it. Arithmetic that treats every logit alike, such as scaling and soft-capping, is replayed on each
tile. Anything else gets the real logits, so no behaviour of the model is guessed or left out.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeGuard

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..errors import UserError
from ..loading.batches import IGNORED
from ..model.losses import in_float64, precise_losses
from ..model.models import Logits, LogitsFn, Model, is_sharded, linear_head, submodules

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


def _tile_shape(device: torch.device) -> tuple[int, int]:
    return _CPU_TILE if device.type == "cpu" else _ACCELERATOR_TILE


def _exp_(tile: Tensor) -> Tensor:
    # On a CPU, PyTorch's `exp2` is so much quicker than its `exp` that it pays for the product.
    return tile.mul_(math.log2(math.e)).exp2_() if tile.is_cpu else tile.exp_()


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
        positions, ids = _tile_shape(device := self.hidden.device)
        losses = torch.zeros_like(targets, dtype=self._loss_dtype(), device=device)
        # No tile spans two windows, so the batch size cannot change how sums are rounded.
        for hidden, wanted, row in zip(self.hidden, targets.to(device), losses, strict=True):
            for scored in (wanted != IGNORED).nonzero()[:, 0].split(positions):
                if len(scored):
                    row[scored] = self._online_losses(hidden[scored], wanted[scored], ids)
        return losses.to(targets.device)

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
            sums.append(_exp_(tile.sub_(peaks[-1])).sum(1, keepdim=True))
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


_CHECKED_POSITIONS = 8


class TiledModel:
    """A model's logits and losses, in memory that does not grow with window × vocabulary.

    The model's own forward runs, but its head returns `DeferredLogits`. The first call checks that
    against the untouched model. The check takes two short passes whatever it finds, and every
    batch takes one, so the ranks of a sharded model stay in step. A `logits_fn` is called once a
    batch, untouched.
    """

    def __init__(self, model: Model, logits_fn: LogitsFn | None = None) -> None:
        self._model, self._logits = model, Logits(model, logits_fn)
        self._head = None if logits_fn else linear_head(model)
        self._is_sharded = is_sharded(model)
        self._is_checked = False

    def losses(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of each target, and 0 where it is ignored."""
        _check_targets(logits := self.logits(inputs), targets)
        if _is_deferred(logits):
            return logits.projection.losses(targets)
        return precise_losses(logits, targets)

    def logits(
        self, inputs: Tensor, sees: Tensor | None = None, positions: Tensor | None = None
    ) -> Tensor:
        """`DeferredLogits` where they give the same numbers, and otherwise the real ones.

        `sees` is `[rows, 1, tokens, tokens]`: whether each token may attend to each other one.
        """
        mask = None
        if sees is not None:
            # Eager attention adds the mask, and other kernels want it in the weights' type.
            weights = (w for part in submodules(self._model) for w in part.parameters(False))
            dtype = next((w.dtype for w in weights if w.is_floating_point()), None)
            mask = torch.zeros_like(sees, dtype=dtype or torch.float32).masked_fill_(
                ~sees, -torch.inf
            )
        if self._head is not None and not self._is_checked:
            self._is_checked = True
            if not self._tiles_agree(self._head, inputs):
                self._head = None
        if self._head is None:
            return self._logits(inputs, mask, positions)
        # Were our head traced by `torch.compile`, training's graphs would change.
        with torch.compiler.set_stance("force_eager"), self._deferring(self._head):
            return self._logits(inputs, mask, positions)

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
                if not _is_deferred(deferred):
                    return False
                losses = deferred.projection.losses(targets)
            except Exception:
                return False  # The untouched model ran, so it is the stand-in that it cannot take.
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


def _check_targets(logits: Tensor, targets: Tensor, role: str = "model") -> None:
    if (largest := int(targets.max())) >= logits.shape[-1]:
        raise UserError(
            f"The text has the token id {largest:,}, but the {role} gives logits for only "
            f"{logits.shape[-1]:,} ids. Pass the {role}'s own tokenizer."
        )


def _is_deferred(logits: Tensor) -> TypeGuard[DeferredLogits]:
    return isinstance(logits, DeferredLogits) and logits.whole is None


def _compute_dtype(head: nn.Linear) -> torch.dtype:
    device, dtype = head.weight.device.type, head.weight.dtype
    is_cast = dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else dtype


# Token ids -> their logits at some positions, which the caller may overwrite.
_Tiles = Callable[[slice], Tensor]


def compare(logits: Tensor, reference: Tensor, targets: Tensor) -> Tensor:
    """`[rows, positions, 4]`: the loss, the reference's, KL(reference ‖ model) and agreement.

    Each loss is over all of that model's ids, as it is with no reference. The other two are over
    the ids that both models have, since the rest is padding.
    """
    _check_targets(logits, targets)
    _check_targets(reference, targets, "reference")
    positions, width = _tile_shape(targets.device)
    found = in_float64(torch.zeros(*targets.shape, 4, device=targets.device))
    with torch.autocast(targets.device.type, enabled=False):
        for row, wanted in enumerate(targets):
            # Two tiles are held at once, so each has half the positions.
            for scored in (wanted != IGNORED).nonzero()[:, 0].split(positions // 2):
                if len(scored):
                    ours, theirs = (
                        _Softmax(_tiles(one, row, scored), one.shape[-1], wanted[scored])
                        for one in (logits, reference)
                    )
                    found[row, scored.to(found.device)] = _compared(ours, theirs, width)
    return found


def losses_at(logits: Tensor, targets: Tensor, places: Tensor) -> Tensor:
    """`[rows, targets, 2]`: each loss, at the target's place, and 1 if it is not the likeliest."""
    _check_targets(logits, targets)
    positions, width = _tile_shape(targets.device)
    found = in_float64(torch.zeros(*targets.shape, 2, device=targets.device))
    with torch.autocast(targets.device.type, enabled=False):
        for scored in (targets != IGNORED).nonzero().split(positions):
            rows, at = scored.T
            tiles = _tiles(logits, rows.to(logits.device), places[rows, at])
            softmax = _Softmax(tiles, logits.shape[-1], wanted := targets[rows, at])
            values = [softmax.losses(0, width), in_float64(softmax.best != wanted)]
            found[rows.to(found.device), at.to(found.device)] = torch.stack(values, 1)
    return found


def _tiles(logits: Tensor, row: int | Tensor, positions: Tensor) -> _Tiles:
    positions = positions.to(logits.device)
    if _is_deferred(logits):
        return partial(logits.projection.logits, logits.projection.hidden[row, positions])
    return lambda ids: logits[row, positions, ids]


class _Softmax:
    """What is kept of one model's tiles: a few numbers for each position and tile."""

    def __init__(self, tiles: _Tiles, size: int, targets: Tensor) -> None:
        self.size, self._tiles, self._targets = size, tiles, targets
        self.best = torch.zeros_like(targets)
        self._highest = self._chosen = torch.full(targets.shape, -torch.inf, device=targets.device)
        self._peaks: list[Tensor] = []
        self._sums: list[Tensor] = []

    def shifted(self, start: int, stop: int) -> Tensor:
        """The next tile, less its peak. The caller hands it on to `exponentiate`."""
        tile = self._tiles(slice(start, stop)).to(self._targets.device)
        tile = tile.to(torch.promote_types(tile.dtype, torch.float32))
        columns = (self._targets - start).clamp_(0, stop - start - 1)
        chosen = tile.gather(1, columns[:, None])[:, 0]
        self._chosen = torch.where(self._targets >= start, chosen, self._chosen)
        # A bias may set a whole tile to -inf.
        peak = tile.amax(1).clamp_(min=torch.finfo(torch.float32).min)
        # argmax is slow, and few positions have a new best id in any one tile.
        higher = (peak > self._highest).nonzero()[:, 0]
        self.best[higher] = tile[higher].argmax(1) + start
        self._highest = torch.maximum(self._highest, peak)
        self._peaks.append(peak)
        return tile.sub_(peak[:, None])

    def exponentiate(self, shifted: Tensor) -> Tensor:
        self._sums.append(_exp_(shifted).sum(1))
        return shifted

    def so_far(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each tile's peak and sum, and the logarithm of the softmax's denominator."""
        peaks, sums = (in_float64(torch.stack(kept, 1)) for kept in (self._peaks, self._sums))
        return peaks, sums, (peaks + sums.log()).logsumexp(1, keepdim=True)

    def losses(self, start: int, width: int) -> Tensor:
        """Take in the ids from `start` on, and give the loss of each target."""
        for first in range(start, self.size, width):
            self.exponentiate(self.shifted(first, min(first + width, self.size)))
        return self.so_far()[2][:, 0] - in_float64(self._chosen)


def _compared(ours: _Softmax, theirs: _Softmax, width: int) -> Tensor:
    shared = min(ours.size, theirs.size)
    gaps = []
    for start in range(0, shared, width):
        own, other = (side.shifted(start, min(start + width, shared)) for side in (ours, theirs))
        gap = other - own
        ours.exponentiate(own)
        # An id that the reference rules out adds 0 × inf. A NaN logit still shows in the sums.
        gaps.append(gap.mul_(theirs.exponentiate(other)).nansum(1))
    (own_peaks, _, own_total), (peaks, sums, total) = ours.so_far(), theirs.so_far()
    offsets = (peaks - total) - (own_peaks - own_total)
    weighted = (peaks - total).exp() * (in_float64(torch.stack(gaps, 1)) + sums * offsets)
    kl = weighted.sum(1).clamp_(min=0)
    agrees = in_float64(ours.best == theirs.best).masked_fill_(kl.isnan(), torch.nan)
    return torch.stack([ours.losses(shared, width), theirs.losses(shared, width), kl, agrees], 1)
