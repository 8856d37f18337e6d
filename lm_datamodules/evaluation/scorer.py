"""The set-up for scoring a model, in a Trainer or with none, on any number of ranks."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from ..cache import cache_root
from ..errors import UserError
from ..lightning_internals import call_in_strategy
from ..loading.batches import IGNORED
from ..model.losses import in_float64
from ..model.models import (
    LogitsFn,
    Model,
    check_model,
    context_length,
    device_of,
    evaluating,
    name_of,
    precision_of,
)
from ..model.vocabulary import check_vocabulary
from ..reporting import progress_bar
from ..tokenization import Tokenizer, TokenizerLike, load_tokenizer
from .head import TiledModel, compare
from .reference import Reference, Teacher
from .windows import Floats, Ints, Windows

# (inputs, targets) -> the loss of each target, and 0 where it is ignored. With a reference, each
# target has the four values of `compare`.
LossFn = Callable[..., Tensor]


@dataclass(frozen=True)
class Share:
    """This process's part of the work. `total` adds a tensor up over the `ranks` parts."""

    rank: int = 0
    ranks: int = 1
    total: Callable[[Tensor], Tensor] = lambda sums: sums

    def batches(
        self, count: int, size: int, description: str | None, unit: str = "window"
    ) -> Iterator[Ints]:
        """This rank's indices among `count`, with a progress bar if there is a `description`.

        A sharded model hangs unless all ranks call it equally often, so all get as many batches,
        and the last may be empty.
        """
        mine = np.arange(self.rank, count, self.ranks)
        with progress_bar(description or "", len(mine), unit) as bar:
            bar.disable = bar.disable or description is None
            for start in range(0, math.ceil(count / self.ranks), size):
                yield (indices := mine[start : start + size])
                bar.update(len(indices))


