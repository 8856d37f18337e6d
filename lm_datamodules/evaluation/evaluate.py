"""Perplexity with no Trainer."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from lightning.pytorch import LightningModule

from ..cache import cache_root
from ..errors import UserError
from ..lightning_internals import trainer_of
from ..model.models import LogitsFn, Model, device_of, evaluating
from ..tokenization import TokenizerLike, load_tokenizer
from .c4 import has_c4
from .evaluation import Evaluation
from .provenance import Provenance, device_name, name_of, precision_of
from .reference import frozen
from .result import PerplexityResults
from .scorer import Share, compared_losses, model_logits, model_losses
from .slices import DEFAULT_SLICES, SliceLike


def evaluate_perplexity(
    model: Model,
    tokenizer: TokenizerLike,
    slices: SliceLike | Sequence[SliceLike] = DEFAULT_SLICES,
    seq_len: int | None = None,
    max_windows: int | None = None,
    *,
    stride: int | None = None,
    batch_size: int = 1,
    start_with_bos: bool = False,
    logits_fn: LogitsFn | None = None,
    device: str | torch.device | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    reference: Model | None = None,
    reference_tokenizer: TokenizerLike | None = None,
    allow_other_tokenizer: bool = False,
) -> PerplexityResults:
    """Score a model in this process, and return a dict of results by slice.

    The model's modes and the random number generators are left as they were.

    Args:
        model: A Transformers model, a LightningModule around one, or any module or function that
            maps token ids to logits: bare, in a tuple or as `.logits`.
        tokenizer: A Hub name, a folder, a `tokenizer.json`, a tokenizer object or "byte".
        slices: What to score: names such as "wikitext", or `Slice`s.
        seq_len: The window length. None is the slice's own, or the model's context if shorter.
        max_windows: Score only each slice's first so many windows (pages, for
            "harness-wikitext").
        stride: Start a window every so many tokens, and score each token once, the tail too.
        batch_size: Windows in each forward pass. It changes the result only by rounding.
        start_with_bos: Start every window with one unscored BOS, for a model that relies on it.
        logits_fn: `logits_fn(model, input_ids)`, for a model that needs more than the ids.
        device: Where the ids go. None is where the model's weights are. The model is not moved.
        cache_dir: Where tokens are kept. None is `$LM_DATAMODULES_CACHE`, else the user's cache.
        reference: A second model to score on the same windows, for `kl`, `top1_agreement` and
            `loss_difference`. It runs on its own device, and `logits_fn` is used for it too.
        reference_tokenizer: The reference's tokenizer, to check that it gives the same ids. None
            is the one saved with the reference, if there is one.
        allow_other_tokenizer: Take a tokenizer that gives a pretrained model's ids other meanings.
    """
    for name, given in {
        "model": model,
        "reference": model if reference is None else reference,
    }.items():
        if not callable(given):
            raise UserError(
                f"{name}={given!r} cannot be called. Pass a loaded model, such as CausalLM(name)."
            )
    if reference is None and reference_tokenizer is not None:
        raise UserError("reference_tokenizer has no use without a reference. Pass reference= too.")
    evaluation = Evaluation(slices, seq_len, max_windows, batch_size, start_with_bos, stride)
    trainer = trainer_of(model) if isinstance(model, LightningModule) else None
    if has_c4(getattr(trainer, "datamodule", None)):
        evaluation = evaluation.held_out_from_c4()
    losses_of = model_losses(model, logits_fn)
    scoring = evaluation.scoring(
        model,
        load_tokenizer(tokenizer),
        cache_root(cache_dir),
        reference=reference,
        reference_tokenizer=None
        if reference_tokenizer is None
        else load_tokenizer(reference_tokenizer),
        allow_other_tokenizer=allow_other_tokenizer,
    )
    device = device_of(model, torch.device("cpu")) if device is None else torch.device(device)
    provenance = Provenance(
        name_of(model),
        None if reference is None else name_of(reference),
        precision_of(model, device),
        device_name(device),
    )
    with evaluating(model, device), ExitStack() as stack:
        if reference is not None:
            reference_of = stack.enter_context(frozen(reference, logits_fn, device))
            losses_of = compared_losses(model_logits(model, logits_fn), reference_of)
        before = _generator_state(device)
        results = scoring.run(losses_of, device, Share(), provenance)
        if not torch.equal(before, _generator_state(device)):
            _refuse_if_random(partial(scoring.run, losses_of, device, Share(), provenance))
    return results


def _refuse_if_random(run: Callable[..., PerplexityResults]) -> None:
    """Some models draw numbers that they do not use."""
    for pair in zip(run(max_batches=1).values(), run(max_batches=1).values(), strict=True):
        first, second = ([one.loss, one.loss_difference or 0] for one in pair)
        if not np.allclose(first, second, rtol=0, atol=1e-6, equal_nan=True):
            raise UserError(
                "The same window scored differently twice, so dropout is on. If you passed a "
                "function, call eval() on the model inside it."
            )


def _generator_state(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    state: torch.Tensor = torch.get_device_module(device).get_rng_state(device)
    return state
