"""Models, tokenizers and results that would give a perplexity that only looks real."""

import json
import math
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from lm_datamodules import CausalLM, PerplexityCallback, Slice, TextFilesDM, evaluate_perplexity
from lm_datamodules.errors import UserError
from lm_datamodules.evaluation.windows import Windows

from support import quiet_trainer, sentences, write_jsonl
from support.commands import refusal, run
from support.tokenizers import small_tokenizer

TEXT = "\n".join(sentences(40))
OWN = Slice("own", text=TEXT)
LAYER = "model.layers.0.mlp.up_proj"


def network(model_type="llama"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 32}
    config = AutoConfig.for_model(
        model_type, vocab_size=430, initializer_range=0.5, **sizes, **heads
    )
    return AutoModelForCausalLM.from_config(config).eval()


def loss(model, tokenizer):
    return evaluate_perplexity(model, tokenizer, OWN, max_windows=2)["own"].loss


def command(model, *flags):
    Path("own.txt").write_text(TEXT, encoding="utf-8")
    return "perplexity", model, "--text=own.txt", "--max_windows=2", "--json=a.json", *flags


def saved_loss():
    return json.loads(Path("a.json").read_text())["own.txt"]["loss"]


def change_weights(file, changes):
    weights = load_file(file) | changes
    save_file({k: v for k, v in weights.items() if v is not None}, file, {"format": "pt"})


def change_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def folder(tmp_path):
    network().save_pretrained(tmp_path / "model")
    small_tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def adapter(folder, tmp_path):
    """Its folder, and the loss of the model that was saved there."""
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config)
    model.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter", loss(model, folder)


@pytest.mark.parametrize("model_type", ["gemma2", "gpt2", "qwen2", "t5", "gpt_neox"])
def test_a_folder_with_no_tokenizer_is_refused(model_type, tmp_path, text_file, capsys):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="empty vocabulary|Could not load tokenizer"):
        TextFilesDM(text_file, tokenizer=tmp_path, seq_len=8).setup()
    assert "--tokenizer" in refusal(capsys, *command(tmp_path))


def test_an_alphabet_of_added_tokens_is_not_taken_for_empty():
    backend = Tokenizer(models.WordLevel({"<unk>": 0}, "<unk>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>")
    tokenizer.add_tokens(["<tool>", "\n\n", "</tool>"])
    with pytest.raises(UserError, match="empty vocabulary"):
        loss(network(), tokenizer)
    tokenizer.add_tokens(list("ACGT"))
    result = evaluate_perplexity(network(), tokenizer, Slice("dna", text="ACGT" * 8))["dna"]
    assert result.tokens == 31


def test_an_adapter_takes_its_base_models_tokenizer_and_weights(adapter, folder):
    path, wanted = adapter
    assert wanted != pytest.approx(loss(network(), folder), rel=1e-3)
    run(*command(path))
    assert saved_loss() == pytest.approx(wanted, rel=1e-6)
    run(*command(path, "--dtype=bfloat16"))
    assert saved_loss() == pytest.approx(wanted, rel=0.02)
    trained = [name for name, weight in CausalLM(path).named_parameters() if weight.requires_grad]
    assert [name.split(".")[-3] for name in trained] == ["lora_A", "lora_B"]


def test_an_adapters_own_tokenizer_comes_first_even_if_damaged(adapter):
    path, _ = adapter
    small_tokenizer("llama3").save_pretrained(path)
    assert loss(network(), path) == loss(network(), small_tokenizer("llama3"))
    (path / "tokenizer.json").write_text("{")
    with pytest.raises(UserError, match="Could not load tokenizer"):
        loss(network(), path)


def test_gaps_in_an_adapter_or_its_base_are_refused(adapter, folder):
    path, _ = adapter
    change_json(path / "adapter_config.json", target_modules=["up_proj", "down_proj"])
    with pytest.raises(UserError, match="adapter .* lacks .*down_proj"):
        CausalLM(path)
    change_weights(folder / "model.safetensors", {f"{LAYER}.weight": None})
    with pytest.raises(UserError, match=f"the base model of .* lacks {LAYER}.weight"):
        CausalLM(path)
    change_json(path / "adapter_config.json", base_model_name_or_path=None)
    with pytest.raises(UserError, match="names no base model"):
        CausalLM(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"weight": None, "qweight": torch.ones(2, 16).int(), "scales": torch.ones(16)},
            f"lacks {LAYER}.weight, which would be left random. It has {LAYER}.qweight",
        ),
        ({"weight_scale": torch.ones(16)}, f"{LAYER}.weight_scale, which its layers would ignore"),
        ({"weight": torch.ones(8, 16)}, f"{LAYER}.weight in another shape"),
    ],
)
def test_weights_that_do_not_fit_are_refused(changes, message, folder, capsys):
    change_weights(folder / "model.safetensors", {f"{LAYER}.{k}": v for k, v in changes.items()})
    assert message in refusal(capsys, *command(folder))
    with pytest.raises(UserError, match=message):
        CausalLM(folder)


def test_a_block_that_the_config_does_not_count_is_refused(folder):
    extra = f"{LAYER.replace('0', '1')}.weight"
    change_weights(folder / "model.safetensors", {extra: torch.ones(16, 16)})
    with pytest.raises(UserError, match=f"{extra}, which its layers would ignore"):
        CausalLM(folder)


def test_another_tasks_head_is_only_mentioned(folder, caplog):
    change_weights(folder / "model.safetensors", {"value_head.weight": torch.ones(1, 16)})
    assert loss(CausalLM(folder), folder) == pytest.approx(loss(network(), folder))
    assert "value_head.weight, which LlamaForCausalLM does not use" in caplog.text


