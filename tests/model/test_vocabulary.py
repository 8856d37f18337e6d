"""The tokenizer that belongs to a pretrained model."""

import copy
import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from lm_datamodules import CausalLM, Slice, TextFilesDM, evaluate_perplexity
from lm_datamodules.errors import UserError
from lm_datamodules.model.vocabulary import check_vocabulary, own_tokenizer
from lm_datamodules.tokenization import load_tokenizer

from support import quiet_trainer
from support.commands import run
from support.tokenizers import small_tokenizer


@pytest.fixture
def folder(tmp_path):
    config = AutoConfig.for_model("gpt2", vocab_size=430, n_embd=8, n_layer=1, n_head=1)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    small_tokenizer().save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


def rebuilt(model, data):
    trainer = quiet_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(model, data)
    trainer.save_checkpoint("a.ckpt")
    return CausalLM.load_from_checkpoint("a.ckpt")


def test_the_tokenizer_is_found_through_any_wrapper(folder, text_file):
    peft = pytest.importorskip("peft")
    bare = AutoModelForCausalLM.from_pretrained(folder)
    lora = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    adapted = peft.get_peft_model(copy.deepcopy(bare), lora)
    loaded = rebuilt(CausalLM(folder), TextFilesDM(text_file, tokenizer=folder, seq_len=8))
    for model in (bare, adapted, torch.compile(bare), torch.nn.Sequential(bare), loaded):
        assert own_tokenizer(model) == folder


def test_random_weights_have_no_tokenizer(folder, text_file):
    scratch = CausalLM(AutoConfig.from_pretrained(folder))
    assert own_tokenizer(scratch) is None
    assert own_tokenizer(torch.nn.Embedding(3, 3)) is None
    data = TextFilesDM(text_file, tokenizer="byte", seq_len=8)
    assert own_tokenizer(rebuilt(scratch, data)) is None
    teacher = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    assert own_tokenizer(torch.nn.Sequential(teacher, scratch)) is None


def test_a_vocabulary_that_was_swapped_in_is_the_models_own(folder, text_file):
    data = TextFilesDM(text_file, tokenizer="byte", seq_len=8, allow_other_tokenizer=True)
    model, text = rebuilt(CausalLM(folder), data), Slice(str(text_file), path=text_file)
    wanted = evaluate_perplexity(model, "byte", text, 8, 2)
    run("perplexity", "a.ckpt", f"--text={text_file}", "--seq_len=8", "--max_windows=2", "--json=a")
    assert json.loads(Path("a").read_text())[text.name]["loss"] == wanted[text.name].loss
    with pytest.raises(UserError, match='Pass tokenizer="byte"'):
        evaluate_perplexity(model, folder, text, 8, 2)


def test_the_command_scores_a_checkpoint_with_the_tokenizer_that_its_run_took(folder, text_file):
    model = rebuilt(CausalLM(folder), TextFilesDM(text_file, seq_len=8))
    wanted = evaluate_perplexity(model, folder, Slice("own", path=text_file), 8, 2)["own"]
    run("perplexity", "a.ckpt", f"--text={text_file}", "--seq_len=8", "--max_windows=2", "--json=a")
    assert json.loads(Path("a").read_text())[str(text_file)]["loss"] == wanted.loss


def test_a_model_saved_alone_has_no_tokenizer(folder, tmp_path):
    CausalLM(folder, vocab_size=600).model.save_pretrained(tmp_path / "alone")
    model = CausalLM(tmp_path / "alone")
    assert own_tokenizer(model) is None
    check_vocabulary(model, load_tokenizer(folder))
    with pytest.raises(UserError, match="has 257 tokens, but .* was made for 600"):
        check_vocabulary(model, load_tokenizer("byte"))


def test_added_tokens_are_fine_while_the_embedding_has_room(folder):
    model, extended = CausalLM(folder), small_tokenizer()
    extended.add_special_tokens({"pad_token": "<pad>"})
    check_vocabulary(model, load_tokenizer(extended))
    extended.add_tokens([f"<extra{number}>" for number in range(430)])
    with pytest.raises(UserError, match=r"no row for '<extra\d+>' \(id 430\)"):
        check_vocabulary(model, load_tokenizer(extended), allow_other=True)


def test_two_swapped_ids_are_refused(folder, tmp_path):
    spec = load_tokenizer(folder).spec
    a, b = (f'"{letter}":{load_tokenizer(folder).token_to_id(letter)},' for letter in "~^")
    swapped = spec.replace(a, '"^' + a[2:]).replace(b, '"~' + b[2:])
    (tmp_path / "swapped.json").write_text(swapped, encoding="utf-8")
    tokenizer = load_tokenizer(tmp_path / "swapped.json")
    with pytest.raises(UserError, match="is '~' in .* and '\\^' in .*allow_other_tokenizer=True"):
        check_vocabulary(CausalLM(folder), tokenizer)
    check_vocabulary(CausalLM(folder), tokenizer, allow_other=True)
