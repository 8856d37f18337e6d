import pytest
import torch

from lm_datamodules import ShakespeareDM
from lm_datamodules.corpora import shakespeare

from support import digest, quiet_trainer
from support.training import Recorder


def described(ids):
    return {"shape": [*ids.shape], "digest": digest(ids)}


def test_reference_values_from_a_download(shared, expected, monkeypatch):
    file = shared / "files/shakespeare/input.txt"
    monkeypatch.setattr(shakespeare, "URL", file.as_uri())
    ShakespeareDM().prepare_data()
    monkeypatch.setattr(shakespeare, "URL", "file:///offline")
    data = ShakespeareDM()
    assert expected["reference"]["ShakespeareDM"] == {
        "vocab_size": data.vocab_size,
        "train tokens": described(data.train_dataset.by_source[""].store.read(0, 10**7)),
        "val tokens": described(data.val_dataset.by_source[""].store.read(0, 10**7)),
        "len(train_dataset)": len(data.train_dataset),
        "val x": described(torch.stack([x for x, _ in data.val_dataset])),
    }
    x, y = data.train_dataset[1]
    assert (data.decode(x), data.decode(y)) == (file.read_text()[1:257], file.read_text()[2:258])


def test_a_download_with_other_content_is_refused(text_file, monkeypatch):
    monkeypatch.setattr(shakespeare, "URL", text_file.as_uri())
    with pytest.raises(ValueError, match="invalid hash.*repo= or revision=.*path="):
        ShakespeareDM().prepare_data()


def test_a_local_file_fits_and_round_trips(text_file):
    data = ShakespeareDM(text_file, seq_len=16)
    text = text_file.read_text("utf-8")
    assert data.decode(range(data.vocab_size)) == "".join(sorted(set(text)))
    assert data.decode(data.encode(text)) == text
    model = Recorder(lambda batch: batch[0].shape)
    quiet_trainer(fast_dev_run=True).fit(model, data)
    assert model.evaluated == [(8, 16)]
