import copy
import math
import warnings

import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, BertConfig, GPT2Config

from lm_datamodules import CausalLM, TextFilesDM
from lm_datamodules.errors import UserError

from support import quiet_trainer
from support.processes import run_ranks

TINY = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.5,
}


def tiny(**kwargs):
    torch.manual_seed(0)
    return CausalLM(TINY, vocab_size=257, **kwargs)


def ids(rows, length=12, seed=0):
    return torch.randint(257, (rows, length), generator=torch.Generator().manual_seed(seed))


def loader(*batches):
    return DataLoader(batches, batch_size=None)


def hf(rows):
    return {"input_ids": rows, "labels": rows.clone(), "attention_mask": torch.ones_like(rows)}


def mean_loss(model, documents):
    """Each document alone, through Transformers' own loss."""
    with torch.no_grad():
        sums = [model.model(d[None], labels=d[None]).loss.item() * (len(d) - 1) for d in documents]
    return sum(sums) / sum(len(d) - 1 for d in documents)


def byte_data(path, **kwargs):
    return TextFilesDM(path, tokenizer="byte", **{"seq_len": 32, **kwargs})


def test_every_batch_form_gives_the_loss_of_its_documents():
    model, row = tiny(), ids(1)
    positions = torch.tensor([[*range(5), *range(7)]])
    labels = row.masked_fill(positions == 0, -100)
    real = torch.arange(12)[None] < 5
    padded = {"input_ids": row, "attention_mask": real.long()}
    isolated = {"input_ids": row, "labels": labels, "position_ids": positions, "use_cache": False}
    cases = [
        (hf(row), [row[0]]),
        ((row[:, :-1], row[:, 1:]), [row[0]]),
        (padded, [row[0, :5]]),
        ({**padded, "labels": row.masked_fill(~real, -100)}, [row[0, :5]]),
        (isolated, [row[0, :5], row[0, 5:]]),
        ((row[:, :-1], labels[:, 1:], positions[:, :-1]), [row[0, :5], row[0, 5:]]),
    ]
    for batch, documents in cases:
        [logged] = quiet_trainer().test(model, loader(batch), verbose=False)
        loss = mean_loss(model, documents)
        assert logged == pytest.approx({"test/loss": loss, "test/perplexity": math.exp(loss)}, 1e-5)


def test_a_masked_batch_leaves_loss_and_weights_finite():
    model, trainer = tiny(), quiet_trainer(max_steps=1)
    trainer.fit(model, loader({**hf(ids(2)), "labels": torch.full((2, 12), -100)}))
    assert trainer.callback_metrics["train/loss"] == 0
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_named_loaders_are_logged_apart_and_together():
    model, web, books = tiny(), ids(3), ids(1, length=5, seed=1)
    loaders = {"web": loader(hf(web[:2]), hf(web[2:])), "books": loader(hf(books))}
    logged = quiet_trainer().validate(model, loaders, verbose=False)[0]
    for key, documents in {"val/web": web, "val/books": books, "val": [*web, *books]}.items():
        loss = mean_loss(model, documents)
        assert logged[f"{key}/loss"] == pytest.approx(loss, rel=1e-6)
        assert logged[f"{key}/perplexity"] == pytest.approx(math.exp(loss), rel=1e-5)


def validate_on(ranks, path):
    trainer = quiet_trainer(devices=ranks, strategy="ddp")
    data = byte_data(path, batch_size=2, max_eval_samples=7)
    return trainer.validate(tiny(), datamodule=data, verbose=False)[0]["val/loss"]


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_validation_loss_is_the_token_mean_on_any_rank_count(ranks, text_file):
    data = byte_data(text_file, max_eval_samples=7)
    data.prepare_data()
    data.setup("validate")
    rows = [row for batch in data.val_dataloader() for row in batch["input_ids"]]
    assert len(rows) == 7
    losses = run_ranks(validate_on, ranks, ranks, text_file)
    assert losses == pytest.approx([mean_loss(tiny(), rows)] * ranks, rel=1e-6)


class Gradients(Callback):
    def on_after_backward(self, trainer, module):
        self.values = torch.cat([weight.grad.flatten() for weight in module.parameters()]).tolist()


def uneven_step(ranks):
    gradients = Gradients()
    trainer = quiet_trainer(
        devices=ranks,
        strategy="ddp",
        max_steps=1,
        use_distributed_sampler=False,
        callbacks=[gradients],
    )
    batch = hf(ids(2))
    batch["labels"][1, 3:] = -100
    mine = {key: value[trainer.global_rank :: ranks] for key, value in batch.items()}
    trainer.fit(tiny(), loader(mine))
    return trainer.callback_metrics["train/loss"].item(), gradients.values


