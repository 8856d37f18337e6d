"""A cache never serves the wrong tokens, and survives whatever happens while it is built."""

import json
import os
import pickle
import resource
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from lm_datamodules import Corpus, LMDataModule, Packed, TextFilesDM
from lm_datamodules.sources import files
from lm_datamodules.sources.text_file import TextFile
from lm_datamodules.tokens import encoder

from support import sentences, stream_of, write_jsonl
from support.processes import finish, start
from support.tokenizers import backend

TEXTS = sentences(200)
TOKENS = [id_ for text in TEXTS for id_ in [*text.encode(), 256]]
SETTINGS = {"tokenizer": "byte", "split": (1, 0), "chunking": Packed(keep_tail=True)}


def data_for(path, **options):
    return TextFilesDM(path, **SETTINGS | options)


def listing(folder):
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in folder.rglob("*")}


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", TEXTS)


def test_an_edit_that_keeps_size_and_date_gets_new_tokens_and_spares_the_reader(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["abc"])
    reader = data_for(path)
    reader.setup()
    before = path.stat()
    write_jsonl(path, ["xyz"])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert stream_of(data_for(path)) == [*b"xyz", 256]
    assert reader.train_dataset[0]["input_ids"][:3].tolist() == [*b"abc"]


def test_another_tokenizer_of_the_same_name_and_size(tmp_path):
    path, file = write_jsonl(tmp_path / "a.jsonl", ["?!"]), tmp_path / "tokenizer.json"
    spec = json.loads(backend().to_str())
    file.write_text(json.dumps(spec))
    first = stream_of(data_for(path, tokenizer=file, add_eos=False))
    vocab = spec["model"]["vocab"]
    vocab["?"], vocab["!"] = vocab["!"], vocab["?"]
    file.write_text(json.dumps(spec))
    assert stream_of(data_for(path, tokenizer=file, add_eos=False)) == first[::-1] != first


def test_what_changes_the_tokens_is_in_the_key(corpus):
    assert stream_of(data_for(corpus)) == TOKENS
    assert stream_of(data_for(corpus, max_train_tokens=100)) == TOKENS[:100]
    assert stream_of(data_for(corpus, add_eos=False)) == [id_ for id_ in TOKENS if id_ != 256]
    assert stream_of(data_for(corpus, eos_token="\n")) == [
        min(id_, id_ % 256 or 10) for id_ in TOKENS
    ]
    assert stream_of(data_for(corpus, add_bos=True))[:2] == [256, TOKENS[0]]


@pytest.mark.parametrize("tokenizer", ["byte", "char"])
def test_a_warm_start_reads_no_text_and_writes_nothing(corpus, cache, monkeypatch, tokenizer):
    beside = listing(corpus.parent)
    first = stream_of(data_for(corpus, tokenizer=tokenizer))
    for lock in cache.rglob("*.lock"):
        lock.unlink()
    before = listing(cache)
    monkeypatch.delattr(TextFile, "byte_blocks")
    again = data_for(corpus, tokenizer=tokenizer, seq_len=7, seed=3, batch_size=2)
    again.prepare_data()
    assert stream_of(again) == first
    assert (listing(cache), listing(corpus.parent)) == (before, beside)


def test_new_files_follow_the_umask(corpus, cache):
    previous = os.umask(0o002)
    try:
        data_for(corpus).prepare_data()
    finally:
        os.umask(previous)
    assert {path.stat().st_mode & 0o666 for path in cache.rglob("*")} == {0o664}


@pytest.mark.parametrize("damaged", ["*.bin", "manifest.json"])
def test_a_truncated_file_is_rebuilt(corpus, cache, damaged):
    data_for(corpus).prepare_data()
    (file,) = cache.glob(f"tokens/*/{damaged}")
    os.truncate(file, file.stat().st_size - 8)
    assert stream_of(data_for(corpus)) == TOKENS


def test_a_copy_that_was_allocated_but_not_finished_is_rebuilt(corpus, cache):
    data_for(corpus).prepare_data()
    (file,) = cache.glob("tokens/*/*.bin")
    file.write_bytes(file.read_bytes()[:100].ljust(file.stat().st_size, b"\0"))
    assert stream_of(data_for(corpus)) == TOKENS


def test_a_cache_inside_the_corpus_is_not_read_as_text(corpus):
    for _ in range(2):
        assert stream_of(data_for(corpus.parent, cache_dir=corpus.parent / "cache")) == TOKENS


