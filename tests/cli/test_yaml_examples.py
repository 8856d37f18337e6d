import math
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from lm_datamodules import MixtureDM, Stage

from support.commands import QUIET, logged, run
from support.processes import run_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL_GPT2 = "--model.model.n_layer=1", "--model.model.n_embd=12"


def few_steps(name, *overrides):
    trainer = QUIET | {"max_steps": 2, "accumulate_grad_batches": 1, "val_check_interval": 2}
    Path("few.yaml").write_text(yaml.safe_dump({"trainer": trainer}))
    sizes = "--data.seq_len=16", "--data.batch_size=2", "--data.max_eval_samples=2"
    return "fit", f"--config={EXAMPLES / name}.yaml", "--config=few.yaml", *sizes, *overrides


def assert_starts_untrained(vocab_size):
    assert logged("train/loss") == pytest.approx([math.log(vocab_size)] * 2, rel=0.05)
    (path,) = Path().rglob("*.ckpt")
    model = torch.load(path, weights_only=True)["hyper_parameters"]["model"]
    assert model["vocab_size"] == vocab_size


def test_every_example_has_a_test():
    names = {path.stem for path in EXAMPLES.glob("*.yaml")} - {
        "chat",
        "base_to_chat",
    }  # in tests/chat
    assert all(f"test_{name}" in globals() for name in names)


def test_wikitext(hub, shared):
    windows = "--trainer.callbacks.max_windows=1", "--trainer.callbacks.seq_len=64"
    run(*few_steps("wikitext", *windows, "--trainer.enable_checkpointing=false"))
    _, perplexity = logged("perplexity/wikitext")
    assert 10 < perplexity < 5000


def test_shakespeare(text_file):
    run(*few_steps("shakespeare", f"--data.path={text_file}", *SMALL_GPT2))
    assert_starts_untrained(len(set(text_file.read_text())))


def test_babylm(hub, shared):
    sizes = "num_hidden_layers=1", "hidden_size=16", "intermediate_size=16"
    run(*few_steps("babylm", *(f"--model.model.{size}" for size in sizes)))
    assert_starts_untrained(50257)


def test_token_shards(tmp_path):
    for split in ("train", "val"):
        np.save(tmp_path / f"web_{split}_000.npy", np.arange(50000, 50257, dtype=np.uint16))
    run(*few_steps("token_shards", f"--data.path={tmp_path}", *SMALL_GPT2))
    assert_starts_untrained(50304)


def test_mixture_ddp(hub, shared):
    limit = "--data.sources.stories.max_train_tokens=1e4"
    run_ranks(run, 2, *few_steps("mixture_ddp", limit, *SMALL_GPT2))
    assert_starts_untrained(50257)
    assert len(logged("val/stories/loss") + logged("val/wiki/loss")) == 2


def test_stages():
    config = yaml.safe_load((EXAMPLES / "stages.yaml").read_text())
    data = config["data"]["init_args"]
    for source in data["sources"].values():
        source["init_args"]["path"] = str(EXAMPLES.parent / source["init_args"]["path"])
    for stage in data["stages"]:
        stage["tokens"] = "1k"
    config["trainer"] |= QUIET
    Path("short.yaml").write_text(yaml.safe_dump(config))
    run("fit", "--config=short.yaml", "--trainer.max_steps=2")
    (saved,), (checkpoint,) = Path().rglob("config.yaml"), Path().rglob("*.ckpt")
    loaded = MixtureDM.load_from_checkpoint(checkpoint, weights_only=True)
    assert loaded.stages == tuple(Stage(**stage) for stage in data["stages"])
    assert (loaded.tokens_seen, loaded.total_steps) == (3072, 4)
    run("fit", f"--config={saved}", f"--ckpt_path={checkpoint}", "--trainer.max_steps=-1")
    last = MixtureDM.load_from_checkpoint(max(Path().rglob("*step=4.ckpt")), weights_only=True)
    assert last.tokens_seen == 3072 + 2 * 4096
