import shutil
from collections import namedtuple

import pytest
import torch

import lm_datamodules
from lm_datamodules import C4DM, BabyLMDM, BookCorpusDM, Packed, TinyStoriesDM
from lm_datamodules.tokens import prepare

from support import digest, quiet_trainer, stream_of
from support.tokenizers import backend
from support.training import Recorder

BYTES = {"tokenizer": "byte", "chunking": Packed(keep_tail=True)}


@pytest.mark.parametrize(
    ("name", "documents"),
    [
        ("C4DM", 2000),
        ("PG19DM", 10),
        ("RedPajamaDM", None),
        ("OpenWebTextDM", None),
        ("BookCorpusDM", None),
        ("BabyLMDM", 4),
        ("TinyStoriesDM", 2316),
        ("FineWebEduDM", None),
        ("WikiTextDM", 100),
    ],
)
def test_each_corpus_fits_validates_and_tests(hub, name, documents):
    data = getattr(lm_datamodules, name)(tokenizer="byte", seq_len=32, batch_size=2)
    model = Recorder(lambda batch: batch["input_ids"].shape)
    trainer = quiet_trainer(
        max_steps=2, val_check_interval=2, limit_val_batches=1, limit_test_batches=1
    )
    trainer.fit(model, data)
    trainer.test(model, data, verbose=False)
    assert [shape for _, shape in model.seen] + model.evaluated == [(2, 32)] * 4
    train, val = (
        data.train_dataset.by_source[""].store.documents,
        data.val_dataset.by_source[""].store.documents,
    )
    if documents:
        assert train + val == documents
    else:
        assert 0.04 < val / (train + val) < 0.2


def test_c4_downloads_only_what_it_needs(hub, monkeypatch):
    monkeypatch.setattr("lm_datamodules.corpora.c4.HELD_OUT_TOKENS", 5000)
    data = C4DM(max_train_tokens=100_000, **BYTES)
    model = Recorder(lambda batch: None)
    quiet_trainer().validate(model, data, verbose=False)
    assert hub.downloads() == ["allenai/c4/en/c4-validation.00000-of-00008.json.gz"]
    quiet_trainer(max_steps=1).fit(model, data)
    assert hub.downloads()[1:] == ["allenai/c4/en/c4-train.00000-of-01024.json.gz"]
    assert (len(stream_of(data)), len(stream_of(data, "val"))) == (100_000, 5000)


def test_a_held_out_split_of_a_big_corpus_stops_early(hub, monkeypatch):
    monkeypatch.setattr("lm_datamodules.tokens.tokenized.HELD_OUT_TOKENS", 5000)
    lm_datamodules.OpenWebTextDM(max_train_tokens=5000, **BYTES).prepare_data()
    assert len(hub.downloads()) == 1


def test_a_big_build_says_its_size_and_checks_the_disk(hub, monkeypatch, caplog):
    monkeypatch.setattr(prepare, "_BIG", 1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(2000))
    with pytest.raises(ValueError, match="needs at least .* only 2.00kB free.*max_train_tokens="):
        C4DM(**BYTES).prepare_data()
    assert "of downloads" in caplog.text
    assert hub.downloads() == []


@pytest.mark.parametrize("is_reachable", [True, False])
def test_a_repository_that_cannot_be_had(hub, is_reachable):
    if not is_reachable:
        hub.stop()
    with pytest.raises(ValueError, match="nobody/nothing.*repo= or revision=.*local copy"):
        TinyStoriesDM(repo="nobody/nothing", **BYTES).prepare_data()


def test_bookcorpus_keeps_neighbours_together(shared):
    folder = shared / "hub/rojagtap/bookcorpus"
    data = BookCorpusDM(repo=folder, split=(1, 0), **BYTES)
    passages = data.decode(stream_of(data)).split("<|endoftext|>")
    lines = (folder / "books_large_p1.txt").read_text().splitlines()
    assert passages[:2] == [" ".join(lines[:64]), " ".join(lines[64:128])]


@pytest.mark.parametrize("tokenizer", ["openai-community/gpt2", "EleutherAI/pythia-14m"])
@pytest.mark.parametrize(
    ("shown", "options"),
    [
        ("chunking=Packed(offset=5)", {"chunking": Packed(offset=5)}),
        ('use_only=["childes"]', {"use_only": ["childes"]}),
    ],
)
def test_babylm_reference_rows(hub, shared, expected, tokenizer, shown, options):
    key = f"BabyLMDM(seq_len=128, add_bos=False, add_eos=False, {shown}), val"
    for path in (None, shared / "hub/BabyLM-community"):
        data = BabyLMDM(
            path, tokenizer=tokenizer, seq_len=128, add_bos=False, add_eos=False, **options
        )
        rows = torch.stack([row["input_ids"] for row in data.val_dataset])
        found = {"shape": [*rows.shape], "digest": digest(rows)}
        assert found == expected["reference"]["tokens"][tokenizer][key]


def test_babylm_from_a_folder_with_a_bare_tokenizer_file(tmp_path):
    for name in ("deep/er/CHILDES.TRAIN", "wiki.train.txt", "dev/childes.dev", "notes.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{name} " * 9)
    backend().save(file := str(tmp_path / "tokenizer.json"))
    options = {"tokenizer": file, "bos_token": "<s>", "eos_token": "</s>", "add_bos": True}
    options |= {"chunking": Packed(keep_tail=True), "seq_len": 8, "max_eval_samples": 3}
    data = BabyLMDM(tmp_path, use_only="childes", **options)
    assert data.decode(stream_of(data)) == f"<s>{'deep/er/CHILDES.TRAIN ' * 9}</s>"
    assert len(data.val_dataset) == 3
    with pytest.raises(ValueError, match="no \\*chldes\\*.train file.*wiki.train.txt.*use_only="):
        BabyLMDM(tmp_path, use_only=["wiki", "chldes"], **options).setup()
    with pytest.raises(ValueError, match="no \\*wiki\\*.dev file"):
        BabyLMDM(tmp_path, use_only="wiki", **options).setup()
