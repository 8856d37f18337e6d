"""Other tools' token files give the same rows from a bucket or a web server as from disk."""

from pathlib import Path

import numpy as np
import pytest
from test_token_files import (
    IDS,
    ISOLATED,
    ends,
    write_datatrove,
    write_dolma,
    write_llmc,
    write_megatron,
    write_raw,
)

from lm_datamodules import Deduplicate, Packed, TextFilesDM, TokenFilesDM

from support import quiet_trainer, sentences, stream_of, write_jsonl
from support.commands import run, write_config
from support.proxy import Proxy
from support.s3 import KEY, SECRET
from support.training import Recorder

WRITERS = {
    "a.bin": lambda: write_llmc("files/a.bin"),
    "a": lambda: write_megatron("files/a"),
    "a.idx": lambda: write_megatron("files/a"),
    "a.ds": lambda: write_datatrove("files/a.ds", index=ends(30, 100), loss=[1, 1, 0, 1] * 25),
    "a.npy": lambda: write_dolma("files/a", IDS, [30, 100]),
    "b.npy": lambda: np.save("files/b.npy", np.arange(700_000, dtype="<u4")),
}


def described(path, split="train", **options):
    dataset = getattr(TokenFilesDM(path, seq_len=8, **options), f"{split}_dataset")
    batch = dataset.batch([0, len(dataset) // 2, len(dataset) - 1])
    return dataset.identity(), {key: np.asarray(value).tolist() for key, value in batch.items()}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format(s3, name):
    Path("files").mkdir()
    WRITERS[name]()
    options = {} if name in ("a.bin", "b.npy") else {"chunking": ISOLATED}
    local, url = described(f"files/{name}", **options), s3.put("files", "files")
    assert described(f"{url}/{name}", **options) == described(url, **options) == local
    with Proxy(Path("files").absolute()) as server:
        assert described(f"{server.url}/{name}", **options) == local


def test_folders_and_globs_name_the_same_splits(s3):
    for number, name in enumerate(["train/2.bin", "train/10.bin", "val/1.bin"]):
        write_raw(f"dev/{name}", np.add(IDS, 100 * number))
    url = s3.put("dev", "dev")
    for ending in ("", "/", "/*/*.bin"):
        for split in ("train", "val"):
            local = described(f"dev{ending}", split, dtype="uint16")
            assert described(url + ending, split, dtype="uint16") == local


def test_secrets_stay_out_of_checkpoints_configs_and_messages(s3, monkeypatch, caplog):
    write_raw("files/a.bin", np.arange(400) % 250)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    options = {"access_key_id": KEY, "secret_access_key": SECRET}
    arguments = {"path": s3.put("files", "files"), "storage_options": options, "seq_len": 8}
    arguments |= {"dtype": "uint16", "tokenizer": "byte"}
    run("fit", write_config({"class_path": "TokenFilesDM", "init_args": arguments}))
    with Proxy(Path("files").absolute()) as server:
        signed = TokenFilesDM(f"{server.url}/a.bin?sig={SECRET}", dtype="uint16", seq_len=8)
        (trainer := quiet_trainer(max_steps=1)).fit(Recorder(len), signed)
        trainer.save_checkpoint("lightning_logs/signed.ckpt")
        with pytest.raises(ValueError, match="b.bin") as refusal:
            TokenFilesDM(f"{server.url}/b.bin?sig={SECRET}", dtype="uint16").setup()
    written = [file for file in Path("lightning_logs").rglob("*") if file.is_file()]
    assert {".ckpt", ".yaml"} <= {file.suffix for file in written}
    assert not any(SECRET.encode() in file.read_bytes() for file in written)
    assert SECRET not in caplog.text + str(refusal.value)


def test_an_export_is_deduplicated_at_its_url(s3):
    a, b = (" ".join(sentences(40, seed)) for seed in range(2))
    rows = {"seq_len": 512, "chunking": Packed(keep_tail=True)}
    options = {"tokenizer": "byte", "split": (1, 0), **rows}
    TextFilesDM(write_jsonl(Path("all.jsonl"), [a, a, f"{a}!", b]), **options).export(s3.url)
    filtered = TokenFilesDM(s3.url, filters=[Deduplicate()], **rows)
    by_hand = TextFilesDM(write_jsonl(Path("kept.jsonl"), [a, b]), **options)
    assert stream_of(filtered) == stream_of(by_hand)
