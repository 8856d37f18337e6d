import csv
from datetime import timedelta

import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from lm_datamodules import (
    C4DM,
    CausalLM,
    MixtureDM,
    PerplexityCallback,
    TextFilesDM,
    evaluate_perplexity,
)
from lm_datamodules.errors import UserError

from support import quiet_trainer
from support.commands import refusal
from support.processes import run_ranks
from support.strategies import CpuFSDP

pytestmark = pytest.mark.usefixtures("hub", "warm_cache")
KEY = "perplexity/wikitext"


def tiny(**options):
    torch.manual_seed(0)
    config = {"n_layer": 1, "n_embd": 12, "n_positions": 32, "initializer_range": 0.5}
    return CausalLM({"model_type": "gpt2", **config}, vocab_size=257, **options)


def data(path):
    return TextFilesDM(path, tokenizer="byte", seq_len=16, batch_size=2, max_eval_samples=4)


def callback(max_windows=3, **options):
    return PerplexityCallback(["wikitext"], max_windows=max_windows, **options)


def alone(model, max_windows=3):
    results = evaluate_perplexity(model, "byte", ["wikitext"], max_windows=max_windows)
    return results["wikitext"].perplexity


def steps_run(path, every_n_steps=None, **options):
    """The optimizer step at each window that is scored, with one window to a run."""
    steps = []

    def logits_fn(module, ids):
        steps.append(module.trainer.global_step)
        return module(ids)

    perplexity = callback(1, every_n_steps=every_n_steps, logits_fn=logits_fn)
    options = {"max_epochs": 2, "limit_train_batches": 4, "num_sanity_val_steps": 2, **options}
    quiet_trainer(callbacks=[perplexity], **options).fit(tiny(), datamodule=data(path))
    return steps


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [4, 8]),
        ({"val_check_interval": 2}, [2, 4, 6, 8]),
        ({"check_val_every_n_epoch": 2, "num_sanity_val_steps": 0}, [8]),
        ({"limit_val_batches": 0}, [4, 8]),
        ({"every_n_steps": 3}, [3, 6]),
        ({"every_n_steps": 2, "accumulate_grad_batches": 2}, [2, 4]),
        ({"every_n_steps": 100, "fast_dev_run": True}, [1]),
    ],
)
def test_when_it_runs(options, steps, text_file):
    assert steps_run(text_file, **options) == steps


def test_fast_dev_run_scores_one_batch(text_file):
    perplexity = callback(None, batch_size=2)
    quiet_trainer(fast_dev_run=True, callbacks=[perplexity]).fit(tiny(), datamodule=data(text_file))
    assert perplexity.results["wikitext"].windows == 2


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_it_runs_outside_fit(stage, text_file):
    run = getattr(quiet_trainer(callbacks=[callback()]), stage)
    [logged] = run(tiny(), datamodule=data(text_file), verbose=False)
    assert logged[KEY] == pytest.approx(alone(tiny()), rel=1e-6)


def test_it_uses_the_trainers_precision(text_file):
    trainer = quiet_trainer(callbacks=[callback()], precision="bf16-mixed")
    [logged] = trainer.validate(tiny(), datamodule=data(text_file), verbose=False)
    with torch.autocast("cpu", torch.bfloat16):
        assert logged[KEY] == pytest.approx(alone(tiny()), rel=1e-6)
    assert logged[KEY] != pytest.approx(alone(tiny()), rel=1e-6)


@pytest.mark.parametrize(("every_n_steps", "val_batches"), [(None, 1), (None, 0), (2, 0)])
def test_it_is_monitored_and_logged(every_n_steps, val_batches, text_file, tmp_path):
    best = ModelCheckpoint(tmp_path / "best", monitor=KEY, every_n_train_steps=every_n_steps)
    stop = EarlyStopping(KEY, min_delta=1e9, patience=1)
    logger = CSVLogger(tmp_path)
    trainer = quiet_trainer(
        callbacks=[stop, best, callback(every_n_steps=every_n_steps)],
        enable_checkpointing=True,
        logger=logger,
        max_epochs=5,
        limit_train_batches=2,
        limit_val_batches=val_batches,
    )
    trainer.fit(tiny(lr=0.01), datamodule=data(text_file))
    with open(logger.experiment.metrics_file_path) as file:
        logged = {int(row["step"]): float(row[KEY]) for row in csv.DictReader(file) if row[KEY]}
    assert list(logged) == [0, 1, 3]
    assert logged.pop(0) == pytest.approx(alone(tiny()), rel=1e-6)
    assert best.best_model_score.item() == pytest.approx(min(logged.values()), rel=1e-6)
    saved = CausalLM.load_from_checkpoint(best.best_model_path)
    assert best.best_model_score.item() == pytest.approx(alone(saved), rel=1e-6)


def test_training_with_dropout_is_unchanged(text_file):
    def draw_in_any_mode(*args):
        torch.rand(1)

    def weights(callbacks):
        model = tiny(lr=0.01)
        model.model.transformer.drop.eval()
        model.model.register_forward_pre_hook(draw_in_any_mode)
        quiet_trainer(max_steps=4, callbacks=callbacks).fit(model, datamodule=data(text_file))
        return torch.cat([weight.flatten() for weight in model.parameters()])

    assert torch.equal(weights([callback(every_n_steps=1)]), weights([]))


def test_the_default_is_three_slices(text_file):
    trainer = quiet_trainer(callbacks=[PerplexityCallback(max_windows=1)])
    [logged] = trainer.validate(tiny(), datamodule=data(text_file), verbose=False)
    assert {KEY, "perplexity/c4", "perplexity/pg19"} <= set(logged)


