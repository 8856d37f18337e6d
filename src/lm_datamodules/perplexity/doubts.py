"""Warnings for a score that looks real and is probably not."""

import logging
import math
import os
from collections.abc import Sequence

from huggingface_hub import try_to_load_from_cache

from ..errors import UserError
from ..forward.models import Model, embedding_size
from ..loading.ranks import ambient_ranks, tell
from ..reporting import printable
from ..tokenization import Tokenizer, load_tokenizer
from .provenance import saved_at
from .result import PerplexityResult

_SAMPLE = "The tokenizer's ids for 1,234 ordinary words:\n\n  café, число, 中文 (and so on)."
# A loss above this share of a uniform guess's is called near chance.
_NEAR_CHANCE = 0.75


def check_tokenizer(model: Model, tokenizer: Tokenizer) -> None:
    """Compare with the model's own tokenizer, if that is on this machine."""
    name = saved_at(model)
    if not name or name == tokenizer.name or ambient_ranks().rank:
        return
    if (own := _local_tokenizer(name)) is not None:
        compare_tokenizers(tokenizer, own, name)
    elif (size := embedding_size(model) or 0) > 2 * tokenizer.vocab_size:
        # The few ids of a small vocabulary are easy to guess, so the score would look good.
        _warn(
            f"The tokenizer {tokenizer.name} has {tokenizer.vocab_size:,} tokens, but {name} was "
            f"made for {size:,}. Check that it is the model's own tokenizer."
        )


def compare_tokenizers(given: Tokenizer, own: Tokenizer, model_name: str) -> None:
    """Warn if they give other ids for plain text. Added special tokens make no difference."""
    if _differ(given, own):
        _warn(
            f"The tokenizer {given.name} gives other ids than the one saved with {model_name}. "
            "Unless the model was since trained with it, the perplexity means nothing. Pass the "
            "model's own tokenizer."
        )


def check_shared_tokenizer(
    model: Model, reference: Model, given: Tokenizer, stated: Tokenizer | None, ids: list[int]
) -> None:
    """Refuse two models for which `ids`, those of the slices, do not mean the same."""
    name, reference_name = saved_at(model), saved_at(reference)
    if stated is not None:
        owners = {"the reference": stated}
    elif name == reference_name:
        return
    else:
        names = [one for one in (reference_name, name) if one and one != given.name]
        owners = {one: own for one in names if (own := _local_tokenizer(one)) is not None}
        if reference_name in names and reference_name not in owners:
            _warn(
                f"No tokenizer was found with the reference {reference_name}, so it is taken to "
                f"use {given.name}. Pass reference_tokenizer= to have that checked."
            )
    for owner, own in owners.items():
        if _differ(given, own, ids):
            raise UserError(
                f"The tokenizer of {owner} gives other ids than {given.name}, and two models can "
                "be compared token by token only if they share one. Score each with its own "
                "tokenizer and no reference, and compare bits_per_byte."
            )


def _differ(given: Tokenizer, own: Tokenizer, ids: Sequence[int] = ()) -> bool:
    # An alphabet that was taken from a corpus may refuse the sample.
    try:
        return given.digest != own.digest and (
            given.encode(_SAMPLE) != own.encode(_SAMPLE) or given.decode(ids) != own.decode(ids)
        )
    except Exception:  # `tokenizers` raises a bare Exception
        return True


def check_finite(result: PerplexityResult) -> None:
    """Warn of a loss that is NaN or infinite."""
    if not math.isfinite(result.loss):
        _warn(
            f'The perplexity on "{result.slice}" is {result.perplexity}: the model gave logits '
            "that are not finite. If it runs in float16, which overflows, use bfloat16 or "
            "float32. Otherwise its weights have diverged or are damaged."
        )
    elif not math.isfinite((result.kl or 0) + (result.loss_difference or 0)):
        _warn(
            f'On "{result.slice}" the KL is {result.kl} and the loss difference is '
            f"{result.loss_difference}: one of the models gave logits that are not finite. If the "
            "reference runs in float16, which overflows, use bfloat16 or float32."
        )


def check_above_chance(result: PerplexityResult, vocab_size: int) -> None:
    """Warn of a score such as another model's tokenizer gives."""
    if _NEAR_CHANCE * math.log(vocab_size) < result.loss < math.inf:
        _warn(
            f'The perplexity on "{result.slice}" is {result.perplexity:,.0f}, and a blind guess '
            f"scores {vocab_size:,}. Check that {result.tokenizer} is the model's own tokenizer, "
            "and that its weights are trained."
        )


def check_reference_above_chance(result: PerplexityResult, vocab_size: int) -> None:
    """The same for a reference, whose tokenizer may not have been found."""
    loss = result.loss - (result.loss_difference or 0)
    if result.loss <= _NEAR_CHANCE * math.log(vocab_size) < loss < math.inf:
        _warn(
            f'The reference does little better than a blind guess on "{result.slice}". Check that '
            f"{result.tokenizer} is its tokenizer too, and that its weights are trained."
        )


def _local_tokenizer(name: str) -> Tokenizer | None:
    try:
        if os.path.isdir(name):
            return load_tokenizer(name)
        config = try_to_load_from_cache(name, "tokenizer_config.json")
        return load_tokenizer(os.path.dirname(config)) if isinstance(config, str) else None
    except ValueError:
        return None


def _warn(message: str) -> None:
    tell(printable(message), logging.WARNING)
