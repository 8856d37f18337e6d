import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from lm_datamodules import CausalLM, MixtureDM, Slice, TextFilesDM, evaluate_perplexity
from lm_datamodules.cli.perplexity import main
from lm_datamodules.errors import UserError

from support import quiet_trainer
from support.commands import TINY_LLAMA
from support.tokenizers import small_tokenizer
from support.training import Recorder

CONFIG = TINY_LLAMA | {"max_position_embeddings": 64}


def score(model, text_file, *flags):
    main([str(model), "--text", str(text_file), "--max_windows=3", "--json=out/a.json", *flags])
    with open("out/a.json") as file:
        return json.load(file)


def reference(model, tokenizer, text_file, **options):
    text = Slice(str(text_file), path=text_file)
    return evaluate_perplexity(model, tokenizer, text, max_windows=3, **options)


def named(model, saved):
    return {name: fields | {"model": model} for name, fields in saved.items()}


def checkpoint_of(model, data):
    trainer = quiet_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(model, data)
    trainer.save_checkpoint("model.ckpt")
    return "model.ckpt"


@pytest.fixture
def folder(tmp_path):
    tokenizer = small_tokenizer()
    CausalLM(CONFIG, vocab_size=len(tokenizer)).model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_a_folder_with_every_option(folder, text_file, capsys):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    options = {"seq_len": 32, "stride": 8, "batch_size": 2}
    expected = reference(model, folder, text_file, start_with_bos=True, **options)
    flags = [f"--{name}={value}" for name, value in options.items()]
    saved = score(folder, text_file, "--start_with_bos", "--dtype=bfloat16", "--device=cpu", *flags)
    assert saved == json.loads(expected.to_json())
    assert capsys.readouterr().out == f"{expected}\n"


@pytest.mark.parametrize("kind", ["byte", "char", "object", "mixture"])
def test_a_checkpoint_brings_its_datamodules_tokenizer(text_file, kind):
    tokenizer = {"object": small_tokenizer(), "mixture": "char"}.get(kind, kind)
    data = TextFilesDM(text_file, tokenizer=tokenizer, seq_len=16)
    data = MixtureDM([data]) if kind == "mixture" else data
    model = CausalLM(CONFIG, vocab_size=data.vocab_size)
    saved = score(checkpoint_of(model, data), text_file)
    expected = json.loads(reference(model, data._tokenizer, text_file).to_json())
    assert saved == named("model.ckpt", expected)


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_checkpoint_of_a_run_with_the_default_tokenizer(is_mixed, text_file, shared):
    data = TextFilesDM(text_file, seq_len=4, batch_size=1)
    data = MixtureDM([data]) if is_mixed else data
    saved = score(checkpoint_of(CausalLM(CONFIG, vocab_size=data.vocab_size), data), text_file)
    assert saved[str(text_file)]["tokenizer"] == "openai-community/gpt2"


def test_a_checkpoint_in_half_precision_with_a_named_tokenizer(folder, text_file):
    model = CausalLM(folder)
    data = TextFilesDM(text_file, tokenizer="byte", seq_len=16, allow_other_tokenizer=True)
    checkpoint = checkpoint_of(model, data)
    model.model.save_pretrained(folder)
    flags = "--dtype=bfloat16", f"--tokenizer={folder}", "--allow_other_tokenizer"
    assert score(checkpoint, text_file, *flags) == named(
        checkpoint, score(folder, text_file, *flags)
    )


def test_a_hub_name_on_a_standard_slice(hub, shared):
    name = "EleutherAI/pythia-14m"
    main([name, "--slices", "wikitext", "--seq_len=64", "--max_windows=1", "--json=a.json"])
    expected = evaluate_perplexity(CausalLM(name), name, "wikitext", 64, 1)
    with open("a.json") as file:
        assert json.load(file) == json.loads(expected.to_json())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--slices", "wikitext", "c5"], "'c5' is not known"),
        (["--batch_size=0"], "batch_size=0"),
        (["--device=abacus"], "--device abacus"),
        (["--json=."], "is a folder"),
        ([], "gone.ckpt: no such file"),
    ],
)
def test_mistakes_are_found_before_the_model_is_looked_at(flags, message):
    with pytest.raises(UserError, match=message):
        main(["gone.ckpt", *flags])


def test_checkpoints_that_do_not_say_enough(text_file, tmp_path):
    data = TextFilesDM(text_file, tokenizer="byte", seq_len=16)
    checkpoint = checkpoint_of(Recorder(len), data)
    with pytest.raises(UserError, match="not from a CausalLM"):
        score(checkpoint, text_file)
    torch.save({"pytorch-lightning_version": "2.6.0"}, checkpoint)
    with pytest.raises(UserError, match="names none.*--tokenizer"):
        score(checkpoint, text_file)
    (tmp_path / "meta.pt").touch()
    with pytest.raises(UserError, match="not a Lightning checkpoint"):
        score(tmp_path, text_file)