def test_two_callbacks_need_two_keys(text_file):
    with pytest.raises(UserError, match="both log perplexity/wikitext"):
        quiet_trainer(callbacks=[callback(), callback()]).fit(tiny(), datamodule=data(text_file))
    both = [callback(1, prefix="quick", every_n_steps=1), callback()]
    trainer = quiet_trainer(callbacks=both, max_epochs=1, limit_train_batches=2)
    trainer.fit(tiny(lr=0), datamodule=data(text_file))
    assert trainer.callback_metrics["quick/wikitext"].item() == pytest.approx(alone(tiny(), 1))
    assert trainer.callback_metrics[KEY].item() == pytest.approx(alone(tiny()))


def test_slices_from_yaml_score_the_trainers_own_split(text_file):
    parser = LightningArgumentParser()
    parser.add_class_arguments(PerplexityCallback, "scores")
    own = f"{{name: held, split: val}}, {{name: notes, path: {text_file}}}"
    config = parser.parse_string(f"scores: {{seq_len: 16, batch_size: 64, slices: [c4, {own}]}}")
    perplexity = parser.instantiate(config).scores
    whole = TextFilesDM(text_file, tokenizer="byte", seq_len=16)
    quiet_trainer(callbacks=[perplexity]).validate(tiny(), datamodule=whole, verbose=False)
    assert list(perplexity.results) == ["c4", "held", "notes"]
    rows = torch.stack([row["input_ids"] for row in whole.val_dataset])
    wanted = tiny().model.eval()(rows, labels=rows).loss.item()
    assert perplexity.results["held"].loss == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_model_of_c4_is_never_scored_on_its_training_text(is_mixed, capsys):
    data = C4DM(tokenizer="byte", seq_len=16, max_train_tokens=999, max_eval_tokens=999)
    data, model = MixtureDM([data]) if is_mixed else data, tiny()
    trainer = quiet_trainer(callbacks=[PerplexityCallback()], fast_dev_run=True)
    trainer.fit(model, datamodule=data)
    held_out = ["wikitext", "gptq-c4-new", "pg19"]
    logged = [key for key in trainer.callback_metrics if key.startswith("perplexity/")]
    assert logged == [f"perplexity/{name}" for name in held_out]
    assert list(evaluate_perplexity(model, "byte", max_windows=1)) == held_out
    trainer.save_checkpoint("a.ckpt")
    assert "C4's train split" in refusal(capsys, "perplexity", "a.ckpt", "--slices=c4")
    with pytest.raises(UserError, match="C4's train split"):
        quiet_trainer(callbacks=[PerplexityCallback("c4")]).fit(model, datamodule=data)


def fit_on(ranks, strategy, max_windows, path):
    perplexity = callback(max_windows, batch_size=2)
    strategy = CpuFSDP(timeout=timedelta(seconds=30)) if strategy == "fsdp" else strategy
    trainer = quiet_trainer(
        devices=ranks, strategy=strategy, callbacks=[perplexity], max_steps=2, val_check_interval=1
    )
    trainer.fit(tiny(lr=0), datamodule=data(path))
    return trainer.callback_metrics[KEY].item(), perplexity.results["wikitext"].tokens


@pytest.mark.parametrize(
    ("ranks", "strategy", "max_windows"),
    [(1, "ddp", 7), (2, "ddp", 7), (3, "ddp", 7), (3, "ddp", 2), (2, "fsdp", 5)],
)
def test_the_score_is_the_same_on_any_ranks(ranks, strategy, max_windows, text_file):
    wanted = pytest.approx(alone(tiny(), max_windows), rel=1e-6), 31 * max_windows
    assert run_ranks(fit_on, ranks, ranks, strategy, max_windows, text_file) == [wanted] * ranks


class NeverTrains(Callback):
    def on_train_start(self, trainer, module):
        raise AssertionError("training started")


def test_mistakes_are_named_before_training(text_file):
    with pytest.raises(UserError, match='"wikitext"'):
        PerplexityCallback(["wiki"])
    with pytest.raises(UserError, match="every_n_steps=0"):
        callback(every_n_steps=0)
    with pytest.raises(UserError, match="context of 32"):
        quiet_trainer(callbacks=[NeverTrains(), callback(seq_len=64)]).fit(
            tiny(), datamodule=data(text_file)
        )


def test_it_takes_the_tokenizer_of_any_datamodule():
    class Own(LightningDataModule):
        tokenizer = "byte"

        def val_dataloader(self):
            rows = torch.arange(8).view(2, 4)
            return DataLoader([(rows, rows)], batch_size=None)

    trainer = quiet_trainer(callbacks=[callback()])
    [logged] = trainer.validate(tiny(), datamodule=Own(), verbose=False)
    assert logged[KEY] == pytest.approx(alone(tiny()), rel=1e-6)


def test_with_no_datamodule_it_needs_its_own_tokenizer():
    rows = torch.arange(8).view(2, 4)
    loader = DataLoader([(rows, rows)], batch_size=None)
    with pytest.raises(UserError, match="found no tokenizer"):
        quiet_trainer(callbacks=[NeverTrains(), callback()]).fit(tiny(), loader)
    trainer = quiet_trainer(callbacks=[callback(tokenizer="byte")], max_epochs=1)
    trainer.fit(tiny(lr=0), loader)
    assert trainer.callback_metrics[KEY].item() == pytest.approx(alone(tiny()), rel=1e-6)
