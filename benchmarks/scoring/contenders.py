"""Three ways to the mean loss over the same windows.

Each imports and sets up, then returns the function to time, which takes int64 `[rows, seq_len]`.
"""

from collections.abc import Callable
from typing import Any

import torch

Scorer = Callable[[torch.Tensor], float]


def ours(model: Any, tokenizer: Any) -> Scorer:
    """The public function. Its time includes reading the cached slice and checking the head."""
    from lm_datamodules import evaluate_perplexity

    def mean_loss(rows: torch.Tensor) -> float:
        results = evaluate_perplexity(
            model, tokenizer, "wikitext", seq_len=rows.shape[1], max_windows=len(rows)
        )
        return results["wikitext"].loss

    return mean_loss


def usual_loop(model: Any, tokenizer: Any) -> Scorer:
    """No gradients and no cache, and each window's logits are freed before the next."""

    @torch.no_grad()
    def mean_loss(rows: torch.Tensor) -> float:
        losses = [model(ids, labels=ids, use_cache=False).loss.item() for ids in rows.split(1)]
        return sum(losses) / len(losses)

    return mean_loss


def lm_eval(model: Any, tokenizer: Any) -> Scorer:
    """The method that scores its rolling windows, given token ids so that it tokenizes nothing."""
    from lm_eval.models.huggingface import HFLM

    harness = HFLM(model, tokenizer=tokenizer, batch_size=1)

    def mean_loss(rows: torch.Tensor) -> float:
        requests = [(None, ids[:1], ids[1:]) for ids in rows.tolist()]
        answers = harness._loglikelihood_tokens(requests, disable_tqdm=True)
        return -sum(likelihood for likelihood, _ in answers) / rows[:, 1:].numel()

    return mean_loss


CONTENDERS = {"lm-datamodules": ours, "usual loop": usual_loop, "lm-eval": lm_eval}
