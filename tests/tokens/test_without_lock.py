"""Builders on nodes that do not see each other's lock, and one that is interrupted."""

import errno
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from filelock import FileLock

from lm_datamodules import Corpus, LMDataModule, Packed, TextFilesDM
from lm_datamodules.cli.main import main
from lm_datamodules.sources import files
from lm_datamodules.tokens.shard_writer import ShardTask

from support import sentences, stream_of, write_jsonl

TEXTS = sentences(200)
TOKENS = [id_ for text in TEXTS for id_ in [*text.encode(), 256]]


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    def no_lock(*args, **kwargs):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(FileLock, "acquire", no_lock)
    monkeypatch.setattr(files, "TASK_BYTES", 2000)
    return write_jsonl(tmp_path / "a.jsonl", TEXTS)


def build(corpus, limit=None):
    options = {"tokenizer": "byte", "split": (1, 0), "chunking": Packed(keep_tail=True)}
    return stream_of(TextFilesDM(corpus, max_train_tokens=limit, **options))


class Parts(Corpus):
    """Calls `midway` with the number of each part that has been half read."""

    def __init__(self, midway):
        self.midway = midway

    def key(self):
        return "1"

    def parts(self, split):
        return range(4)

    def read(self, part):
        yield from TEXTS[50 * part : 50 * part + 25]
        self.midway(part)
        yield from TEXTS[50 * part + 25 : 50 * part + 50]


def build_parts(midway):
    class PartsDM(LMDataModule):
        def make_corpus(self):
            return Parts(midway)

    return stream_of(PartsDM(tokenizer="byte", split=(1, 0), chunking=Packed(keep_tail=True)))


@pytest.mark.parametrize("second_fails", [False, True])
def test_a_second_builder_comes_in_the_middle_of_a_draft(corpus, cache, second_fails):
    tasks = []

    def midway(part):
        tasks.append(part)
        if len(tasks) == 3 and second_fails:
            with pytest.raises(MemoryError):
                build_parts(midway)
        elif len(tasks) == 3:
            assert build_parts(midway) == TOKENS
        elif len(tasks) == 4 and second_fails:
            raise MemoryError

    assert build_parts(midway) == TOKENS
    assert tasks == [0, 1, 2, 2, 3]
    assert not list(cache.glob("tokens/*/work"))


@pytest.mark.parametrize("limit", [None, *range(3000, 3008)])
def test_builders_that_race(corpus, limit):
    together = threading.Barrier(4)

    def race(_):
        together.wait()
        return build(corpus, limit)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(race, range(4))) == [TOKENS[:limit]] * 4


def test_ctrl_c_in_prepare_is_one_line_and_keeps_finished_work(corpus, monkeypatch, capsys):
    run, tasks = ShardTask.__call__, []

    def interrupted(task, on_progress):
        tasks.append(int(task.path.name[:6]))
        if len(tasks) == 2:
            raise KeyboardInterrupt
        return run(task, on_progress)

    monkeypatch.setattr(ShardTask, "__call__", interrupted)
    data = ["--data=TextFilesDM", f"--data.path={corpus}", "--data.tokenizer=byte"]
    with pytest.raises(SystemExit, match="130"):
        main(["prepare", *data, "--data.split=1-0"])
    assert "interrupted" in capsys.readouterr().err
    assert build(corpus) == TOKENS
    assert tasks.count(0) == 1
