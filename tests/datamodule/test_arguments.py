"""Mistakes get a message with the cause and the fix. Correct use gets no warning."""

import logging
import subprocess
import sys
import warnings

import pytest
import torch
from lightning import Trainer

import lm_datamodules
from lm_datamodules import CausalLM, Corpus, LMDataModule, Packed, TextFilesDM, WikiTextDM

from support import quiet_trainer, sentences, write_jsonl
from support.tokenizers import backend
from support.training import Recorder, numbered_data, write_numbered


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_len": 0}, "seq_len=0 .* at least 2"),
        ({"batch_size": 2.5}, "batch_size=2.5"),
        ({"batch_format": "pt"}, '"hf", "xy"'),
        ({"shuffle": "false"}, "True or False"),
        ({"split": (0.5, 0.4)}, "add up to 1"),
        ({"chunking": "packed"}, r"Packed\(...\)"),
        ({"skip_steps": (3, 5)}, "list of pairs"),
        ({"tokenizer": "./missing.json"}, "no such file"),
        ({"tokenizer": backend()}, "no EOS.*eos_token=.*add_eos=False"),
        ({"tokenizer": backend(), "eos_token": "<end>"}, "'<end>' is not a token"),
        ({"batch_size": 999}, "too little training text.*999.*Lower batch_size or seq_len"),
        ({"eos_token": 10}, "eos_token=10 .* a string"),
        ({"encoding": "ebcdic-9"}, "encoding='ebcdic-9'"),
    ],
)
def test_bad_arguments(text_file, options, message):
    with pytest.raises(ValueError, match=message):
        quiet_trainer(max_steps=1).fit(
            Recorder(), TextFilesDM(text_file, **{"tokenizer": "byte", "seq_len": 32} | options)
        )


def test_documents_that_are_one_string():
    class OneString(Corpus):
        def read(self, part):
            return "some text"

    class OneStringDM(LMDataModule):
        def make_corpus(self):
            return OneString()

    with pytest.raises(ValueError, match="returned a string"):
        OneStringDM(tokenizer="byte").setup()


def test_a_broken_link(tmp_path):
    (tmp_path / "a.txt").symlink_to("gone")
    with pytest.raises(ValueError, match="a.txt is a broken link"):
        TextFilesDM(tmp_path, tokenizer="byte").setup()


def test_an_unknown_wikitext():
    with pytest.raises(ValueError, match="wikitext-103-raw-v1"):
        WikiTextDM("wikitext-3")


def test_a_missing_path():
    with pytest.raises(FileNotFoundError, match="path='nowhere/\\*.txt': no such file"):
        TextFilesDM("nowhere/*.txt", tokenizer="byte").prepare_data()


@pytest.mark.parametrize(("name", "content"), [("a.txt", ""), ("a.jsonl", '{"text": ""}\n')])
def test_an_empty_corpus(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=f"no train text in .*{name}"):
        TextFilesDM(tmp_path / name, tokenizer="byte").prepare_data()


def test_validation_that_is_too_short(tmp_path):
    data = numbered_data(write_numbered(tmp_path / "a.txt", 20), split=(0.99, 0.01))
    with pytest.raises(ValueError, match="too short for one row.*keep_tail"):
        quiet_trainer(max_steps=1).fit(model := Recorder(), data)
    assert not model.seen
    quiet_trainer(max_steps=1, limit_val_batches=0).fit(model, data)
    assert model.seen
    with pytest.raises(ValueError, match="too short for one row"):
        quiet_trainer().validate(Recorder(), data)


def test_an_ordinary_fit_warns_of_nothing_and_sums_up_each_split(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(16), raising=False)
    train = write_jsonl(tmp_path / "train.jsonl", ["abcdefg", "", None] * 60)
    val = write_jsonl(tmp_path / "val.jsonl", ["abcdefghij"])
    data = TextFilesDM(train, val_path=val, tokenizer="byte", seq_len=4, batch_size=2)
    model = CausalLM({"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 1}, vocab_size=257)
    with warnings.catch_warnings(record=True) as caught, caplog.at_level(logging.INFO):
        warnings.simplefilter("default")
        warnings.simplefilter("ignore", DeprecationWarning)
        trainer = Trainer(accelerator="cpu", max_steps=2, logger=False)
        trainer.fit(model, data)
        for _ in range(2):
            trainer.test(model, data, verbose=False)
    assert [str(warning.message) for warning in caught] == []
    assert [
        record.getMessage() for record in caplog.records if record.name == "lm_datamodules"
    ] == [
        "TextFilesDM train: 60 documents, 480 tokens, 120 rows "
        "(0 tokens dropped, 0 padded; 120 empty rows skipped)",
        "TextFilesDM val: 1 document, 11 tokens, 2 rows (3 tokens dropped, 0 padded)",
        "TextFilesDM has no test split, so testing uses the validation rows.",
    ]


def test_overfitting_repeats_the_same_batches(tmp_path):
    path = write_numbered(tmp_path / "a.txt", 50)
    data = numbered_data(path, val_path=path, batch_size=2)
    quiet_trainer(overfit_batches=2, max_epochs=2).fit(model := Recorder(), data)
    batches = [rows for _, rows in model.seen]
    assert batches[:2] == batches[2:]
    assert batches[0] != batches[1]


@pytest.mark.parametrize("batch_format", ["hf", "xy"])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_the_tensors_of_a_batch_share_no_memory(tmp_path, batch_format, batch_size):
    path = write_jsonl(tmp_path / "a.jsonl", sentences(50))
    options = {"batch_format": batch_format, "batch_size": batch_size, "seq_len": 16}
    for chunking in (Packed(), Packed(isolate_documents=True)):
        batches = TextFilesDM(path, tokenizer="byte", chunking=chunking, **options).iter_batches()
        tensors = [
            tensor
            for batch in (next(batches), next(batches))
            for tensor in (batch.values() if batch_format == "hf" else batch)
            if hasattr(tensor, "fill_")
        ]
        for mark, tensor in enumerate(tensors):
            tensor.fill_(mark)
        assert [tensor.unique().item() for tensor in tensors] == list(range(len(tensors)))


def test_every_public_name_exists_and_has_a_docstring():
    for name in lm_datamodules.__all__:
        assert not getattr(lm_datamodules, name).__doc__.startswith(f"{name}("), name


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, lm_datamodules; print({'torch', 'numpy', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_omegaconf_lists_are_saved_as_plain_values(text_file):
    listed = pytest.importorskip("omegaconf").OmegaConf.create
    options = {"split": listed([0.8, 0.2]), "skip_steps": listed([[1, 2]]), "seq_len": 8}
    data = TextFilesDM(listed([str(text_file)]), tokenizer="byte", **options)
    trainer = quiet_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(CausalLM(torch.nn.Embedding(257, 257)), data)
    trainer.save_checkpoint("a.ckpt")
    saved = torch.load("a.ckpt", weights_only=True)["datamodule_hyper_parameters"]
    assert (saved["path"], saved["split"]) == ([str(text_file)], [0.8, 0.2])