def test_a_tokenizer_set_later_is_the_one_used(corpus):
    data = data_for(corpus, tokenizer="char")
    assert stream_of(data) != TOKENS
    data.tokenizer = "byte"
    assert stream_of(data) == TOKENS


def test_a_file_truncated_after_setup_is_refused(corpus, cache):
    data = data_for(corpus)
    data.setup()
    copy = pickle.loads(pickle.dumps(data.train_dataset))
    os.truncate(next(cache.glob("tokens/*/*.bin")), 100)
    with pytest.raises(ValueError, match="cut short"):
        copy[0]


def test_a_dataset_pickles_as_its_address(tmp_path):
    (tmp_path / "a.txt").write_text("word " * 1_000_000)
    dataset = data_for(tmp_path / "a.txt").train_dataset
    row = dataset[5]["input_ids"]
    assert len(pickled := pickle.dumps(dataset)) < 5000
    assert pickle.loads(pickled)[5]["input_ids"].equal(row)


@pytest.mark.parametrize(("task_bytes", "batch_size"), [(97, 50), (1000, 1), (10**6, 333)])
def test_rows_do_not_depend_on_shard_or_batch_size(tmp_path, monkeypatch, task_bytes, batch_size):
    texts = [f"w{number}" for number in range(1001)]
    whole = data_for(write_jsonl(tmp_path / "a.jsonl", texts)).train_dataset.identity()
    monkeypatch.setattr(files, "TASK_BYTES", task_bytes)
    monkeypatch.setattr(encoder, "BATCH_SIZE", batch_size)
    data = data_for(write_jsonl(tmp_path / "b.jsonl", texts), cache_dir=tmp_path / "other")
    assert stream_of(data) == [id_ for text in texts for id_ in [*text.encode(), 256]]
    assert data.train_dataset.identity() == whole


def test_one_document_divided_among_tasks(tmp_path, cache, monkeypatch):
    text = "\n".join(TEXTS)
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    monkeypatch.setattr(files, "TASK_BYTES", 101)
    data = data_for(tmp_path / "a.txt", add_bos=True)
    assert stream_of(data) == [256, *text.encode(), 256]
    assert len(list(cache.glob("tokens/*/*.bin"))) > 50
    assert "1 document," in str(data)


@dataclass
class Watched(Corpus):
    """Notes each time that it is read and, if told to, stalls in the middle."""

    log: Path
    stall: float = 0
    version: str | None = "1"

    def key(self):
        return self.version

    def read(self, part):
        yield from TEXTS[:100]
        with self.log.open("a") as log:
            log.write("read\n")
        time.sleep(self.stall)
        yield from TEXTS[100:]


class OwnDM(LMDataModule):
    def __init__(self, corpus):
        super().__init__(**SETTINGS)
        self.corpus = corpus

    def make_corpus(self):
        return self.corpus


def build(log, stall):
    return stream_of(OwnDM(Watched(log, stall)))


def test_two_processes_share_one_build(tmp_path):
    log = tmp_path / "log"
    assert finish([start(build, log, 1.5) for _ in range(2)]) == [TOKENS, TOKENS]
    assert log.read_text() == "read\n"


def test_the_run_after_a_kill_is_right(tmp_path, cache):
    log = tmp_path / "log"
    process, _ = start(build, log, 600)
    while process.is_alive() and not log.exists():
        time.sleep(0.01)
    os.kill(process.pid, signal.SIGKILL)
    process.join()
    assert list(cache.rglob("*.tmp"))
    assert build(log, 0) == TOKENS
    assert not list(cache.rglob("*.tmp"))


def build_with_no_room(path):
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
    with pytest.raises(ValueError, match="Could not write the cache.*cache_dir="):
        data_for(path).prepare_data()


def test_the_run_after_a_failed_write_is_right(corpus):
    finish([start(build_with_no_room, corpus)])
    assert stream_of(data_for(corpus)) == TOKENS


def test_a_corpus_with_no_key_is_not_cached(tmp_path, cache):
    for runs in (1, 2):
        data = OwnDM(Watched(tmp_path / "log", version=None))
        data.prepare_data()
        assert stream_of(data) == TOKENS
        assert (tmp_path / "log").read_text() == "read\n" * runs
    assert not list(cache.iterdir())
