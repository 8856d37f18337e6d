"""Text at URLs gives the tokens of the same files on a disk."""

import gzip
import json
import tarfile
import zipfile
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from multiprocessing import get_context

import obstore
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lm_datamodules import Packed, PromptDM, TextFilesDM
from lm_datamodules.errors import UserError
from lm_datamodules.evaluation.texts import open_files
from lm_datamodules.sources import files
from lm_datamodules.tokens.shard_writer import ShardTask

from support import sentences, stream_of, write_jsonl

TEXTS = [f"Text number {number}." for number in range(60)]
SETTINGS = {"tokenizer": "byte", "split": (1, 0), "chunking": Packed(keep_tail=True)}


def tokens(path, **options):
    return stream_of(TextFilesDM(path, **SETTINGS | options))


def expected(texts):
    return [id_ for text in texts for id_ in [*text.encode(), 256]]


def test_every_format_divided_among_tasks(s3, tmp_path, monkeypatch, cache):
    (folder := tmp_path / "text").mkdir()
    lines, table = write_jsonl(folder / "a.jsonl", TEXTS), pa.table({"text": TEXTS})
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(lines.read_bytes()))
    (folder / "a.json").write_text(json.dumps(TEXTS))
    (folder / "a.csv").write_text("\n".join(["text", *TEXTS]))
    (folder / "a.txt").write_text("\n\n".join(TEXTS))
    pq.write_table(table, folder / "a.parquet", row_group_size=10)
    for name, opened in (("a.arrow", pa.ipc.new_file), ("a.arrows", pa.ipc.new_stream)):
        with opened(str(folder / name), table.schema) as writer:
            writer.write_table(table, 10)
    with zipfile.ZipFile(folder / "a.zip", "w") as archive:
        archive.write(lines, "a.jsonl")
    with tarfile.open(folder / "a.tgz", "w:gz") as archive:
        archive.add(lines, "a.jsonl")
    url = s3.put(folder, "text")
    monkeypatch.setattr(files, "TASK_BYTES", 400)
    for file in folder.iterdir():
        options = {"separator": "\n\n"} if file.suffix == ".txt" else {}
        assert tokens(f"{url}/{file.name}", **options) == expected(TEXTS), file.name
    assert len(list(cache.glob("tokens/*/*.bin"))) > 20


def test_folders_and_globs_find_what_they_do_on_a_disk(s3, tmp_path):
    folder = tmp_path / "text"
    for name in [
        "10.txt",
        "2.txt",
        "README.md",
        ".hid.txt",
        ".git/1.txt",
        "sub/1.txt",
        "sub/x/3.md",
        "b[1].txt",
    ]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    url = s3.put(folder, "text")
    assert tokens(url) == expected(["2.txt", "10.txt", "b[1].txt", "sub/1.txt", "sub/x/3.md"])
    for end in ("/", "/*.txt", "/**/*.txt", "/s*", "/*/1.txt", "/[12]*", "/b[1].txt", "/?.txt"):
        assert tokens(url + end) == tokens(f"{folder}{end}"), end
    assert tokens(f"{url}/*.txt", val_path=f"{url}/2.txt") == expected(["10.txt", "b[1].txt"])
    assert tokens([f"{url}/2.txt", folder / "10.txt"]) == expected(["2.txt", "10.txt"])
    for end in ("/none.txt", "/*.csv"):
        with pytest.raises(FileNotFoundError, match="no such file"):
            tokens(url + end)


def test_an_object_is_known_by_its_version(s3, tmp_path, monkeypatch):
    for text in ("abc", "xyz"):
        url = s3.put(write_jsonl(tmp_path / "a.jsonl", [text]), "a.jsonl")
        assert tokens(url) == expected([text])
    monkeypatch.delattr(ShardTask, "__call__")
    assert tokens(url) == expected(["xyz"])


def test_other_processes_read_the_parts(s3, tmp_path, monkeypatch):
    url = s3.put(write_jsonl(tmp_path / "a.jsonl", texts := sentences(100)), "a.jsonl")
    monkeypatch.setattr(files, "TASK_BYTES", 1000)
    data = TextFilesDM(url, **SETTINGS)
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        data.prepare_data(pool)
    assert stream_of(data) == expected(texts)


def test_prompts_and_slices(s3, tmp_path, cache):
    (file := tmp_path / "a.jsonl").write_text('{"prompt": "a", "target": "b"}\n')
    url = s3.put(file, "a.jsonl")
    row = PromptDM(url, tokenizer="byte", split=(1, 0)).train_dataset[0]
    assert row["input_ids"][:2].tolist() == [*b"ab"]
    assert list(open_files(url, "target", None, cache)[0].rows()) == ["b"]


def test_a_signed_url_leaves_no_secret(s3, tmp_path, cache, caplog):
    s3.put(write_jsonl(tmp_path / "a.jsonl", TEXTS), "a.jsonl")
    url = obstore.sign(s3.store, "GET", "a.jsonl", timedelta(minutes=5))
    secret = url.partition("X-Amz-Signature=")[2][:32]
    data = TextFilesDM(url, **SETTINGS)
    assert stream_of(data) == expected(TEXTS)
    with pytest.raises(UserError, match="a.jsonl, line 1") as caught:
        tokens(url, text_column="other")
    kept = "".join(file.read_text() for file in cache.rglob("*.json"))
    assert secret not in f"{data}{data.hparams}{caught.value}{caplog.text}{kept}"
