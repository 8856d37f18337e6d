from datetime import timedelta

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint

from lm_datamodules import (
    CausalLM,
    MixtureDM,
    PerplexityCallback,
    Slice,
    TextFilesDM,
    evaluate_perplexity,
)
from lm_datamodules.errors import UserError

from support import quiet_trainer, sentences
from support.commands import TINY, run

NOTES = Slice("notes", text=sentences(20, seed=5))
KEY = "perplexity/notes"


def tiny(lr=0.01):
    torch.manual_seed(0)
    return CausalLM(TINY, vocab_size=257, lr=lr)


def fit(path, *callbacks, **options):
    scores = PerplexityCallback(NOTES, 16, 2, every_n_steps=4)
    trainer = quiet_trainer(callbacks=[*callbacks, scores], **options)
    data = TextFilesDM(path, tokenizer="byte", seq_len=16, batch_size=2, max_eval_samples=2)
    trainer.fit(tiny(), datamodule=data)
    return trainer


@pytest.mark.parametrize(
    ("saving", "options", "steps"),
    [
        ({}, {"limit_val_batches": 0}, [5, 10]),
        ({}, {}, [5, 10]),
        ({}, {"val_check_interval": 3}, [3, 8]),
        ({"every_n_train_steps": 5}, {}, [5, 10]),
        ({"every_n_train_steps": 3}, {"limit_val_batches": 0}, [3, 6, 9]),
        ({"every_n_train_steps": 4}, {"accumulate_grad_batches": 2}, [4]),
    ],
)
def test_a_checkpoint_has_the_score_of_its_weights(saving, options, steps, text_file, tmp_path):
    saver = ModelCheckpoint(tmp_path / "saved", "{step}", monitor=KEY, save_top_k=-1, **saving)
    fit(text_file, saver, enable_checkpointing=True, max_epochs=2, limit_train_batches=5, **options)
    assert [torch.load(path)["global_step"] for path in saver.best_k_models] == steps
    for path, score in saver.best_k_models.items():
        saved = CausalLM.load_from_checkpoint(path)
        again = evaluate_perplexity(saved, "byte", [NOTES], seq_len=16, max_windows=2)
        assert score.item() == pytest.approx(again["notes"].perplexity, rel=1e-6)


@pytest.mark.parametrize(
    ("options", "last"),
    [
        ({"limit_val_batches": 0}, 12),
        ({"limit_val_batches": 0, "limit_train_batches": 3}, 12),
        ({"val_check_interval": 3}, 9),
    ],
)
def test_early_stopping_counts_each_score_once(options, last, text_file):
    stop = EarlyStopping(KEY, min_delta=1e9, patience=2)
    assert fit(text_file, stop, max_steps=30, **options).global_step == last


def test_saving_by_time_cannot_monitor_a_score(text_file):
    saver = ModelCheckpoint(monitor=KEY, train_time_interval=timedelta(hours=1))
    with pytest.raises(UserError, match="every_n_train_steps"):
        fit(text_file, saver, enable_checkpointing=True, max_steps=1)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("every_n_steps", "val_batches"), [(None, 1), (None, 0), (4, 1)])
def test_the_averaged_weights_are_scored_in_either_order(
    order, every_n_steps, val_batches, text_file
):
    def trained(*callbacks):
        limits = {"limit_train_batches": 4, "limit_val_batches": val_batches}
        data = TextFilesDM(text_file, tokenizer="byte", seq_len=16, batch_size=2)
        quiet_trainer(callbacks=[*callbacks], max_epochs=2, **limits).fit(model := tiny(), data)
        return model

    scores = PerplexityCallback(NOTES, 16, 2, every_n_steps=every_n_steps)
    model = trained(*[EMAWeightAveraging(decay=0.8), scores][::order])
    # A fit ends with the averaged weights.
    averaged = trained(EMAWeightAveraging(decay=0.8))
    assert all(map(torch.equal, model.parameters(), averaged.parameters()))
    wanted = evaluate_perplexity(averaged, "byte", NOTES, 16, 2)["notes"].perplexity
    assert model.trainer.callback_metrics[KEY].item() == pytest.approx(wanted, rel=1e-6)


@pytest.mark.parametrize(("max_windows", "each"), [(None, 64), (4, 32)])
def test_a_mixtures_split(max_windows, each, tmp_path):
    texts = {name: ascii(sentences(30, seed))[:64] for seed, name in enumerate("ab")}
    sources = {}
    for name, text in texts.items():
        (path := tmp_path / f"{name}.txt").write_text(text)
        sources[name] = TextFilesDM(path, val_path=path, add_eos=False)
    data = MixtureDM(sources, tokenizer="byte", seq_len=16)
    scores = PerplexityCallback(Slice("held", split="val"), 16, max_windows)
    quiet_trainer(callbacks=[scores]).validate(tiny(), datamodule=data, verbose=False)
    rows = torch.tensor([list(text[:each].encode()) for text in texts.values()]).view(-1, 16)
    wanted = tiny().model.eval()(rows, labels=rows).loss.item()
    assert scores.results["held"].loss == pytest.approx(wanted, rel=1e-6)


@pytest.mark.parametrize("is_copied", [True, False])
def test_check_overlap(is_copied, text_file, recwarn, capsys):
    text = text_file.read_text()[:400] if is_copied else "0123456789" * 40
    scores = PerplexityCallback(Slice("sought", text=text), 16, check_overlap=True)
    data = TextFilesDM(text_file, tokenizer="byte", seq_len=16, split=(1, 0))
    quiet_trainer(callbacks=[scores], fast_dev_run=True).fit(tiny(), datamodule=data)
    warned = [str(one.message) for one in recwarn]
    assert any("Slice sought: 100.00%" in message for message in warned) == is_copied
    run("cache", "--remove", "overlap")
    assert "Removed overlap" in capsys.readouterr().out
