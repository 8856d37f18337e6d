"""With no option set, the model is trained on what its user meant."""

import logging
from itertools import islice

import numpy as np
import pytest
import torch
import yaml
from lightning import LightningModule
from lightning.pytorch.loggers import CSVLogger
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

from lm_datamodules import (
    CausalLM,
    MixtureDM,
    PerDocument,
    ShakespeareDM,
    Stage,
    TextFilesDM,
    TokenFilesDM,
    WikiTextDM,
)
from lm_datamodules.cli.main import main

from support import quiet_trainer, sentences, write_jsonl
from support.tokenizers import small_tokenizer
from support.training import Recorder, numbered_data, write_numbered


@pytest.fixture
def pretrained(tmp_path):
    """A model's folder, and its tokenizer."""
    tokenizer = small_tokenizer()
    config = GPT2Config(vocab_size=len(tokenizer), n_layer=1, n_embd=8, n_head=1)
    for part in (GPT2LMHeadModel(config), tokenizer):
        part.save_pretrained(tmp_path / "model")
    return str(tmp_path / "model"), tokenizer


class Own(LightningModule):
    def __init__(self, name):
        super().__init__()
        self.model, self.ids = AutoModelForCausalLM.from_pretrained(name), []

    def training_step(self, batch):
        self.ids += batch["input_ids"].tolist()
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def first_row(model, data, **options):
    trainer = quiet_trainer(max_steps=1, limit_val_batches=0, **options)
    trainer.fit(model, data)
    trainer.save_checkpoint("last.ckpt")
    return model.ids[0]


@pytest.mark.parametrize("kind", ["files", "mixture", "shakespeare"])
def test_the_data_takes_the_models_tokenizer(pretrained, text_file, kind):
    name, tokenizer = pretrained
    options = {"seq_len": 16, "shuffle": False, "batch_format": "hf"}
    data = (ShakespeareDM if kind == "shakespeare" else TextFilesDM)(text_file, **options)
    data = MixtureDM([data]) if kind == "mixture" else data
    wanted = tokenizer(text_file.read_text(), add_special_tokens=False)["input_ids"][:16]
    assert first_row(Own(name), data) == wanted
    again = type(data).load_from_checkpoint("last.ckpt", weights_only=True)
    assert again.train_dataset[0]["input_ids"].tolist() == wanted


def test_the_commands_take_it_too(pretrained, text_file, tmp_path, capsys):
    name, tokenizer = pretrained
    data = {"class_path": "TextFilesDM", "init_args": {"path": str(text_file), "seq_len": 8}}
    trainer = {"max_steps": 1, "accelerator": "cpu", "logger": False, "limit_val_batches": 0}
    config = {"model": {"model": name}, "data": data, "trainer": trainer}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    main(["inspect", f"--config={tmp_path}/run.yaml", "--ids", "--rows=1"])
    ids = tokenizer(text_file.read_text(), add_special_tokens=False)["input_ids"][:8]
    assert " ".join(map(str, ids)) in capsys.readouterr().out
    main(["fit", f"--config={tmp_path}/run.yaml", f"--trainer.default_root_dir={tmp_path}"])
    (checkpoint,) = tmp_path.rglob("*.ckpt")
    assert TextFilesDM.load_from_checkpoint(checkpoint).vocab_size == len(tokenizer)
    assert CausalLM.load_from_checkpoint(checkpoint).model.config.vocab_size == len(tokenizer)


def test_pythia_is_trained_on_its_own_ids(shared, hub):
    trainer = quiet_trainer(max_steps=1, limit_val_batches=0)
    data = WikiTextDM(seq_len=128, batch_size=2)
    trainer.fit(CausalLM("EleutherAI/pythia-14m"), datamodule=data)
    assert trainer.callback_metrics["train/loss"] < 7


def test_another_tokenizer_is_refused_unless_it_is_meant(pretrained, text_file, cache):
    options = {"tokenizer": "byte", "seq_len": 4, "shuffle": False}
    with pytest.raises(ValueError, match="not the one that the model was trained with"):
        first_row(Own(pretrained[0]), TextFilesDM(text_file, **options))
    assert not list(cache.glob("tokens/*"))
    data = TextFilesDM(text_file, allow_other_tokenizer=True, **options)
    assert first_row(Own(pretrained[0]), data) == list(text_file.read_bytes()[:4])


def test_an_id_past_the_embedding_is_refused_by_name(pretrained, tmp_path):
    np.save(tmp_path / "ids.npy", np.full(400, 60_000, np.uint16))
    with pytest.raises(ValueError, match=r"ids.npy holds the id 60000.*embedding"):
        first_row(Own(pretrained[0]), TokenFilesDM(tmp_path / "ids.npy", seq_len=4))


