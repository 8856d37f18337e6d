import math

import pytest
import torch

from lm_datamodules import TokenPerplexity
from lm_datamodules.errors import UserError

from support import quiet_trainer
from support.processes import run_ranks


def sample():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(5, 7, 11, generator=generator)
    targets = torch.randint(11, (5, 7), generator=generator)
    targets[0], targets[1, 3:] = -100, -100
    return logits, targets


def reference(logits, targets):
    pairs = zip(logits.flatten(0, 1).double(), targets.flatten(), strict=True)
    losses = [-row.log_softmax(0)[target].item() for row, target in pairs if target != -100]
    return math.exp(sum(losses) / len(losses))


@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_it_is_the_token_mean_for_any_batches(batch_size):
    (logits, targets), metric, shifted = sample(), TokenPerplexity(), TokenPerplexity(shift=True)
    for batch in zip(logits.split(batch_size), targets.split(batch_size), strict=True):
        metric(*batch)
        shifted(*batch)
    assert metric.compute() == pytest.approx(reference(logits, targets), rel=1e-6)
    assert shifted.compute() == pytest.approx(reference(logits[:, :-1], targets[:, 1:]), rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_does_not_overflow(dtype):
    metric = TokenPerplexity().to(dtype)
    metric.update(torch.zeros(1, 3, 70_000, dtype=dtype), torch.zeros(1, 3, dtype=torch.int64))
    assert metric.compute().item() == pytest.approx(70_000, rel=1e-5)


def compute_on_two_ranks():
    trainer = quiet_trainer(devices=2, strategy="ddp")
    trainer.strategy.setup_environment()
    metric = TokenPerplexity()
    metric.update(*(values[trainer.global_rank :: 2] for values in sample()))
    return metric.compute().item()


def test_ranks_add_their_sums():
    assert run_ranks(compute_on_two_ranks, 2) == pytest.approx([reference(*sample())] * 2, 1e-6)


def test_mismatched_shapes_are_refused():
    logits, targets = sample()
    with pytest.raises(UserError, match="do not fit"):
        TokenPerplexity().update(logits, targets[:, 1:])
