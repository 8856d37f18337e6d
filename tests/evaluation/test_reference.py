"""A comparison with a reference gives what a plain float64 loop does."""

import copy
import json
import math

import numpy as np
import pytest
import torch
from lightning import LightningModule
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM

from lm_datamodules import PerplexityCallback, Slice, evaluate_perplexity
from lm_datamodules.errors import UserError
from lm_datamodules.evaluation.breakdown import clustered_mean
from lm_datamodules.evaluation.head import DeferredLogits

from support import quiet_trainer, sentences
from support.processes import run_ranks
from support.tokenizers import small_tokenizer

SEQ_LEN, WINDOWS = 16, 7
TEXT = " ".join(sentences(20)).encode("ascii", "ignore").decode()[: SEQ_LEN * WINDOWS]
OWN = Slice("own", text=TEXT)
IDS = torch.tensor(list(TEXT.encode())).view(WINDOWS, SEQ_LEN)


def network(seed=0, vocab_size=1300):
    torch.manual_seed(seed)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}
    config = AutoConfig.for_model("gpt2", vocab_size=vocab_size, **sizes)
    return AutoModelForCausalLM.from_config(config).eval()


def nearby(vocab_size=1300):
    model = network()
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    for weight in model.parameters():
        weight.data += 0.03 * torch.randn_like(weight)
    return model


@torch.no_grad()
def plain(model, reference):
    ours, theirs = (one.eval()(IDS).logits[:, :-1].double() for one in (model, reference))
    losses, others = (
        -one.log_softmax(2).gather(2, IDS[:, 1:, None])[..., 0] for one in (ours, theirs)
    )
    shared = min(ours.shape[2], theirs.shape[2])
    q, p = (one[..., :shared].log_softmax(2) for one in (ours, theirs))
    kl = torch.where(p > -math.inf, p.exp() * (p - q), 0).sum(2)
    differences = (losses - others).mean(1)
    mean, stderr = differences.mean().item(), differences.std().item() / WINDOWS**0.5
    return {
        "loss": losses.mean().item(),
        "kl": kl.mean().item(),
        "kl_median": kl.quantile(0.5).item(),
        "kl_p99": kl.quantile(0.99).item(),
        "kl_max": kl.max().item(),
        "top1_agreement": (p.argmax(2) == q.argmax(2)).double().mean().item(),
        "loss_difference": mean,
        "loss_difference_stderr": stderr,
        # Student's t with 6 degrees of freedom.
        "loss_difference_interval": [mean - 2.446912 * stderr, mean + 2.446912 * stderr],
        "bits_per_byte": losses.mean().item() / math.log(2),
        "loss_by_position": losses.mean(0).tolist(),
    }


def check(result, expected):
    for name, value in expected.items():
        assert getattr(result, name) == pytest.approx(value, abs=1e-5), name


def compared(model, reference, **options):
    return evaluate_perplexity(model, "byte", OWN, SEQ_LEN, reference=reference, **options)


@pytest.mark.parametrize("vocab_size", [1300, 1100, 2100])
def test_it_matches_a_plain_loop_and_builds_no_logits(vocab_size, monkeypatch):
    model, reference = nearby(vocab_size), network().double().train()
    monkeypatch.delattr(DeferredLogits, "built")
    results = compared(model, reference, batch_size=3)
    assert reference.training
    check(results["own"], plain(model, reference))
    assert 0 < results["own"].top1_agreement < 1
    saved = json.loads(results.to_json())["own"]
    assert (saved["precision"], saved["device"], saved["batch_size"]) == ("float32", "cpu", 3)
    assert saved["reference"] == "GPT2LMHeadModel"
    assert "by_window" not in saved


def test_a_reference_that_is_a_function_and_rules_ids_out():
    model, reference = nearby(), network()
    reference.lm_head.bias = nn.Parameter(torch.zeros(1300))
    reference.lm_head.bias.data[400:1100] = -math.inf
    check(compared(model, lambda ids: reference(ids))["own"], plain(model, reference))
    assert compared(reference, model)["own"].kl == math.inf


def test_a_reference_by_name_is_outside_the_models_autocast(tmp_path):
    network().save_pretrained(folder := tmp_path / "base")
    with torch.autocast("cpu", torch.bfloat16):
        result = compared(nearby(), folder, reference_tokenizer="byte")["own"]
    assert (result.reference, result.precision) == (str(folder), "float32, autocast to bfloat16")
    wanted = plain(network(), network())["loss"]
    assert result.loss - result.loss_difference == pytest.approx(wanted, abs=1e-5)


def test_a_model_does_not_differ_from_itself():
    result = compared(network(), network())["own"]
    assert (result.kl_max, result.top1_agreement, result.loss_difference) == (0, 1, 0)


def test_a_reference_that_is_part_of_the_model_is_refused():
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    model = peft.get_peft_model(base := network(), lora).requires_grad_(False)
    for one, other in [(model, base), (base, model), (Learner(model), base), (base, base)]:
        with pytest.raises(UserError, match=r"copy.deepcopy\(base\) before get_peft_model"):
            compared(one, other)
    with pytest.raises(UserError, match="compared with itself"):
        quiet_trainer(callbacks=[callback_for(base)]).validate(Learner(model), DataLoader(IDS))
    check(compared(model, network())["own"], plain(model, network()))