def test_training_weighs_tokens_equally_across_ranks():
    [(_, alone)] = run_ranks(uneven_step, 1, 1)
    for loss, gradients in run_ranks(uneven_step, 2, 2):
        assert loss == pytest.approx(mean_loss(tiny(), [ids(2)[0], ids(2)[1, :3]]), rel=1e-6)
        assert gradients == pytest.approx(alone, abs=1e-5)


class Validations(Callback):
    def __init__(self):
        self.losses = []

    def on_validation_end(self, trainer, module):
        self.losses.append(trainer.callback_metrics["val/loss"].item())


class SaveInValidation(Callback):
    """Saves from inside a step, as a handler of exceptions would."""

    def __init__(self, path):
        self.path = path

    def on_validation_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 2:
            module.register_forward_hook(lambda *args: self.save(trainer))

    def save(self, trainer):
        if not self.path.exists():
            trainer.save_checkpoint(self.path)


@pytest.mark.parametrize("saved", ["during", "after"])
def test_validation_is_whole_after_a_resume(saved, tmp_path):
    rows = ids(5)
    loaders = loader(*[hf(ids(1))] * 9), loader(*[hf(row[None]) for row in rows])
    options = {"val_check_interval": 3, "num_sanity_val_steps": 0, "enable_checkpointing": True}
    savers = [SaveInValidation(tmp_path / "during.ckpt"), ModelCheckpoint(tmp_path, "after")]
    quiet_trainer(max_steps=3, callbacks=savers, **options).fit(tiny(lr=0), *loaders)
    seen = Validations()
    trainer = quiet_trainer(max_steps=6, callbacks=[seen], default_root_dir=tmp_path, **options)
    trainer.fit(tiny(lr=0), *loaders, ckpt_path=tmp_path / f"{saved}.ckpt")
    assert seen.losses
    assert seen.losses == pytest.approx([mean_loss(tiny(), rows)] * len(seen.losses), rel=1e-6)


@pytest.mark.parametrize("kind", ["folder", "config", "dict", "object"])
def test_checkpoints_load_alone(kind, tmp_path):
    network = tiny().model
    network.save_pretrained(tmp_path / "saved")
    given = {
        "folder": tmp_path / "saved",
        "config": network.config,
        "dict": TINY,
        "object": network,
    }
    model, trainer = CausalLM(given[kind], vocab_size=200, lr=0.01), quiet_trainer(max_steps=1)
    trainer.fit(model, loader(hf(ids(2) % 200)))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    (tmp_path / "saved").rename(tmp_path / "moved")
    loaded = CausalLM.load_from_checkpoint(tmp_path / "a.ckpt", weights_only=True)
    assert loaded.lr == 0.01
    assert torch.equal(loaded(ids(2) % 200), model(ids(2) % 200))


def test_pretrained_weights_are_fp32_in_train_mode_and_only_grow(tmp_path):
    tiny().model.half().save_pretrained(tmp_path)
    for vocab_size, size in [(100, 257), (300, 300)]:
        model = CausalLM(str(tmp_path), vocab_size=vocab_size)
        assert {weight.dtype for weight in model.parameters()} == {torch.float32}
        assert all(module.training for module in model.modules())
        assert model(ids(1)).shape == (1, 12, size)


def test_vocab_size_leaves_the_callers_config_alone():
    config = GPT2Config(n_layer=1, n_head=1, n_embd=8)
    assert CausalLM(config, vocab_size=257)(ids(1)).shape == (1, 12, 257)
    assert config.vocab_size == 50257