def test_a_truncated_file_is_named(folder, capsys):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    assert f'Could not load model "{folder}"' in refusal(capsys, *command(folder))


@pytest.mark.skipif(find_spec("aqlm") is not None, reason="the back end is installed")
def test_a_missing_back_end_is_named(folder, capsys):
    change_json(folder / "config.json", quantization_config={"quant_method": "aqlm"})
    message = refusal(capsys, *command(folder))
    assert "quantization back end" in message
    assert "aqlm" in message.replace(str(folder), "")


def test_a_tokenizer_unlike_the_saved_one_is_refused(folder, text_file, capsys):
    model, extended = CausalLM(folder), small_tokenizer()
    extended.add_special_tokens({"pad_token": "<pad>"})
    assert loss(model, extended) == loss(model, folder)
    data = TextFilesDM(text_file, tokenizer=folder, seq_len=16)

    def logged(**options):
        scores = PerplexityCallback(OWN, 32, 2, tokenizer="byte", **options)
        quiet_trainer(callbacks=scores, limit_val_batches=1).validate(model, data, verbose=False)
        return scores.results["own"].loss

    for score in (lambda: loss(model, "byte"), logged):
        with pytest.raises(UserError, match="byte is not the one that the model was trained with"):
            score()
    assert "--allow_other_tokenizer" in refusal(capsys, *command(folder, "--tokenizer=byte"))
    wanted = pytest.approx(loss(network(), "byte"))
    run(*command(folder, "--tokenizer=byte", "--allow_other_tokenizer"))
    assert saved_loss() == wanted
    assert logged(allow_other_tokenizer=True) == wanted
    results = evaluate_perplexity(model, "byte", OWN, max_windows=2, allow_other_tokenizer=True)
    assert results["own"].loss == wanted


def test_a_tokenizer_unlike_a_checkpoints_is_refused(folder, text_file, capsys):
    trainer = quiet_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(CausalLM(network()), TextFilesDM(text_file, tokenizer="byte", seq_len=16))
    trainer.save_checkpoint("a.ckpt")
    message = refusal(capsys, *command("a.ckpt", f"--tokenizer={folder}"))
    assert "not the one that a.ckpt was trained with" in message


def test_a_real_model_with_anothers_tokenizer(shared):
    text = Slice("wiki", text=(shared / "files/wiki.test.raw").read_text("utf-8")[:5000])
    model = CausalLM("EleutherAI/pythia-14m")
    assert evaluate_perplexity(model, "EleutherAI/pythia-14m", text, 128, 2)["wiki"].loss < 6
    with pytest.raises(UserError, match='Pass tokenizer="EleutherAI/pythia-14m"'):
        evaluate_perplexity(model, "openai-community/gpt2", text, 128, 2)


def test_nan_is_reported_everywhere(folder, text_file, caplog, capsys):
    broken = {f"{LAYER}.weight": torch.full((16, 16), math.nan)}
    change_weights(folder / "model.safetensors", broken)
    assert math.isnan(loss(CausalLM(folder), folder))
    trainer = quiet_trainer(callbacks=PerplexityCallback(OWN, 16, 1), limit_val_batches=1)
    data = TextFilesDM(text_file, tokenizer=folder, seq_len=16)
    assert math.isnan(trainer.validate(CausalLM(folder), data, verbose=False)[0]["perplexity/own"])
    assert caplog.text.count('The perplexity on "own" is nan') == 2
    assert "no finite perplexity on own.txt" in refusal(capsys, *command(folder))
    assert saved_loss() is None


def test_a_model_that_cannot_take_deferred_logits_is_scored_plainly(folder):
    def insist(head, args, logits):
        if type(logits) is not torch.Tensor:
            raise TypeError("a kernel that reads the storage")

    model = network()
    model.lm_head.register_forward_hook(insist)
    assert loss(model, folder) == pytest.approx(loss(network(), folder), rel=1e-6)


def test_a_window_that_starts_at_a_document_has_one_bos(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["abcde", "fgh", "ijklmnop"])
    options = {"split": (1, 0), "add_bos": True, "add_eos": False}
    data = TextFilesDM(path, tokenizer="byte", seq_len=4, **options)
    model, text = network(), Slice("own", data=data, split="train")
    result = evaluate_perplexity(model, "byte", text, 6, start_with_bos=True)["own"]
    rows = [[256, *b"abcde"], [256, *b"fgh", 256], [256, *b"ijklm"]]
    each = [model(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in map(as_batch, rows)]
    assert result.tokens == 14
    assert result.loss == pytest.approx(sum(each).item() / 14, rel=1e-5)


def as_batch(row):
    return torch.tensor([row])


@given(
    is_bos=st.lists(st.booleans(), min_size=2, max_size=30),
    seq_len=st.integers(2, 8),
    stride=st.integers(0, 8),
)
def test_one_bos_starts_a_window_and_no_text_is_lost(is_bos, seq_len, stride):
    tokens = np.where(is_bos, 0, 1 + np.arange(len(is_bos)))
    stream = tokens.tolist()[is_bos[0] :]
    if stride:
        windows = Windows.sliding(tokens, seq_len, min(stride, seq_len), bos=0)
    else:
        windows = Windows.disjoint(tokens, seq_len, bos=0)
        stream = stream[: len(stream) - len(stream) % (seq_len - 1)]
    scored = []
    for index in range(len(windows)):
        (inputs,), (targets,) = windows.batch(np.array([index]))
        assert inputs[0] == 0 != inputs[1]
        scored += targets[targets != -100].tolist()
    assert windows.counts.sum() == len(scored)
    assert [id_ for id_ in scored if id_] == [id_ for id_ in stream if id_]
