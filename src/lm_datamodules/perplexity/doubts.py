"""Warnings for a score that looks real and is probably not."""

import logging
import math
import os

from huggingface_hub import try_to_load_from_cache

from ..forward.models import Model, embedding_size, find_transformer
from ..loading.ranks import ambient_ranks, tell
from ..reporting import printable
from ..tokenization import Tokenizer, load_tokenizer
from .result import PerplexityResult

_SAMPLE = "The tokenizer's ids for 1,234 ordinary words:\n\n  café, число, 中文 (and so on)."
# A loss above this share of a uniform guess's is called near chance.
_NEAR_CHANCE = 0.75


def saved_at(model: Model) -> str:
    """The Hub name or folder that the model came from, or "" for one made from scratch."""
    return str(getattr(find_transformer(model), "name_or_path", None) or "")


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
    # An alphabet that was taken from a corpus may refuse the sample.
    try:
        differ = given.digest != own.digest and given.encode(_SAMPLE) != own.encode(_SAMPLE)
    except Exception:  # `tokenizers` raises a bare Exception
        differ = True
    if differ:
        _warn(
            f"The tokenizer {given.name} gives other ids than the one saved with {model_name}. "
            "Unless the model was since trained with it, the perplexity means nothing. Pass the "
            "model's own tokenizer."
        )


def check_finite(result: PerplexityResult) -> None:
    """Warn of a loss that is NaN or infinite."""
    if not math.isfinite(result.loss):
        _warn(
            f'The perplexity on "{result.slice}" is {result.perplexity}: the model gave logits '
            "that are not finite. If it runs in float16, which overflows, use bfloat16 or "
            "float32. Otherwise its weights have diverged or are damaged."
        )


def check_above_chance(result: PerplexityResult, vocab_size: int) -> None:
    """Warn of a score such as another model's tokenizer gives."""
    if _NEAR_CHANCE * math.log(vocab_size) < result.loss < math.inf:
        _warn(
            f'The perplexity on "{result.slice}" is {result.perplexity:,.0f}, and a blind guess '
            f"scores {vocab_size:,}. Check that {result.tokenizer} is the model's own tokenizer, "
            "and that its weights are trained."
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
