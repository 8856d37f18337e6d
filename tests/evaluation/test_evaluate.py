import json
import math
import random
import re
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import BertConfig, BertForMaskedLM, BertModel

from lm_datamodules import CausalLM, Slice, evaluate_perplexity, load_slice
from lm_datamodules.errors import UserError

from support import digest

pytestmark = pytest.mark.usefixtures("hub", "warm_cache")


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
    result = evaluate(NeedsMore(network), logits_fn=lambda m, ids: m(ids, 1))
    assert result.perplexity == pytest.approx(wanted, rel=1e-6)


def test_a_model_that_knows_the_next_integer_has_perplexity_1():
    from peft import LoraConfig, get_peft_model

    model = nn.Sequential(nn.Embedding(257, 257), nn.Linear(257, 257, bias=False))
    model[0].weight.data = torch.eye(257)
    model[1].weight.data = 30 * torch.eye(257).roll(1, dims=0)
    counting = Slice("counting", text=bytes(range(33, 127)).decode())

    def perplexity(model):
        return evaluate_perplexity(model, "byte", counting, 16)["counting"].perplexity

    scores = [perplexity(model), perplexity(torch.compile(model, backend="eager"))]
    scores.append(perplexity(get_peft_model(model, LoraConfig(target_modules=["1"]))))
    assert scores == pytest.approx([1, 1, 1])


def test_a_table_built_while_scoring_can_be_trained_with():
    class Lazy(nn.Embedding):
        table = None

        def forward(self, ids):
            if self.table is None:
                self.table = torch.full((257,), 2.0)
            return super().forward(ids) * self.table

    model = Lazy(257, 257)
    with torch.inference_mode():
        evaluate(model, seq_len=32)
    model(torch.tensor([[5]])).sum().backward()
    assert model.weight.grad[5].tolist() == [2] * 257


def test_both_paths_match_float64_on_a_large_vocabulary():
    # One likely token and a long tail, which a running sum in fp32 loses.
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(257, 4), nn.Linear(4, 50_000))
    model[1].bias.data[0] = 18
    rows = load_slice("wikitext", "byte", 32)[:5]
    wanted = cross_entropy(model(rows)[:, :-1].flatten(0, 1).double(), rows[:, 1:].flatten()).exp()
    tiled = evaluate(model, seq_len=32).perplexity
    plain = evaluate(model, seq_len=32, logits_fn=lambda m, ids: m(ids)).perplexity
    assert tiled == pytest.approx(wanted.item(), rel=1e-6)
    assert plain == pytest.approx(tiled, rel=1e-6)


def test_hidden_states_in_a_tuple_are_not_taken_for_logits():
    class HiddenFirst(nn.Sequential):
        def forward(self, ids):
            return self[0](ids), super().forward(ids)

    layers = nn.Embedding(257, 300), nn.Linear(300, 257)
    wanted = evaluate(nn.Sequential(*layers), seq_len=32).loss
    assert evaluate(HiddenFirst(*layers), seq_len=32).loss == pytest.approx(wanted, rel=1e-6)


def test_an_encoder_beside_the_language_model_is_not_taken_for_it():
    encoder = BertModel(BertConfig(hidden_size=12, num_hidden_layers=0, vocab_size=9))
    model = KeywordsOnly(None)
    model.encoder, model.network = encoder, tiny()
    assert evaluate(model) == evaluate(tiny())


def test_a_function_with_dropout_on_is_refused():
    network = tiny().train()
    with pytest.raises(UserError, match="dropout is on"):
        evaluate(lambda ids: network(ids), seq_len=32)
    drawing = evaluate(lambda ids: network.eval()(ids).logits + 0 * torch.rand(()), seq_len=32)
    assert drawing.loss == pytest.approx(evaluate(network, seq_len=32).loss)


def test_a_peft_model_scores_as_its_merged_weights():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, fan_in_fan_out=True)
    model = peft.get_peft_model(tiny(), config)
    adapted = evaluate(model).loss
    assert adapted != pytest.approx(evaluate(tiny()).loss, rel=1e-4)
    assert adapted == pytest.approx(evaluate(model.merge_and_unload()).loss, rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_finite_and_close(dtype):
    result = evaluate(tiny().to(dtype))
    assert math.isfinite(result.perplexity)
    assert math.isfinite(result.loss_stderr)
    assert result.loss == pytest.approx(evaluate(tiny()).loss, rel=0.02)


def test_results_print_safely_and_save_as_json(tmp_path):
    slices = ["harness-wikitext", Slice("odd\x1b[2J", text="ab" * 200)]
    results = evaluate_perplexity(tiny(), "byte", slices, max_windows=1, batch_size=64)
    header, harness, odd = (re.split("  +", line) for line in str(results).splitlines())
    row = dict(zip(header, harness, strict=True))
    assert row["bits_per_byte"] == f"{results['harness-wikitext'].bits_per_byte:.4f}"
    assert odd[0] == "odd\\x1b[2J"
    assert odd[header.index("word_perplexity")] == "-"
    results.save(tmp_path / "new" / "scores.json")
    saved = json.loads((tmp_path / "new" / "scores.json").read_text())
    assert saved == {name: asdict(result) for name, result in results.items()}
    assert len(saved["harness-wikitext"]["revision"]) == 40


def test_a_diverged_model_saves_as_valid_json():
    def diverged(ids):
        return torch.full((*ids.shape, 257), math.nan)

    results = evaluate_perplexity(diverged, "byte", Slice("own", text="abcd"), 4)
    assert json.loads(results.to_json())["own"]["perplexity"] is None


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
        (tiny(), {"stride": 33}, "would skip text"),
        (tiny(), {"slices": "gptq-c4", "stride": 8}, "takes no stride"),
        (tiny(), {"slices": ["c4", "c4"]}, '"c4" 2 times'),
        (tiny(), {"slices": {"name": "own", "file": "a.txt"}}, 'Pass one of .*"path"'),
        (tiny(), {"slices": {"name": "c4", "text": "a"}}, "standard slice"),
        (tiny(), {"slices": {"name": "own", "text": "a", "path": "b"}}, "more than one source"),
        (tiny(), {"slices": Slice("own", split="val")}, "no DataModule"),
        (tiny(), {"slices": {"name": "own", "text": {"key": "a"}}}, "text= is a dict"),
        (tiny(), {"slices": {"name": "own", "text": Path("a.txt")}}, "path= for a file"),
        (lambda ids: torch.zeros(*ids.shape, 50), {}, "logits for only 50 ids"),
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
