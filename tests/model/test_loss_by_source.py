import csv
from collections import defaultdict

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger

from lm_datamodules import CausalLM, MixtureDM, PerDocument, PerplexityCallback, Slice, TextFilesDM

from support import quiet_trainer, write_jsonl
from support.commands import TINY
from support.processes import run_ranks


class RowLosses(Callback):
    """Each row alone, through Transformers' own loss. Its text tells its source."""

    def __init__(self):
        self.rows = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        for labels in batch["labels"]:
            row = labels[labels != -100][None]
            loss = module.model(row, labels=row).loss.item()
            self.rows.append((trainer.global_step, chr(row[0, 1]), loss, row.numel() - 1))


def fit(folder):
    torch.manual_seed(0)
    model = CausalLM(TINY | {f"{p}_pdrop": 0 for p in ("resid", "embd", "attn")}, vocab_size=257)
    data = MixtureDM(
        {name: TextFilesDM(folder / f"{name}.jsonl", split=(1, 0)) for name in "ab"},
        weights=[7, 1],
        tokenizer="byte",
        seq_len=16,
        batch_size=1,
        chunking=PerDocument(),
        with_origin=True,
    )
    quiet_trainer(
        devices=2,
        strategy="ddp",
        max_steps=4,
        accumulate_grad_batches=2,
        callbacks=[reference := RowLosses()],
        logger=CSVLogger(folder, version=0),
        log_every_n_steps=1,
    ).fit(model, datamodule=data)
    return reference.rows


def test_each_source_has_the_mean_over_its_targets_on_all_ranks(tmp_path):
    for name in "ab":
        write_jsonl(tmp_path / f"{name}.jsonl", [name * (3 + n % 11) for n in range(40)])
    sums = defaultdict(lambda: torch.zeros(2))
    for rows in run_ranks(fit, 2, tmp_path):
        for step, name, loss, targets in rows:
            sums[step, name] += torch.tensor([loss * targets, targets])
    with open(tmp_path / "lightning_logs/version_0/metrics.csv") as file:
        logged = {
            (int(row["step"]), name): float(value)
            for row in csv.DictReader(file)
            for name in "ab"
            if (value := row[f"train/{name}/loss"])
        }
    assert len(sums) == 6  # Two of the steps have no row of "b".
    assert logged == pytest.approx({key: (a / b).item() for key, (a, b) in sums.items()}, rel=1e-5)


def test_a_source_of_weight_0_is_logged_under_its_own_name_only(tmp_path):
    def logged(weights, *callbacks, unvalidated=""):
        sources = {}
        for name in weights:
            path = write_jsonl(tmp_path / f"{name}.jsonl", [name * 80])
            held_out = {"split": (1, 0)} if name == unvalidated else {"val_path": path}
            sources[name] = TextFilesDM(path, **held_out)
        torch.manual_seed(0)
        model = CausalLM(TINY, vocab_size=257)
        data = MixtureDM(sources, weights=weights, tokenizer="byte", seq_len=16)
        return quiet_trainer(callbacks=[*callbacks]).validate(model, data, verbose=False)[0]

    scores = PerplexityCallback(Slice("held", split="val"), 16)
    alone, watching = logged({"a": 1}, scores), logged({"a": 1, "b": 0}, scores)
    assert watching["val/loss"] == alone["val/loss"] != watching["val/b/loss"]
    assert watching["perplexity/held"] == alone["perplexity/held"]
    assert set(logged({"a": 1, "b": 0}, unvalidated="a")) == {"val/b/loss", "val/b/perplexity"}
