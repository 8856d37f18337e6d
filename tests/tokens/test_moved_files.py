"""Files are recognised by their content, wherever they are and whatever their times."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from lm_datamodules import Packed, TextFilesDM
from lm_datamodules.errors import UserError
from lm_datamodules.sources import contents, files
from lm_datamodules.sources.text_file import TextFile
from lm_datamodules.tokens import prepare
from lm_datamodules.tokens.shard_writer import ShardTask

from support import sentences, stream_of, write_jsonl

TEXTS = sentences(300)
SETTINGS = {"tokenizer": "byte", "split": (1, 0), "chunking": Packed(keep_tail=True)}


def tokens(path, **options):
    return stream_of(TextFilesDM(path, **SETTINGS | options))


def expected(texts):
    return [id_ for text in texts for id_ in [*text.encode(), 256]]


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def shout(record):
    return record["text"].upper()


@pytest.fixture
def corpus(tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    for number in range(3):
        write_jsonl(folder / f"{number}.jsonl", TEXTS[100 * number : 100 * number + 100])
    return folder


@pytest.fixture
def hashed(monkeypatch):
    spans, original = [], contents._hash
    monkeypatch.setattr(contents, "_hash", lambda some: spans.extend(some) or original(some))
    return spans


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"transform": shout},
        {"tokenizer": "char"},
        {"split": (0.75, 0.25)},
        {"max_train_tokens": 99},
    ],
)
def test_copied_touched_and_renamed_files(corpus, cache, monkeypatch, hashed, options):
    first = tokens(corpus, **options)
    monkeypatch.delattr(ShardTask, "__call__")
    monkeypatch.delattr(TextFile, "byte_blocks")
    copy = shutil.copytree(corpus, corpus.with_name("copy"))
    shutil.rmtree(corpus)
    assert tokens(copy, **options) == first
    hashed.clear()
    (copy / "0.jsonl").touch()
    (copy / "2.jsonl").rename(copy / "last.jsonl")
    assert tokens(copy, **options) == first
    assert {os.path.basename(span.path) for span in hashed} == {"0.jsonl", "last.jsonl"}
    hashed.clear()
    before = listing(cache)
    assert tokens(copy, **options) == first
    assert (hashed, listing(cache)) == ([], before)


def test_other_bytes_order_or_extension_get_their_own_tokens(tmp_path):
    a, b = write_jsonl(tmp_path / "a.jsonl", ["aa"]), write_jsonl(tmp_path / "b.jsonl", ["bb"])
    assert tokens([a, b]) == expected(["aa", "bb"])
    assert tokens([b, a]) == expected(["bb", "aa"])
    assert tokens(a) == expected(["aa"])
    (table := tmp_path / "c.csv").write_text("text\ncc\n")
    assert tokens(table) == expected(["cc"])
    assert tokens(shutil.copy(table, tmp_path / "c.txt")) == expected([table.read_text()])


def test_an_entry_with_no_note_gets_one_and_may_then_move(corpus, cache, monkeypatch):
    tokens(corpus)
    shutil.rmtree(cache / "contents")
    monkeypatch.delattr(ShardTask, "__call__")
    assert tokens(corpus) == tokens(corpus.rename(corpus.with_name("moved"))) == expected(TEXTS)


def test_a_cache_that_cannot_be_written_to(corpus, cache, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    tokens(corpus)
    before = listing(cache)
    monkeypatch.setattr("lm_datamodules.cache.make_cache_folder", refuse)
    monkeypatch.setattr(contents, "write_json", refuse)
    assert tokens(corpus.rename(corpus.with_name("moved"))) == expected(TEXTS)
    assert listing(cache) == before


def test_a_removed_store_is_built_again_and_recognised_again(corpus, cache, monkeypatch):
    tokens(corpus)
    tokens(moved := corpus.rename(corpus.with_name("moved")))
    shutil.rmtree(cache / "tokens")
    assert tokens(moved) == expected(TEXTS)
    monkeypatch.delattr(ShardTask, "__call__")
    assert tokens(moved.rename(corpus)) == expected(TEXTS)


def test_a_limit_hashes_only_what_it_rests_on(corpus, monkeypatch, hashed):
    monkeypatch.setattr(files, "TASK_BYTES", 500)
    monkeypatch.setattr(files, "BLOCK_BYTES", 10)
    assert tokens(corpus, max_train_tokens=600) == expected(TEXTS)[:600]
    (span,) = hashed
    assert 600 < span.stop < 2000 < os.path.getsize(span.path)
    write_jsonl(corpus / "0.jsonl", [*TEXTS[:3], TEXTS[3].swapcase(), *TEXTS[4:100]])
    edited = expected([*TEXTS[:3], TEXTS[3].swapcase(), *TEXTS[4:]])[:600]
    assert tokens(corpus, max_train_tokens=600) == edited != expected(TEXTS)[:600]


def test_a_limit_early_in_a_large_undivided_file_hashes_nothing(corpus, monkeypatch, hashed):
    monkeypatch.setattr(prepare, "_CHEAP_BYTES", 100)
    assert tokens(corpus, max_train_tokens=10) == expected(TEXTS)[:10]
    assert not hashed


def test_an_executor_does_the_hashing(corpus, monkeypatch):
    class Watched(ThreadPoolExecutor):
        def submit(self, function, *arguments):
            sent.extend(*arguments or [()])
            return super().submit(function, *arguments)

    sent = []
    monkeypatch.setattr(contents, "_SPAN_BYTES", 1000)
    with Watched(2) as pool:
        TextFilesDM(corpus, **SETTINGS).prepare_data(executor=pool)
    size = sum(file.stat().st_size for file in corpus.iterdir())
    assert sum(span.stop - span.start for span in sent) == size


@pytest.mark.parametrize("by_variable", [False, True])
def test_a_url_is_no_cache(corpus, monkeypatch, by_variable):
    url = "s3://key:hush@bucket/cache"
    monkeypatch.setenv("LM_DATAMODULES_CACHE", url)
    with pytest.raises(UserError, match="export") as caught:
        tokens(corpus, cache_dir=None if by_variable else url)
    assert "hush" not in str(caught.value)