class Scorer:
    """A model and perhaps its reference, checked against a tokenizer and ready to be scored.

    Args:
        seq_len: The window length that was asked for, if any.
        device: Where the ids go. None is the Trainer's device, or else that of the weights.
        trainer: Its precision, strategy and ranks are used, if the model is in one.

    Attributes:
        networks: The model, and its reference if that is another.
        context: The most positions that both models take, if that is known.
        shows_progress: Whether this process should draw progress bars.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        cache: Path,
        *,
        seq_len: int | None = None,
        logits_fn: LogitsFn | None = None,
        reference: Reference | None = None,
        allow_other_tokenizer: bool = False,
        device: str | torch.device | None = None,
        trainer: Trainer | None = None,
    ) -> None:
        self.model, self.tokenizer, self.cache, self.reference = model, tokenizer, cache, reference
        self._logits_fn, self._trainer = logits_fn, trainer
        check_model(model, seq_len)
        TiledModel(model, logits_fn)  # It refuses a model that it cannot call.
        check_vocabulary(model, tokenizer, allow_other_tokenizer, cache)
        datamodule = getattr(trainer, "datamodule", None)
        limits = [context_length(model) or getattr(datamodule, "seq_len", None)]
        self.networks = [model]
        if isinstance(reference, Teacher):
            self.networks.append(reference.network)
            reference.check(model, tokenizer, seq_len, cache)
            limits.append(context_length(reference.network))
        self.context: int | None = min(filter(None, limits), default=None)
        if trainer is None:
            self.device = (
                torch.device(device)
                if device is not None
                else device_of(model, torch.device("cpu"))
            )
            self.share, self.shows_progress = Share(), True
        else:
            self.device, self.share = trainer.strategy.root_device, _share_of(trainer)
            self.shows_progress = trainer.is_global_zero and bool(trainer.progress_bar_callback)

    def provenance(self) -> dict[str, Any]:
        """What a score is made with, by the names of a result's fields. All ranks give the same."""
        with self._precision():
            precision = precision_of(self.model, self.device)
        kind = self.device.type
        return {
            "model": name_of(self.model),
            "reference": self.reference and self.reference.name,
            "tokenizer": self.tokenizer.name,
            "precision": precision,
            "device": f"cuda ({torch.cuda.get_device_name(self.device)})"
            if kind == "cuda"
            else kind,
            "versions": {
                name: version(name) for name in ("lm-datamodules", "torch", "transformers")
            },
        }

    def call(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Run a function that calls the model, as the Trainer's precision and strategy need."""
        if self._trainer is None:
            return function(*tensors)
        with self._precision():
            return call_in_strategy(self._trainer, function, *tensors)

    @contextmanager
    def running(self, measure: Callable[..., Tensor] | None = None) -> Iterator[LossFn]:
        """The models in eval mode. Their modes and devices, and the RNGs, are then put back.

        `measure(models, inputs, targets, ...)` takes the place of the losses, if it is given.
        """
        tiled, other = TiledModel(self.model, self._logits_fn), None
        first: list[Tensor] = []
        with evaluating(self.model, self.device), ExitStack() as stack:
            if self.reference is not None:
                other = stack.enter_context(self.reference.logits(self.model, self.device))

            def forward(inputs: Tensor, targets: Tensor, *more: Tensor) -> Tensor:
                if measure is not None:
                    return measure([tiled.logits, *filter(None, [other])], inputs, targets, *more)
                if other is None:
                    return tiled.losses(inputs, targets)
                return compare(tiled.logits(inputs), other(inputs), targets)

            def losses_of(*tensors: Tensor) -> Tensor:
                if not first:
                    first.extend(tensors)
                return self.call(forward, *tensors)

            before = _generator_state(self.device)
            yield losses_of
            # A Trainer's module has an eval mode, and its ranks must make the same calls.
            has_drawn = not torch.equal(before, _generator_state(self.device))
            if has_drawn and first and self._trainer is None:
                _refuse_dropout(forward, *first)

    def _precision(self) -> Any:
        return self._trainer.precision_plugin.forward_context() if self._trainer else nullcontext()


def scorer_for(
    model: Model,
    tokenizer: TokenizerLike,
    cache_dir: str | os.PathLike[str] | None,
    reference: str | os.PathLike[str] | Model | None,
    reference_tokenizer: TokenizerLike | None,
    logits_fn: LogitsFn | None,
    **options: Any,
) -> Scorer:
    """The scorer for a call with no Trainer, from the user's arguments."""
    if not callable(model):
        raise UserError(
            f"model={model!r} cannot be called. Pass a loaded model, such as CausalLM(name)."
        )
    teacher = None
    if reference is not None:
        teacher = Teacher(
            reference, reference_tokenizer, "cpu" if callable(reference) else None, logits_fn
        )
    elif reference_tokenizer is not None:
        raise UserError("reference_tokenizer has no use without a reference. Pass reference= too.")
    options |= {"logits_fn": logits_fn, "reference": teacher}
    # A CausalLM knows what `special_tokens=` added in its training.
    added = (getattr(model, "_trained_with", None) or {}).get("added")
    return Scorer(
        model, load_tokenizer(tokenizer, special_tokens=added), cache_root(cache_dir), **options
    )


def score(
    losses_of: LossFn,
    windows: Windows,
    batch_size: int,
    device: torch.device,
    share: Share,
    description: str | None = None,
) -> Floats:
    """`[values, targets]`: what `losses_of` gives for each target, window after window."""
    # A place for each target fixes the order of addition, whatever the batch size and rank count.
    bounds = np.append(0, windows.counts.cumsum())
    values = None
    for indices in share.batches(len(windows), batch_size, description):
        # A rank that has run out repeats the first window, unscored.
        inputs, targets = windows.batch(indices if len(indices) else np.zeros(1, np.int64))
        if not len(indices):
            targets[:] = IGNORED
        batch = (torch.from_numpy(array).to(device) for array in (inputs, targets))
        found = torch.atleast_3d(in_float64(losses_of(*batch)))
        if values is None:
            values = found.new_zeros(found.shape[-1], int(bounds[-1]))
        for index, row, wanted in zip(indices, found, targets, strict=False):
            values[:, bounds[index] : bounds[index + 1]] = row[wanted != IGNORED].T
    assert values is not None, "a slice has at least one window"
    return share.total(values).cpu().numpy()


def _refuse_dropout(losses_of: LossFn, inputs: Tensor, targets: Tensor, *more: Tensor) -> None:
    """Score one batch twice, since some models draw numbers that they do not use."""
    first, second = (
        in_float64(torch.atleast_3d(losses_of(inputs, targets, *more)))[..., :2].sum((0, 1))
        for _ in range(2)
    )
    tolerance = 1e-6 * int((targets != IGNORED).sum())
    if not torch.allclose(first, second, rtol=0, atol=tolerance, equal_nan=True):
        raise UserError(
            "The same window scored differently twice, so dropout is on. If you passed a "
            "function, call eval() on the model inside it."
        )


def _generator_state(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    state: torch.Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


def _share_of(trainer: Trainer) -> Share:
    """Tensor-parallel peers hold one model between them, so they take the same windows."""
    replicas = trainer.distributed_sampler_kwargs or {}
    ranks = replicas.get("num_replicas", 1)
    peers = trainer.world_size // ranks
    return Share(
        replicas.get("rank", 0),
        ranks,
        lambda sums: trainer.strategy.reduce(sums, reduce_op="sum") / peers,
    )