def test_the_start_gives_no_kl_until_there_was_training():
    callback, module = callback_for("start"), Learner(network())
    trainer = quiet_trainer(max_epochs=1, callbacks=[callback])
    assert list(trainer.validate(module, DataLoader(IDS), verbose=False)[0]) == ["perplexity/own"]
    trainer.fit(module, DataLoader(IDS, batch_size=4))
    assert trainer.validate(module, DataLoader(IDS), verbose=False)[0]["perplexity/own/kl"] > 0.01


def test_the_table_shows_the_clustered_intervals():
    result = compared(nearby(), network())["own"]
    assert "{:.4f} to {:.4f}".format(*result.loss_interval) in str(result)
    assert "{:+.6f} to {:+.6f}".format(*result.loss_difference_interval) in str(result)
    assert "stderr" not in str(result)


def test_another_tokenizer_is_refused(tmp_path):
    with pytest.raises(UserError, match="share one"):
        compared(network(), network(), reference_tokenizer=small_tokenizer())
    network().save_pretrained(tmp_path / "other")
    small_tokenizer().save_pretrained(tmp_path / "other")
    with pytest.raises(UserError, match="share one"):
        compared(network(), AutoModelForCausalLM.from_pretrained(tmp_path / "other"))


@pytest.mark.parametrize(("clusters", "longest"), [(3, 1), (40, 1), (12, 4), (40, 8)])
def test_a_95_percent_interval_covers_about_95_percent(clusters, longest):
    rng, covered, naive = np.random.default_rng(0), [], []
    for _ in range(1000):
        owners = np.repeat(np.arange(clusters), rng.integers(1, longest + 1, clusters))
        tokens = rng.normal(size=(len(owners), 32)) + 0.4 * rng.normal(size=(clusters, 1))[owners]
        low, high = clustered_mean(tokens.sum(1), np.full(len(owners), 32), owners).interval
        covered.append(low < 0 < high)
        naive.append(abs(tokens.mean()) < 1.96 * tokens.std() / tokens.size**0.5)
    print(np.mean(covered), np.mean(naive))
    assert 0.93 <= np.mean(covered) <= 0.98
    assert np.mean(naive) < 0.7


class Learner(LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, ids):
        return self.model(ids, labels=ids).loss

    def validation_step(self, ids):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def callback_for(reference, **options):
    return PerplexityCallback(OWN, SEQ_LEN, tokenizer="byte", reference=reference, **options)


def fit(model, reference, epochs=1, ckpt_path=None, **options):
    callback = callback_for(reference, **options)
    trainer = quiet_trainer(max_epochs=epochs, callbacks=[callback])
    trainer.fit(Learner(model), DataLoader(IDS, batch_size=4), ckpt_path=ckpt_path)
    return trainer, callback.results["own"]


def test_a_teacher_is_logged_and_changes_neither_training_nor_the_checkpoint(tmp_path):
    network(1).save_pretrained(tmp_path / "teacher")
    with pytest.raises(UserError, match="was made for 1,300. Pass reference_tokenizer="):
        fit(network(), str(tmp_path / "teacher"))
    trainer, result = fit(model := network(), str(tmp_path / "teacher"), reference_tokenizer="byte")
    check(result, plain(model, network(1)))
    assert trainer.callback_metrics["perplexity/own/kl"].item() == pytest.approx(result.kl)
    trainer.save_checkpoint(tmp_path / "with.ckpt")
    other, _ = fit(alone := network(), None)
    other.save_checkpoint(tmp_path / "none.ckpt")
    assert all(map(torch.equal, model.parameters(), alone.parameters()))
    assert (tmp_path / "with.ckpt").stat().st_size == (tmp_path / "none.ckpt").stat().st_size
    with pytest.raises(UserError, match="shares weights"):
        fit(model, copy.copy(model))


def test_the_start_is_right_after_a_resume_or_refused(tmp_path):
    trainer, result = fit(model := network(), "start")
    check(result, plain(model, network()))
    assert result.kl > 0.01
    fit(alone := network(), None)
    assert all(map(torch.equal, model.parameters(), alone.parameters()))
    trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    _, result = fit(model := network(), "start", 2, path)
    check(result, plain(model, network()))
    with pytest.raises(UserError, match="other weights"):
        fit(network(1), "start", 2, path)


def validated(devices):
    callback = callback_for(network())
    options = {"devices": devices, "strategy": "ddp"} if devices > 1 else {}
    trainer = quiet_trainer(callbacks=[callback], **options)
    trainer.validate(Learner(nearby()), DataLoader(IDS), verbose=False)
    return callback.results["own"]


def test_three_ranks_give_what_one_does():
    first, *others = run_ranks(validated, 3, 3)
    assert others == [first, first]
    check(first, plain(nearby(), network()))
    check(first, {name: getattr(validated(1), name) for name in ("kl", "loss_interval")})