def test_a_plain_module_trains_but_cannot_isolate_documents():
    network, rows = nn.Embedding(257, 257), ids(2)
    before = cross_entropy(network(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
    trainer = quiet_trainer(max_steps=5)
    trainer.fit(CausalLM(network, lr=0.1), loader(hf(rows)))
    assert trainer.callback_metrics["train/loss"] < before - 0.5
    with pytest.raises(UserError, match="takes no position_ids"):
        quiet_trainer().validate(CausalLM(network), loader((rows, rows, rows)))


class Rates(Callback):
    def __init__(self):
        self.values = []

    def on_train_batch_start(self, trainer, *args):
        self.values.append(trainer.optimizers[0].param_groups[0]["lr"])


@pytest.mark.parametrize(
    ("schedule", "factors"), [("constant", [0.5, 1, 1, 1, 1]), ("cosine", [0.5, 1, 1, 0.8, 0.4])]
)
def test_learning_rate_and_decay(schedule, factors):
    rates, model = Rates(), tiny(lr=0.01, warmup_steps=2, schedule=schedule, min_lr_ratio=0.2)
    trainer = quiet_trainer(max_steps=5, callbacks=[rates])
    trainer.fit(model, loader(hf(ids(1))))
    assert rates.values == pytest.approx([0.01 * factor for factor in factors])
    groups = trainer.optimizers[0].param_groups
    assert {(g["weight_decay"], w.ndim) for g in groups for w in g["params"]} == {(0.01, 2), (0, 1)}


@pytest.mark.parametrize("plain", [False, True])
def test_predict_continues_padded_prompts_as_if_alone(plain):
    model = CausalLM(nn.Embedding(257, 257), max_new_tokens=4) if plain else tiny(max_new_tokens=4)
    rows, mask = ids(2, length=6), torch.tensor([[1] * 6, [0] * 3 + [1] * 3])
    batch = {"inputs": {"input_ids": rows, "attention_mask": mask}, "targets": ["a", "b"]}
    [output] = quiet_trainer().predict(model, loader(batch))
    assert output["targets"] == ["a", "b"]
    for prompt, generated in zip([rows[0], rows[1, 3:]], output["generated_ids"], strict=True):
        for _ in range(4):
            prompt = torch.cat([prompt, model(prompt[None])[0, -1:].argmax(-1)])
        assert generated == prompt[-4:].tolist()


def test_predict_scores_each_ordinary_row():
    model, rows = tiny(), ids(2)
    [output] = quiet_trainer().predict(model, loader(hf(rows)))
    assert output["loss"].tolist() == pytest.approx([mean_loss(model, [r]) for r in rows], 1e-6)
    assert output["tokens"].tolist() == [11, 11]


class Clashing(LightningDataModule):
    def __init__(self, lr: float = 5.0, model: str = "other"):
        super().__init__()
        self.save_hyperparameters()
        self.vocab_size = 257

    def train_dataloader(self):
        return loader(hf(ids(2)))


class LinkedCLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("data.vocab_size", "model.vocab_size", apply_on="instantiate")


def test_yaml_trains_from_scratch_resumes_and_never_clashes(tmp_path, monkeypatch):
    def fit(steps, **options):
        trainer = {"max_steps": steps, "default_root_dir": str(tmp_path), "accelerator": "cpu"}
        config = {"model": {"model": copy.deepcopy(TINY), "lr": 0.01}, "trainer": trainer}
        return LinkedCLI(CausalLM, Clashing, args={"fit": {**config, **options}})

    monkeypatch.setattr("sys.argv", ["train.py"])
    first = fit(1)
    path = first.trainer.checkpoint_callback.best_model_path
    loaded = CausalLM.load_from_checkpoint(path, weights_only=True)
    assert loaded.model.config.vocab_size == 257
    assert torch.equal(loaded(ids(1)), first.model(ids(1)))
    assert fit(2, ckpt_path=path).trainer.global_step == 2


def test_an_ordinary_fit_warns_of_nothing(text_file, tmp_path, capfd):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = CausalLM({"model_type": "gpt2", "n_layer": 1, "n_embd": 12}, vocab_size=257)
        options = {"max_steps": 2, "val_check_interval": 2, "log_every_n_steps": 1}
        trainer = quiet_trainer(logger=CSVLogger(tmp_path), **options)
        trainer.fit(model, datamodule=byte_data(text_file))
    assert [str(w.message) for w in caught if issubclass(w.category, UserWarning)] == []
    assert "[transformers]" not in capfd.readouterr().err


def test_mistakes_are_named(text_file, tmp_path):
    bert = BertConfig(hidden_size=12, num_hidden_layers=1, vocab_size=9)
    for model, message in [
        ({"n_layer": 2}, "model_type=None"),
        ({"model_type": "t5"}, "no causal language model"),
        (tmp_path, "Could not load model"),
        (AutoModelForCausalLM.from_config(bert), "masked"),
        (3, "not valid"),
    ]:
        with pytest.raises(UserError, match=message):
            CausalLM(model)
    with pytest.raises(UserError, match="context of 64"):
        quiet_trainer().fit(tiny(), datamodule=byte_data(text_file, seq_len=65))
    with pytest.raises(UserError, match="vocab_size=257"):
        quiet_trainer().fit(CausalLM(TINY, vocab_size=99), datamodule=byte_data(text_file))
    with pytest.raises(UserError, match="max_steps or max_epochs"):
        quiet_trainer(max_epochs=-1).fit(tiny(schedule="cosine"), loader(hf(ids(1))))
