import csv
import json
import weakref
from pathlib import Path

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from lm_datamodules import CausalLM, Slice, TextFilesDM, evaluate_perplexity

from support import quiet_trainer
from support.commands import TINY_LLAMA, refusal, run
from support.tokenizers import small_tokenizer

CONFIG = TINY_LLAMA | {"max_position_embeddings": 32}
ODD = "=1+1|<b>$^$*\x1b"


def save_models(*names):
    tokenizer = small_tokenizer()
    for seed, name in enumerate(names):
        torch.manual_seed(seed)
        CausalLM(CONFIG, vocab_size=len(tokenizer)).model.save_pretrained(name)
        tokenizer.save_pretrained(name)


def command(text_file, *arguments):
    return "perplexity", *arguments, "--text", text_file, "--max_windows=4", "--json=out.json"


def saved():
    return json.loads(Path("out.json").read_text())


def expected(model, tokenizer, text_file, **options):
    text = Slice("text", path=text_file)
    return evaluate_perplexity(model, tokenizer, text, max_windows=4, **options)["text"]


def test_models_against_a_reference_in_every_format(text_file, capsys):
    save_models("a", ODD, "base")
    flags = "--reference=base", "--csv=out.csv", "--markdown=out.md", "--plot=new/out.svg"
    run(*command(text_file, "a", ODD, *flags))
    printed = capsys.readouterr().out.splitlines()
    with open("out.csv", newline="") as file:
        own, *rows = csv.DictReader(file)
    load = AutoModelForCausalLM.from_pretrained
    assert printed.pop(1).startswith(own["model"])
    assert (own["model"], own["kl"]) == ("base (reference)", "")
    assert float(own["loss"]) == pytest.approx(expected(load("base"), "base", text_file).loss)
    for name, row, line in zip(["a", ODD], rows, printed[1:], strict=True):
        right = expected(load(name), name, text_file, reference=load("base"))
        result = saved()[name][str(text_file)]
        assert (result["model"], result["reference"]) == (name, "base")
        for field in ("loss", "kl", "loss_difference", "top1_agreement"):
            assert result[field] == float(row[field]) == getattr(right, field)
        assert float(row["loss_difference_interval_low"]) == right.loss_difference_interval[0]
        assert f"{right.loss_difference:+.6f}" in line
    assert printed[2].startswith(r"=1+1|<b>$^$*\x1b ")
    assert rows[1]["model"] == r"'=1+1|<b>$^$*\x1b"
    assert r"| =1+1\|\<b\>\$^\$\*\\x1b |" in Path("out.md").read_text()
    assert "Position in the window" in Path("new/out.svg").read_text()


def test_several_models_on_several_slices(text_file, capsys):
    save_models("a", "b")
    Path("other.txt").write_text(text_file.read_text()[100:])
    run(
        "perplexity",
        "a",
        "b",
        "--text",
        text_file,
        "other.txt",
        "--max_windows=2",
        "--json=out.json",
    )
    header, *rows = map(str.split, capsys.readouterr().out.splitlines())
    assert header == ["model", str(text_file), "other.txt"]
    assert rows == [
        [name, *(f"{one['perplexity']:.4f}" for one in results.values())]
        for name, results in saved().items()
    ]


def test_a_failure_keeps_the_others_and_one_model_is_held_at_a_time(text_file, capsys, monkeypatch):
    save_models("a", "broken", "b")
    load, loaded, held = AutoModelForCausalLM.from_pretrained, [], []

    def watched(name, **options):
        held.append((sum(model() is not None for model in loaded), Path("out.json").exists()))
        model, report = load(name, **options)
        loaded.append(weakref.ref(model))
        if name == "broken":
            model.model.norm.register_forward_hook(lambda *_: 1 / 0)
        return model, report

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", watched)
    message = refusal(capsys, *command(text_file, "a", "broken", "gone.ckpt", "b"))
    assert "broken was not scored" in message
    assert "gone.ckpt: no such file" in message
    assert list(saved()) == ["a", "b"]
    assert held == [(0, False), (0, True), (0, True)]