def padded_and_packed(folder, **options):
    short = write_jsonl(folder / "short.jsonl", [text[:14] for text in sentences(300, seed=1)])
    sources = {
        "short": TextFilesDM(short, chunking=PerDocument()),
        "long": TextFilesDM(write_jsonl(folder / "long.jsonl", sentences(300))),
    }
    options |= {"tokenizer": "byte", "seq_len": 64, "split": (1, 0), "with_origin": True}
    return MixtureDM(sources, {"short": 0.8, "long": 0.2}, **options)


def tokens_by_source(batch):
    return np.bincount(batch["source_index"], batch["attention_mask"].sum(1), 2)


@pytest.mark.parametrize("stages", [None, [Stage(60 * 512, 512)]])
def test_weights_and_counts_are_of_real_tokens(tmp_path, stages, caplog):
    trained, resume = np.zeros(2), None
    for steps in (25, 60):
        logger = CSVLogger(tmp_path, flush_logs_every_n_steps=1000)
        trainer = quiet_trainer(max_steps=steps, logger=logger, log_every_n_steps=5)
        with caplog.at_level(logging.INFO):
            data = padded_and_packed(tmp_path, stages=stages)
            trainer.fit(model := Recorder(tokens_by_source), data, ckpt_path=resume)
        trainer.save_checkpoint(resume := "last.ckpt")
        trained += sum(tokens for _, tokens in model.seen)
        logged = [trainer.logged_metrics[f"data/{name}/tokens"] for name in ("short", "long")]
        assert logged == trained.tolist()
    assert trained[0] / trained.sum() == pytest.approx(0.8, abs=0.01)
    assert stages or "80.0% of the mixture's tokens, 79% of its targets" in caplog.text


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_restart_takes_a_new_shuffle_and_the_counts_go_on(tmp_path, is_mixed):
    def run(rows, steps, resume=None):
        options = {"batch_size": 10, "on_data_change": "restart"}
        data = numbered_data(write_numbered(tmp_path / f"{rows}.txt", rows), **options)
        data = MixtureDM({"a": data}, on_data_change="restart") if is_mixed else data
        trainer = quiet_trainer(max_steps=steps, logger=CSVLogger(tmp_path), log_every_n_steps=10)
        trainer.fit(model := Recorder(), data, ckpt_path=resume)
        trainer.save_checkpoint(f"{steps}.ckpt")
        return [row for _, rows in model.seen for row in rows], trainer.logged_metrics

    (before, _), (after, logged) = run(2000, 20), run(1999, 40, "20.ckpt")
    assert len(set(before) & set(after)) < 40
    assert logged["data/a/tokens" if is_mixed else "data/tokens_seen"] == 1600
    assert logged["data/a/passes" if is_mixed else "data/passes"] == pytest.approx(0.2, abs=1e-3)
    assert run(1999, 30, "20.ckpt")[0] + run(1999, 40, "30.ckpt")[0] == after


def test_a_source_of_weight_0_stays_out_of_the_validation_loss(tmp_path):
    def validate(weights):
        texts = {"a": sentences(100), "b": [f"{n}" * 9 for n in range(100)]}
        sources = {n: TextFilesDM(write_jsonl(tmp_path / f"{n}.jsonl", texts[n])) for n in weights}
        torch.manual_seed(0)
        config = {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 1}
        data = MixtureDM(sources, weights, tokenizer="byte", seq_len=16)
        results = quiet_trainer().validate(CausalLM(config, vocab_size=257), data, verbose=False)
        return results[0]

    watched = validate({"a": 1, "b": 0})
    assert watched["val/loss"] == validate({"a": 1})["val/loss"] != watched["val/b/loss"]


def test_uneven_steps_that_cannot_be_weighted_are_refused(tmp_path):
    path = write_numbered(tmp_path / "a.txt", 20)
    options = {"batch_size": 2, "stages": [Stage(12, 12)]}
    (step,) = numbered_data(path, **options).iter_steps()
    assert [batch["num_items_in_batch"] for batch in step] == [4.5, 4.5]
    with pytest.raises(ValueError, match="3 rows a step do not divide evenly among 2"):
        next(numbered_data(path, batch_format="xy", **options).iter_steps())
    even = numbered_data(path, batch_size=2, stages=[Stage(16, 16)])
    assert all("num_items_in_batch" not in batch for batch in islice(even.iter_batches(), 2))
