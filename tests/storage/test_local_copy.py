"""The local copy of remote tokens saves requests, and never changes a row."""

import os
import resource
import shutil
import signal
import threading
from itertools import chain, islice, repeat
from types import SimpleNamespace

import numpy as np
import pytest

from lm_datamodules import BestFit, ChatDM, MixtureDM, TokenFilesDM
from lm_datamodules.errors import UserError
from lm_datamodules.loading import loaders
from lm_datamodules.loading.dataset import RowDataset
from lm_datamodules.storage import local_copy
from lm_datamodules.storage.pages import Pages

from support.commands import run
from support.processes import finish, start
from support.proxy import Proxy

# Three large reads, and a last page that is not full.
IDS = np.random.default_rng(0).integers(0, 50_000, 9_000_123).astype("<u2")
ROW_BYTES, BATCH = 2 * 1000, 32
# Enough batches to start a copy, once `start_early` has made the tests quicker.
ENOUGH = 3


@pytest.fixture(autouse=True)
def start_early(monkeypatch):
    monkeypatch.setattr(local_copy, "_LEAST_ROWS", 2 * BATCH)
    monkeypatch.setattr(loaders, "_AHEAD_BATCHES", 2)


@pytest.fixture
def bucket(s3, tmp_path):
    IDS.tofile(file := tmp_path / "ids.bin")
    url = s3.put(file, "ids.bin")
    with s3.behind_proxy() as proxy:
        yield SimpleNamespace(url=url, file=file, proxy=proxy)


def data_at(place, **options):
    return TokenFilesDM(
        place, dtype="uint16", seq_len=1000, batch_size=BATCH, split=(1, 0), **options
    )


def copying():
    return [thread for thread in threading.enumerate() if thread.name == "local copy"]


def read(data, count=20, then=lambda step: None):
    """Each batch's bytes. As in training, a step takes longer than the work behind it does."""
    batches = []
    for step, batch in enumerate(islice(data.iter_batches(), count)):
        batches.append(batch["input_ids"].numpy().tobytes())
        then(step)
        for thread in copying():
            thread.join()
    return batches


def read_at(place):
    # Also in a process of its own.
    local_copy._LEAST_ROWS, loaders._AHEAD_BATCHES = 2 * BATCH, 2
    return read(data_at(place))


def sizes(proxy):
    """Of the ranges that were asked for."""
    asked = (wanted.removeprefix("bytes=").split("-") for *_, wanted in proxy.log() if wanted)
    return [int(last) + 1 - int(first) for first, last in asked if first and last]


def large(proxy):
    return [size for size in sizes(proxy) if size > 2**19]


def copy_in(cache):
    (file,) = (one for one in cache.glob("copies/*/*") if one.suffix not in (".txt", ".lock"))
    return file


def test_a_pass_is_the_local_one_and_the_next_run_has_the_copy(bucket, monkeypatch):
    monkeypatch.setattr(local_copy, "_LEAST_ROWS", 512)
    expected = read(data_at(bucket.file), 300)
    assert read(data_at(bucket.url), 300) == expected
    assert sum(large(bucket.proxy)) == IDS.nbytes
    assert sizes(bucket.proxy).count(ROW_BYTES) < 700
    bucket.proxy.reset()
    slow, read_slowly = [], RowDataset.read
    monkeypatch.setattr(RowDataset, "read", lambda *at: slow.append(1) or read_slowly(*at))
    assert read(data_at(bucket.url), 300) == expected
    assert not large(bucket.proxy)
    assert sizes(bucket.proxy).count(ROW_BYTES) < 2 * BATCH
    assert len(slow) == 1


def test_masks_documents_and_mixtures(s3, tmp_path):
    turn = '{"messages":[{"role":"user","content":"%d?"},{"role":"assistant","content":"%d"}]}\n'
    (tmp_path / "chat.jsonl").write_text("".join(turn % (n, n * n) for n in range(300)))
    options = {"seq_len": 128, "batch_size": 64}
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    ChatDM(
        tmp_path / "chat.jsonl",
        tokenizer="byte",
        chat_template=template,
        chunking=BestFit(),
        **options,
    ).export(folder := tmp_path / "chat")

    def labels(place):
        sources = {"near": TokenFilesDM(folder), "far": TokenFilesDM(place)}
        for batch in islice(MixtureDM(sources, **options).iter_batches(), 40):
            yield batch["labels"].tolist()
            for thread in copying():
                thread.join()

    with s3.behind_proxy() as proxy:
        remote, expected = labels(s3.put(folder, "chat")), list(labels(folder))
        assert list(islice(remote, 35)) == expected[:35]
        proxy.reset()
        assert list(remote) == expected[35:]
        assert not proxy.log()


def test_a_short_look_copies_nothing(bucket, cache, monkeypatch):
    monkeypatch.setattr(local_copy, "_LEAST_ROWS", 512)
    read(data_at(bucket.url), 4)
    data = TokenFilesDM(bucket.url, dtype="uint16", seq_len=1000, max_eval_samples=64)
    assert list(data.val_dataloader())
    assert not large(bucket.proxy)
    assert not (cache / "copies").exists()


