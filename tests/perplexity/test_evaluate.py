import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, BertConfig, BertForMaskedLM

from lm_datamodules import CausalLM, evaluate_perplexity, load_slice
from lm_datamodules.errors import UserError

from support import digest

pytestmark = pytest.mark.usefixtures("hub")
HUB_MODELS = ["openai-community/gpt2", "EleutherAI/pythia-14m"]


def tiny(vocab_size=257):
    torch.manual_seed(0)
    config = {"n_layer": 1, "n_embd": 12, "n_positions": 32, "initializer_range": 0.5}
    return CausalLM({"model_type": "gpt2", **config}, vocab_size=vocab_size).model


def evaluate(model, **options):
    return evaluate_perplexity(model, "byte", "wikitext", max_windows=5, **options)["wikitext"]


@torch.no_grad()
def losses(network, rows):
    network.eval()
    each = [cross_entropy(network(r[None]).logits[0, :-1], r[1:], reduction="none") for r in rows]
    return torch.cat(each).double()


@pytest.mark.parametrize("name", HUB_MODELS)
def test_wikitext_windows_equal_the_reference(name, expected):
    for seq_len, key in [(1024, 1024), (None, 2048)]:
        rows = load_slice("wikitext", name, seq_len)
        wanted = expected["reference"]["tokens"][name][f"load_slice('wikitext', seq_len={key})"]
        assert rows.dtype == torch.int64
        assert {"shape": list(rows.shape), "digest": digest(rows)} == wanted


@pytest.mark.parametrize("name", HUB_MODELS)
def test_wikitext_perplexity_equals_the_reference(name, expected):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    result = evaluate_perplexity(model, name, ["wikitext"], 1024, 6)["wikitext"]
    wanted = expected["reference"]["perplexity"][name]["wikitext, seq_len=1024, max_windows=6"]
    assert result.perplexity == pytest.approx(wanted["perplexity"], rel=1e-4)
    assert result.tokens == wanted["tokens"]


def test_the_result_matches_a_plain_loop_for_any_batch_size():
    rows = load_slice("wikitext", "byte", 32)[:5]
    each = losses(tiny(), rows)
    for batch_size in (1, 2, 8):
        result = evaluate(tiny(), batch_size=batch_size)
        assert result.perplexity == pytest.approx(each.mean().exp().item(), rel=1e-6)
        assert result.loss_stderr == pytest.approx(each.std().item() / math.sqrt(155), rel=1e-5)
        assert (result.tokens, result.windows, result.seq_len) == (155, 5, 32)
        assert result.digest == digest(rows)


def test_start_with_bos_puts_one_unscored_bos_before_every_window():
    rows = torch.cat([torch.full((5, 1), 256), load_slice("wikitext", "byte", 31)[:5]], dim=1)
    result = evaluate(tiny(), start_with_bos=True)
    assert result.loss == pytest.approx(losses(tiny(), rows).mean().item(), rel=1e-6)
    assert result.digest == digest(rows)


class NoForward(LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network


class KeywordsOnly(NoForward):
    def forward(self, **inputs):
        return self.network(**inputs)


class NeedsMask(NoForward):
    def forward(self, tokens, attention_mask):
        return self.network(tokens, attention_mask=attention_mask)


class NeedsMore(NoForward):
    def forward(self, tokens, temperature):
        return self.network(tokens).logits / temperature


def test_every_kind_of_model_scores_the_same():
    network = tiny()
    wanted = evaluate(network).perplexity
    for model in [
        lambda ids: network(ids).logits,
        lambda ids: (torch.zeros(()), network(ids).logits),
        lambda ids: {"logits": network(ids).logits},
        lambda ids: SimpleNamespace(logits=network(ids).logits),
        NoForward(network),
        KeywordsOnly(network),
        NeedsMask(network),
        CausalLM(network),
        torch.compile(network, backend="eager"),
    ]:
        network.eval()  # A function has no mode for us to set.
        assert evaluate(model, seq_len=32).perplexity == pytest.approx(wanted, rel=1e-6)
    assert evaluate(NeedsMore(network), logits_fn=lambda m, ids: m(ids, 1)).perplexity == wanted


def test_a_peft_model_scores_as_its_merged_weights():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, fan_in_fan_out=True)
    model = peft.get_peft_model(tiny(), config)
    adapted = evaluate(model).loss
    assert adapted != pytest.approx(evaluate(tiny()).loss, rel=1e-4)
    assert adapted == pytest.approx(evaluate(model.merge_and_unload()).loss, rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_close(dtype):
    assert evaluate(tiny().to(dtype)).loss == pytest.approx(evaluate(tiny()).loss, rel=0.02)


def test_modes_and_generators_are_left_as_they_were():
    def draw(*args):
        random.random(), np.random.rand(), torch.rand(1)

    def states():
        return random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()

    network = tiny()
    network.transformer.h[0].eval()
    network.transformer.h[0].mlp.train()
    network.register_forward_pre_hook(draw)
    before = [module.training for module in network.modules()], states()
    evaluate(network)
    assert ([module.training for module in network.modules()], states()) == before


def test_mistakes_are_named():
    bert = BertForMaskedLM(BertConfig(hidden_size=12, num_hidden_layers=1, vocab_size=257))
    for model, options, message in [
        (tiny(), {"seq_len": 33}, "context of 32"),
        (tiny(), {"seq_len": 1}, "at least 2"),
        (tiny(), {"max_windows": 0}, "max_windows=0"),
        (tiny(), {"slices": ["wiki"]}, 'Pass one of .*"wikitext"'),
        (tiny(), {"slices": []}, "slices is empty"),
        (tiny(100), {}, "257 tokens, but the model's embedding has 100"),
        (nn.Embedding(100, 100), {}, "embedding has 100"),
        (nn.Embedding(257, 257), {"slices": "wikitext", "seq_len": 10**7}, "too few for one"),
        (bert, {}, "masked"),
        (NeedsMore(tiny()), {}, "needs temperature.*logits_fn"),
        (lambda ids: torch.zeros(1, 1, 257), {}, "logits for every position"),
        ("gpt2", {}, "Pass a loaded model"),
    ]:
        with pytest.raises(UserError, match=message):
            evaluate_perplexity(model, "byte", **{"slices": "wikitext", **options})
