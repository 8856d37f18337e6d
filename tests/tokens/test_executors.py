"""Preparing on any executor gives the same bytes, and a crash loses only unfinished tasks."""

import os
import pickle
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from distributed import Client, LocalCluster

from lm_datamodules import C4DM, Corpus, LMDataModule, TextFilesDM
from lm_datamodules.sources import files

from support import sentences, write_jsonl
from support.processes import context
from support.tokenizers import small_tokenizer

TEXTS = [text for line in sentences(600) for text in (line, "")]


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """Files that each divide into several tasks."""
    monkeypatch.setattr(files, "TASK_BYTES", 8000)
    folder = tmp_path / "text"
    folder.mkdir()
    write_jsonl(folder / "1.jsonl", TEXTS)
    pq.write_table(
        pa.table({"text": TEXTS}), folder / "2.parquet", row_group_size=100, compression=None
    )
    (folder / "3.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def dask():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster, Client(cluster) as client:
        yield client


def built(cache):
    return {
        path.relative_to(cache): path.read_bytes()
        for path in cache.glob("tokens/*/**/*")
        if path.is_file()
    }


def build(corpus, cache, executor=None, **options):
    data = TextFilesDM(
        corpus, tokenizer=small_tokenizer(), split_by="document", cache_dir=cache, **options
    )
    data.prepare_data(executor)
    return built(cache)


@pytest.mark.parametrize(
    "options", [{}, {"split": (1, 0)}, {"max_train_tokens": 7001}, {"max_train_tokens": 1}]
)
def test_the_same_bytes_on_any_executor(corpus, tmp_path, dask, options):
    alone = build(corpus, tmp_path / "alone", **options)
    assert len(alone) > 4
    with ThreadPoolExecutor(3) as threads, ProcessPoolExecutor(2, context) as processes:
        for number, executor in enumerate([threads, processes, dask.get_executor()]):
            assert build(corpus, tmp_path / str(number), executor, **options) == alone


def test_a_bad_row_beyond_the_limit_is_no_error_on_an_executor_either(tmp_path):
    first, second = (write_jsonl(tmp_path / f"{n}.jsonl", ["word " * 300_000] * 2) for n in "12")
    second.write_text(second.read_text() + "broken\n")
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as threads:
        patch.setattr(files, "TASK_BYTES", 3_000_100)
        options = {"tokenizer": "byte", "split": (1, 0)}
        data = TextFilesDM([first, second], max_train_tokens=3_100_000, **options)
        data.prepare_data(threads)
        assert len(data.train_dataset.by_source[""].store) == 3_100_000
        with pytest.raises(ValueError, match="2.jsonl, line 3"):
            TextFilesDM([first, second], **options).prepare_data(threads)


def test_a_limit_on_an_executor_still_downloads_one_file(hub):
    with ThreadPoolExecutor(4) as threads:
        C4DM(tokenizer="byte", max_train_tokens=1000, max_eval_tokens=1000).prepare_data(threads)
    assert len(hub.downloads()) == 2


class Watched:
    """An executor that notes each task it is given, and can make one of them kill its worker."""

    def __init__(self, executor, fatal=None, marker=None):
        self.executor, self.fatal, self.marker, self.tasks = executor, fatal, marker, []

    def submit(self, task):
        self.tasks.append(number := int(task.path.name[:6]))
        is_fatal, marker = number == self.fatal, self.marker

        def run():
            def die(_):
                if is_fatal and not (marker and os.path.exists(marker)):
                    if marker:
                        open(marker, "w").close()
                    os.kill(os.getpid(), signal.SIGKILL)

            return task(die)

        return self.executor.submit(run)


def test_a_worker_killed_in_the_middle_of_a_task(corpus, tmp_path, dask):
    marker = str(tmp_path / "died")
    executor = Watched(dask.get_executor(), 3, marker)
    whole = build(corpus, tmp_path / "alone", split=(1, 0))
    assert build(corpus, tmp_path / "cluster", executor, split=(1, 0)) == whole
    assert os.path.exists(marker)


def test_a_rerun_does_only_what_is_missing(corpus, tmp_path, dask):
    class Dying(Watched):
        def submit(self, task):
            future = super().submit(task) if len(self.tasks) < 4 else self.executor.submit(int, "x")
            future.exception()
            return future

    whole = build(corpus, tmp_path / "alone", split=(1, 0))
    cache = tmp_path / "cluster"
    with pytest.raises(ValueError, match="invalid literal"):
        build(corpus, cache, Dying(dask.get_executor()), split=(1, 0))
    shards = sorted(int(path.stem) for path in whole if path.suffix == ".bin")
    assert build(corpus, cache, rerun := Watched(dask.get_executor()), split=(1, 0)) == whole
    assert rerun.tasks == shards[4:]

    next(cache.glob("tokens/*/000002.bin")).unlink()
    assert build(corpus, cache, repair := Watched(dask.get_executor()), split=(1, 0)) == whole
    assert repair.tasks == [2]


def test_a_task_does_not_carry_the_tokenizer(corpus, tmp_path):
    sizes = []

    class Weighing(ThreadPoolExecutor):
        def submit(self, task):
            sizes.append(len(pickle.dumps(task)))
            return super().submit(task)

    with Weighing(1) as executor:
        build(corpus, tmp_path / "cache", executor)
    assert max(sizes) < 2000 < len(small_tokenizer().backend_tokenizer.to_str())


@pytest.mark.parametrize("has_folder", [False, True])
def test_workers_that_write_to_another_disk(corpus, tmp_path, has_folder):
    class Elsewhere(ThreadPoolExecutor):
        def submit(self, task):
            return super().submit(replace(task, path=tmp_path / "other" / task.path.name))

    if has_folder:
        (tmp_path / "other").mkdir()
    with Elsewhere(1) as executor, pytest.raises(ValueError, match="see at the same path"):
        build(corpus, tmp_path / "cache", executor)
    assert not list(tmp_path.rglob("manifest.json"))


def test_a_corpus_with_no_key_stays_off_the_executor():
    class Unkeyed(Corpus):
        def read(self, part):
            return ["abc"]

    class Uncached(LMDataModule):
        def make_corpus(self):
            return Unkeyed()

    data = Uncached(tokenizer="byte", split=(1, 0), seq_len=4)
    data.prepare_data(executor := Watched(None))
    assert (executor.tasks, data.train_dataset[0]["input_ids"].tolist()) == ([], [*b"abc", 256])
