"""With many cores, a large job runs in worker processes, and gives what one process gives."""

import json
import os

import loky
import pytest
from loky.backend import resource_tracker

from lm_datamodules import TextFilesDM
from lm_datamodules.errors import UserError
from lm_datamodules.sources import files
from lm_datamodules.tokens import build

from support import sentences
from support.processes import context
from support.tokenizers import small_tokenizer


@pytest.fixture
def workers(monkeypatch):
    """The workers that were started."""
    started, start = [], loky.backend.process.LokyProcess.start
    monkeypatch.setattr(
        loky.backend.process.LokyProcess, "start", lambda one: start(one) or started.append(one)
    )
    monkeypatch.setattr(files, "TASK_BYTES", 2000)
    monkeypatch.setattr(build, "TEXT_PER_WORKER", 1000)
    monkeypatch.setattr(build, "_usable_memory", lambda: 2 * 2**30)
    monkeypatch.setenv("LM_DATAMODULES_CORES", "8")
    yield started
    assert not any(worker.is_alive() for worker in started)


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.jsonl"
    path.write_text("".join(json.dumps({"text": line}) + "\n" for line in sentences(400)))
    return path


def shards(text, name, **options):
    cache = text.parent / name
    TextFilesDM(text, tokenizer=small_tokenizer(), cache_dir=cache, **options).prepare_data()
    return {path.relative_to(cache): path.read_bytes() for path in cache.glob("tokens/*/*.bin")}


def test_workers_write_the_same_bytes(text, workers, monkeypatch):
    with monkeypatch.context() as here:
        here.setattr(build.ShardTask, "__call__", None)
        pooled = shards(text, "pooled")
    assert (started := len(workers)) >= 2
    monkeypatch.setenv("LM_DATAMODULES_CORES", "1")
    assert pooled == shards(text, "alone")
    assert len(pooled) > 2
    assert len(workers) == started


def test_a_bad_row_gives_the_usual_error(text, workers):
    text.write_text(text.read_text() + "{broken\n")
    with pytest.raises(UserError, match="line 401: not valid JSON"):
        shards(text, "cache")
    assert workers


def test_the_job_outlives_its_workers(text, workers, monkeypatch, caplog):
    resource_tracker.ensure_running()  # a process too, but no worker
    monkeypatch.setenv("PYTHONHASHSEED", "no number, so Python does not start")
    pooled = shards(text, "pooled")
    assert "A worker process failed" in caplog.text
    monkeypatch.setenv("LM_DATAMODULES_CORES", "1")
    assert pooled == shards(text, "alone")


def test_an_interrupt_ends_the_workers(text, workers, monkeypatch):
    def interrupt(record, room):
        raise KeyboardInterrupt

    monkeypatch.setattr(build, "_fits", interrupt)
    with pytest.raises(KeyboardInterrupt):
        shards(text, "cache")
    assert workers
    assert not any(worker.is_alive() for worker in workers)


def test_a_transform_and_a_small_job_stay_in_the_process(text, workers, monkeypatch):
    seen = set()
    shards(text, "a", transform=lambda row: seen.add(os.getpid()) or row["text"], cache_key="k")
    assert seen == {os.getpid()}
    monkeypatch.setattr(build, "TEXT_PER_WORKER", 2**20)
    shards(text, "b")
    assert not workers


def prepare_as_a_large_job(text):
    files.TASK_BYTES, build.TEXT_PER_WORKER = 2000, 1000
    os.environ["LM_DATAMODULES_CORES"] = "8"
    TextFilesDM(text, tokenizer=small_tokenizer(), cache_dir=text.parent / "cache").prepare_data()


def test_a_daemon_may_have_no_workers_and_does_the_job_itself(text):
    (daemon := context.Process(target=prepare_as_a_large_job, args=[text], daemon=True)).start()
    daemon.join()
    assert daemon.exitcode == 0
    assert list(text.parent.glob("cache/tokens/*/manifest.json"))