def test_groups_get_rows(capsys):
    save_models("a")
    records = [{"text": f"some words of {kind} " * 9, "kind": kind} for kind in ("=x", "news")]
    Path("t.jsonl").write_text("\n".join(map(json.dumps, records)))
    run("perplexity", "a", "--text=t.jsonl", "--group_by=kind", "--csv=out.csv")
    text = Slice("t", path="t.jsonl", group_by="kind")
    groups = evaluate_perplexity(CausalLM("a"), "a", text)["t"].by_group
    with open("out.csv", newline="") as file:
        losses = {row["group"]: float(row["loss"]) for row in csv.DictReader(file)}
    assert (losses["'=x"], losses["news"]) == (groups["=x"].loss, groups["news"].loss)
    assert "news" in capsys.readouterr().out


def test_a_protocol_on_own_text(text_file):
    save_models("a")
    run(*command(text_file, "a", "--protocol=harness-wikitext"))
    text = Slice("t", path=text_file, protocol="harness-wikitext")
    right = evaluate_perplexity(CausalLM("a"), "a", text, max_windows=4)["t"]
    assert saved()[str(text_file)]["digest"] == right.digest


def test_revisions_in_the_hubs_cache(text_file, monkeypatch):
    repo = Path("hub/models--lab--tiny").absolute()
    commits = {"main": "a" * 40, "step1": "b" * 40}
    folders = [str(repo / "snapshots" / commit) for commit in commits.values()]
    save_models(*folders)
    (repo / "refs").mkdir()
    for branch, commit in commits.items():
        (repo / "refs" / branch).write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repo.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    run(*command(text_file, "lab/tiny@main", "lab/tiny@step1"))
    losses = [results[str(text_file)]["loss"] for results in saved().values()]
    assert losses == [expected(CausalLM(folder), folder, text_file).loss for folder in folders]
    assert losses[0] != losses[1]


@pytest.mark.parametrize("kind", ["lora", "pissa", "ia3", "second", "folder", "unloaded"])
def test_a_checkpoint_of_a_peft_model(text_file, kind):
    save_models("base")
    start = "pissa" if kind == "pissa" else True
    config = LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=7, init_lora_weights=start)
    config = IA3Config() if kind == "ia3" else config
    network = get_peft_model(AutoModelForCausalLM.from_pretrained("base").train(), config)
    if kind == "second":
        network.add_adapter("other", LoraConfig(r=3, modules_to_save=["norm"]))
        network.set_adapter("other")
    elif kind == "folder":
        network.save_pretrained("adapter")
        network = "adapter"
    elif kind == "unloaded":
        network = network.merge_and_unload().requires_grad_()
    model = CausalLM(network, lr=0.1)
    trainer = quiet_trainer(max_steps=2, limit_val_batches=0)
    trainer.fit(model, TextFilesDM(text_file, tokenizer="base", seq_len=16))
    trainer.save_checkpoint("model.ckpt")
    right = expected(model, "base", text_file).loss
    assert right != expected(CausalLM("base"), "base", text_file).loss

    run(*command(text_file, "model.ckpt"))
    assert saved()[str(text_file)]["loss"] == pytest.approx(right, abs=1e-6)
    again = CausalLM.load_from_checkpoint("model.ckpt", weights_only=True)
    assert expected(again, "base", text_file).loss == pytest.approx(right, abs=1e-6)
    trained = [{n for n, w in m.named_parameters() if w.requires_grad} for m in (model, again)]
    assert trained[0] == trained[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["a"], "given 2 times"),
        (["--group_by=kind"], "only to --text"),
        (["--reference_dtype=float16"], "only to --reference"),
        (["--plot=a.txt"], "names no format"),
        (["--csv=x", "--json=./x"], "name one file"),
        (["--reference=b", "--reference_device=abacus"], "--reference_device abacus"),
    ],
)
def test_mistakes_come_before_any_model(capsys, flags, message):
    assert message in refusal(capsys, "perplexity", "a", *flags)