def test_only_the_tokens_in_use_are_copied(bucket):
    assert read(data_at(bucket.url, max_train_tokens=2**20))
    assert large(bucket.proxy) == [2**21]


@pytest.mark.parametrize(("limit", "free"), [("0", 2**40), ("0.01", 2**40), ("", 2**30)])
def test_tokens_that_do_not_fit_are_read_in_ranges(bucket, monkeypatch, caplog, limit, free):
    monkeypatch.setenv("LM_DATAMODULES_COPY_GB", limit)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    assert read(data_at(bucket.url), 2 * ENOUGH) == read(data_at(bucket.file), 2 * ENOUGH)
    assert not large(bucket.proxy)
    assert caplog.text.count("there is room for") == (limit != "0")


def test_a_copy_stops_before_the_disk_is_full(bucket, monkeypatch, caplog):
    free = chain([2**40], repeat(2**20))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=next(free)))
    assert read(data_at(bucket.url), ENOUGH) == read(data_at(bucket.file), ENOUGH)
    assert not large(bucket.proxy)
    assert "the disk is filling up" in caplog.text


def test_a_limit_that_is_no_number(bucket, monkeypatch):
    monkeypatch.setenv("LM_DATAMODULES_COPY_GB", "10GB")
    with pytest.raises(UserError, match="LM_DATAMODULES_COPY_GB=10GB"):
        read_at(bucket.url)


def test_two_jobs_fetch_each_byte_once(bucket):
    jobs = [start(read_at, bucket.url) for _ in range(2)]
    assert finish(jobs) == [read_at(bucket.file)] * 2
    assert sum(large(bucket.proxy)) == IDS.nbytes


def read_until_writes_fail(url, limit, how):
    """From the first write of a copy on, a file cannot be written past `limit`."""

    def write(*arguments, write=Pages.write):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        try:
            write(*arguments)
        finally:
            if how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)

    Pages.write = write
    return read_at(url)


# Inside a page of tokens, and inside the first chunk's checksums.
@pytest.mark.parametrize(("how", "limit"), [("full", 5_000_001), ("killed", 18_001_920 + 1003)])
def test_a_write_that_is_cut_off(bucket, how, limit):
    expected, job = read_at(bucket.file), start(read_until_writes_fail, bucket.url, limit, how)
    if how == "killed":
        job[0].join()
        assert job[0].exitcode == -signal.SIGKILL
    else:
        assert finish([job]) == [expected]
    assert read_at(bucket.url) == expected
    bucket.proxy.reset()
    assert read_at(bucket.url) == expected
    assert sizes(bucket.proxy).count(ROW_BYTES) < 2 * BATCH


def test_an_object_replaced_between_runs(s3, bucket, cache):
    read_at(bucket.url)
    old = copy_in(cache)
    IDS[::-1].tofile(bucket.file)
    s3.put(bucket.file, "ids.bin")
    assert read_at(bucket.url) == read_at(bucket.file)
    shutil.copy(copy_in(cache), old)
    IDS.tofile(bucket.file)
    s3.put(bucket.file, "ids.bin")
    assert read_at(bucket.url) == read_at(bucket.file)


def test_an_object_replaced_before_it_is_copied(s3, bucket, cache):
    def replace(step):
        assert step == 0
        s3.store.put("ids.bin", IDS[::-1].tobytes())

    with pytest.raises(UserError, match=r"ids\.bin was replaced"):
        read(data_at(bucket.url), then=replace)
    for thread in copying():
        thread.join()
    assert not any(copy_in(cache).read_bytes())


def test_a_server_that_gives_no_version_gets_no_copy(tmp_path, cache, caplog):
    IDS[:600_000].tofile(tmp_path / "ids.bin")
    with Proxy(tmp_path, bare=True) as web:
        assert read(data_at(f"{web.url}/ids.bin"), ENOUGH) == read_at(tmp_path / "ids.bin")[:ENOUGH]
    assert "no ETag" in caplog.text
    assert not list(cache.glob("copies/*/*"))


def flip_bits(file):
    np.memmap(file, np.uint8)[2**24 : IDS.nbytes : 4001] ^= 1


@pytest.mark.parametrize(
    ("damage", "step"),
    [(flip_bits, None), (flip_bits, 2), (lambda file: os.truncate(file, 9_000_000), None)],
    ids=["bits", "bits during a run", "cut short"],
)
def test_damage_is_never_served_and_is_repaired(bucket, cache, damage, step):
    read_at(bucket.url)
    intact = (file := copy_in(cache)).read_bytes()
    if step is None:
        damage(file)
    batches = read(data_at(bucket.url), 120, lambda at: at == step and damage(file))
    assert batches == read(data_at(bucket.file), 120)
    assert file.read_bytes() == intact


def test_the_cache_command_lists_a_copy_and_removes_it_under_a_run(s3, bucket, cache, capsys):
    read_at(bucket.url)
    run("cache")
    (line,) = (line for line in capsys.readouterr().out.splitlines() if s3.url in line)
    assert "18.0MB" in line
    remove = "cache", "--remove", line.split()[0]
    assert read(data_at(bucket.url), then=lambda at: at == 2 and run(*remove)) == read_at(
        bucket.file
    )
    assert not list(cache.glob("copies/*/source.txt"))
