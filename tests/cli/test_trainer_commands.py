import inspect
import json
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI

import lm_datamodules
from lm_datamodules import BestFit, CausalLM, Packed, Sliding, TextFilesDM
from lm_datamodules.cli.run_config import read_run
from lm_datamodules.loading.options import KEYWORDS

from support import sentences, write_jsonl
from support.commands import TINY, logged, refusal, run, write_config
from support.processes import run_ranks

FIRST_RUN = Path("lightning_logs/version_0")
SAVED = f"--config={FIRST_RUN}/config.yaml"


@pytest.fixture(autouse=True)
def corpus(cache, text_file):
    shutil.copy(text_file, "a.txt")
    write_jsonl(Path("b.jsonl"), sentences(200, seed=1))


def text_files(more="", path="a.txt", tokenizer="byte"):
    arguments = f"path: {path}, tokenizer: {tokenizer}, seq_len: 16, batch_size: 2, {more}"
    return f"{{class_path: TextFilesDM, init_args: {{{arguments}}}}}"


def read(*arguments):
    return read_run(list(arguments), "inspect", "", lambda parser: None)


def checkpoint(version=0):
    (path,) = Path(f"lightning_logs/version_{version}/checkpoints").iterdir()
    return path


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


class Bigram(LightningModule):
    def __init__(self, vocab_size: int | None = None, seed: int = 7, tokenizer: str = "other"):
        super().__init__()
        self.save_hyperparameters()
        self.table = torch.nn.Embedding(vocab_size, vocab_size)

    def training_step(self, batch):
        return self.table(batch["input_ids"]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_the_saved_config_repeats_the_run_and_a_checkpoint_resumes_it():
    no_dropout = TINY | {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    data = text_files("max_train_tokens: 4e3, skip_steps: [[1, 3]]", tokenizer="char")
    config = write_config(data, {"model": no_dropout}, max_steps=4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        run("fit", config, "--seed_everything=5")
    assert [str(w.message) for w in caught if issubclass(w.category, UserWarning)] == []
    run("fit", SAVED, "--trainer.max_steps=2")
    run("fit", SAVED, "--ckpt_path", checkpoint(1))
    assert len(logged("train/loss")) == 4
    assert logged("train/loss", 1) + logged("train/loss", 2) == logged("train/loss")

    data = TextFilesDM.load_from_checkpoint(checkpoint(), weights_only=True)
    model = CausalLM.load_from_checkpoint(checkpoint(), weights_only=True)
    assert model.model.config.vocab_size == data.vocab_size < 50


def test_evaluation_needs_only_the_checkpoint_and_predict_keeps_every_row():
    config = write_config(text_files("max_eval_samples: 7"))
    run("fit", config)
    run("test", config, "--model=null", "--ckpt_path", checkpoint())
    run("predict", SAVED, "--ckpt_path", checkpoint(), "--output=out/rows.jsonl")
    rows = lines_of("out/rows.jsonl")
    assert [row["row"] for row in rows] == list(range(len(read(config).data.test_dataset)))
    assert [np.mean([row["loss"] for row in rows])] == pytest.approx(logged("test/loss", 1))
    assert read("--config=lightning_logs/version_1/test.yaml").ckpt_path == str(checkpoint())


def test_two_ranks_predict_into_one_file():
    prompts = [{"prompt": f"{n} +", "target": str(n)} for n in range(5)]
    data = {"data": prompts, "test_data": prompts, "tokenizer": "byte", "batch_size": 2}
    data = json.dumps({"class_path": "PromptDM", "init_args": data})
    config = write_config(data, {"model": TINY, "max_new_tokens": 2}, devices=2, strategy="ddp")
    run_ranks(run, 2, "predict", config)
    rows = lines_of(FIRST_RUN / "predictions.jsonl")
    assert [row["targets"] for row in rows] == list("01234")
    assert {len(row["generated_ids"]) for row in rows} <= {1, 2}


def test_a_module_of_the_users_gets_the_vocabulary_and_may_share_names_with_the_data():
    run("fit", write_config(text_files("seed: 1"), {"class_path": f"{__name__}.Bigram"}))
    saved = torch.load(checkpoint(), weights_only=True)
    assert saved["hyper_parameters"]["vocab_size"] == read(SAVED).data.vocab_size
    assert (saved["hyper_parameters"]["seed"], saved["datamodule_hyper_parameters"]["seed"]) == (
        7,
        1,
    )


def test_values_as_people_type_them():
    more = """max_train_tokens: 1e9, max_eval_tokens: 1_000_000, split: 0.9-0.1,
      skip_steps: [[1, 3]], chunking: {class_path: Sliding, init_args: {stride: 4}},
      eval_chunking: BestFit"""
    config = write_config(text_files(more, path="[a.txt, b.jsonl]"))
    data = read(config).data
    assert (data.max_train_tokens, data.max_eval_tokens) == (10**9, 10**6)
    assert (data.path, data.split, data.skip_steps) == (["a.txt", "b.jsonl"], "0.9-0.1", [(1, 3)])
    assert (data.chunking, data.eval_chunking) == (Sliding(4), BestFit())
    flags = "split=[0.8, 0.1, 0.1]", "path=[b.jsonl]", "max_train_tokens=2.5e3", "chunking=Packed"
    data = read(config, *(f"--data.{f}" for f in flags), "--data.chunking.keep_tail=true").data
    assert (data.split, data.path, data.max_train_tokens) == ([0.8, 0.1, 0.1], ["b.jsonl"], 2500)
    assert data.chunking == Packed(keep_tail=True)


@pytest.mark.parametrize(
    ("sources", "weights", "name"),
    [("[{}, {}]", "[3, 1]", "textfiles_2"), ("{{a: {}, b: {}}}", "{a: 0.75, b: 0.25}", "b")],
)
def test_mixtures(sources, weights, name):
    sources = sources.format(text_files(), text_files(path="b.jsonl"))
    data = f"{{class_path: MixtureDM, init_args: {{sources: {sources}, weights: {weights}}}}}"
    assert_the_saved_config_validates_alike(
        [f"val/{name}/loss"], write_config(data, limit_val_batches=2)
    )


def test_slices():
    other = {"path": "b.jsonl", "tokenizer": "byte"}
    other = {"class_path": "lm_datamodules.TextFilesDM", "init_args": other}
    slices = [
        {"name": "file", "path": ["a.txt"]},
        {"class_path": "lm_datamodules.Slice", "init_args": {"name": "text", "text": "abc " * 20}},
        {"name": "other", "split": "val", "data": other},
    ]
    callback = {"class_path": "PerplexityCallback", "init_args": {"slices": slices}}
    config = write_config(text_files(), callbacks=[callback], limit_val_batches=1)
    keys = ["perplexity/file", "perplexity/text", "perplexity/other"]
    assert_the_saved_config_validates_alike(keys, config, "--trainer.callbacks.max_windows=2")


def assert_the_saved_config_validates_alike(keys, *arguments):
    run("validate", *arguments)
    run("validate", f"--config={FIRST_RUN}/validate.yaml")
    for key in keys:
        (value,) = logged(key)
        assert logged(key, 1) == [value]


@pytest.mark.parametrize("name", [name for name in lm_datamodules.__all__ if name.endswith("DM")])
def test_help_lists_every_keyword(name, capsys):
    with pytest.raises(SystemExit) as exit_:
        run("fit", "--data.help", name)
    assert exit_.value.code == 0
    text = capsys.readouterr().out
    own = inspect.signature(getattr(lm_datamodules, name)).parameters
    for keyword in {*own, *KEYWORDS} - {"options"}:
        assert f".{keyword} " in text


def test_print_config(capsys):
    with pytest.raises(SystemExit):
        run("fit", "--data=WikiTextDM", "--model.model=gpt2", "--print_config")
    text = capsys.readouterr().out
    for keyword in [*KEYWORDS, "warmup_steps"]:
        assert f" {keyword}: " in text
    Path("printed.yaml").write_text(text)
    data = read("--config=printed.yaml", "--data.repo=null").data
    assert (data.name, data.cache_dir, data.repo) == ("wikitext-2-raw-v1", None, None)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config=absent.yaml", "absent.yaml"),
        ("--config=broken.yaml", "broken.yaml"),
        ("--config=empty.yaml", "empty.yaml holds no settings"),
        ("--data=null", "no data"),
        ("--model.lr=-1", "learning rate"),
        ("--trainer.val_check_interval=1000000", "val_check_interval"),
        ("--nonsense=1", "--nonsense"),
        ("--data=WikiDM", "WikiDM"),
        ("--data.seq_length=8", "seq_length"),
        ("--data.seq_len=1", "seq_len=1 is not valid"),
        ("--data.path=\x1b[2Jabsent.txt", "absent.txt"),
        ("--data.chunking.offset=1", "chunking"),
        ("--model.lr=fast", "fast"),
        ("--model.warmup_steps=-1", "warmup_steps=-1 is not valid"),
        ("--model=null", "no model"),
        ("--trainer.strategy=dpp", "dpp"),
        ("--trainer.max_epochs=-5", "max_epochs"),
        ("--ckpt_path=absent.ckpt", "absent.ckpt"),
        ("--ckpt_path=a.txt", "a.txt"),
    ],
)
def test_a_mistake_gives_one_short_message(flag, message, capsys):
    Path("broken.yaml").write_text("data: [unclosed\n")
    Path("empty.yaml").touch()
    text = refusal(capsys, "fit", write_config(text_files()), flag)
    assert message in text
    assert len(text) < 600
    assert "\x1b" not in text


def test_a_checkpoint_of_another_model(capsys):
    run("fit", write_config(text_files()))
    text = refusal(capsys, "test", SAVED, "--ckpt_path", checkpoint(), "--model.model.n_embd=4")
    assert "weights of another model" in text


def test_a_cli_of_the_users(monkeypatch):
    class CLI(LightningCLI):
        def add_arguments_to_parser(self, parser):
            parser.link_arguments("data.vocab_size", "model.vocab_size", apply_on="instantiate")

    monkeypatch.setattr(sys, "argv", ["train.py"])
    CLI(CausalLM, args=["fit", write_config(text_files(tokenizer="char"))])
    cli = CLI(CausalLM, args=["fit", SAVED, f"--ckpt_path={checkpoint()}", "--trainer.max_steps=3"])
    assert cli.model.model.config.vocab_size == cli.datamodule.vocab_size < 50
    assert len(logged("train/loss", 1)) == 1


LIGHT_UNTIL_NEEDED = """
import contextlib, runpy, sys
sys.argv = ["lm-datamodules", "--help"]
with contextlib.suppress(SystemExit):
    runpy.run_module("lm_datamodules", run_name="__main__")
assert not {"torch", "numpy", "lightning", "jsonargparse"} & set(sys.modules)

sys.argv[1:] = "fit --data WikiTextDM --model CausalLM --model.model gpt2 --print_config".split()
runpy.run_module("lm_datamodules", run_name="__main__")
"""


def test_a_fresh_interpreter_stays_light_and_then_knows_the_short_names():
    done = subprocess.run(
        [sys.executable, "-c", LIGHT_UNTIL_NEEDED], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "perplexity" in done.stdout
    assert "class_path: lm_datamodules.WikiTextDM" in done.stdout
