"""Three ways to set a perturbed copy against a model. Each gives the difference in loss."""

import copy
from typing import Any

import torch
from torch.nn import functional

from .contenders import Scorer, ours


@torch.no_grad()
def _perturbed(reference: Any) -> Any:
    model, generator = copy.deepcopy(reference), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.mul_(torch.empty_like(weight).normal_(1, 0.01, generator=generator))
    return model


def together(reference: Any, tokenizer: Any) -> Scorer:
    """The public function with `reference=`."""
    from lm_datamodules import evaluate_perplexity

    model = _perturbed(reference)

    def difference(rows: torch.Tensor) -> float:
        results = evaluate_perplexity(
            model, tokenizer, "wikitext", rows.shape[1], len(rows), reference=reference
        )
        return results["wikitext"].loss_difference

    return difference


def apart(reference: Any, tokenizer: Any) -> Scorer:
    """The public function once for each model, which gives no KL and no agreement."""
    model_loss, reference_loss = ours(_perturbed(reference), tokenizer), ours(reference, tokenizer)
    return lambda rows: model_loss(rows) - reference_loss(rows)


def plain_loop(reference: Any, tokenizer: Any) -> Scorer:
    """Whole log-probabilities of one window at a time, with no gradients and no cache."""
    model = _perturbed(reference)

    @torch.no_grad()
    def figures(ids: torch.Tensor) -> tuple[float, float, float]:
        q = model(ids, use_cache=False).logits[0, :-1].log_softmax(-1)
        p = reference(ids, use_cache=False).logits[0, :-1].log_softmax(-1)
        kl = functional.kl_div(q, p, reduction="batchmean", log_target=True)
        agreement = (q.argmax(-1) == p.argmax(-1)).float().mean()
        difference = functional.nll_loss(q, ids[0, 1:]) - functional.nll_loss(p, ids[0, 1:])
        return difference.item(), kl.item(), agreement.item()

    return lambda rows: sum(figures(ids)[0] for ids in rows.split(1)) / len(rows)


COMPARISONS = {"with reference=": together, "scored apart": apart, "plain loop": plain_loop}
