"""A server that refuses, resets or is silent for a while. The clock is a short one."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import numpy as np
import pytest

from lm_datamodules import TokenFilesDM
from lm_datamodules.errors import UserError
from lm_datamodules.storage import locate

from support import quiet_trainer
from support.proxy import Proxy
from support.training import Recorder

CONTENT = (np.arange(200_000) % 251).astype("<u2").tobytes()
QUICK = {"backoff": {"init_backoff": 0.01, "max_backoff": 0.2}}
OUTAGES = {
    "503": {"throttle": 1, "status": 503},
    "429": {"throttle": 1, "status": 429, "retry_after": "1"},
    "refused": {"is_down": True},
}


@pytest.fixture
def web(tmp_path):
    (tmp_path / "ids.bin").write_bytes(CONTENT)
    with Proxy(tmp_path) as proxy:
        yield proxy


def ids_at(web, **retries):
    return locate(f"{web.url}/ids.bin?sig=hunter22", {"retry_config": QUICK | retries})


def said(caplog):
    return [one.message for one in caplog.records if one.name == "lm_datamodules"]


@pytest.mark.parametrize("outage", OUTAGES)
def test_a_fit_ends_as_the_unbroken_one(web, tmp_path, caplog, monkeypatch, outage):
    # A local copy would hide the outage.
    monkeypatch.setenv("LM_DATAMODULES_COPY_GB", "0")

    def fit(place, at_step_3):
        def record(batch):
            if trainer.global_step == 3:
                at_step_3()
            return batch["input_ids"].tolist()

        options = {"storage_options": {"retry_config": QUICK}, "split": (1, 0)}
        data = TokenFilesDM(place, dtype="uint16", seq_len=16, batch_size=64, **options)
        (trainer := quiet_trainer(max_steps=20)).fit(model := Recorder(record), data)
        return model.table.tolist()

    def come_back():
        # A busy machine may not have sent a request yet.
        deadline = time.monotonic() + 30
        while "is not available" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.05)
        web.set()

    def go_down():
        web.set(**OUTAGES[outage])
        threading.Timer(1.2, come_back).start()

    assert fit(f"{web.url}/ids.bin", go_down) == fit(tmp_path / "ids.bin", lambda: None)
    start, end = (line for line in said(caplog) if line.startswith(f"{web.url} is "))
    assert "is not available" in start
    assert outage in start
    assert "is back" in end


def test_many_readers_send_few_requests_between_them(web):
    web.set(throttle=1)
    spans = [(start, 2) for start in range(0, 2000, 4)]
    with ThreadPoolExecutor() as pool:
        began, reading = time.monotonic(), pool.submit(ids_at(web).read_ranges, spans)
        time.sleep(1.5)
        sent, took = web.counts()["requests"], time.monotonic() - began
        web.set()
        assert reading.result() == [CONTENT[start : start + 2] for start, _ in spans]
    # Those in flight at its start, and then one for each pause.
    assert sent <= 128 + 8 + took / 0.15


@pytest.mark.parametrize("form", ["seconds", "date"])
def test_retry_after_is_honoured(web, form):
    until = int(time.time()) + 2
    wait = "2" if form == "seconds" else formatdate(until, usegmt=True)
    web.set(throttle=1, times=2, retry_after=wait)
    assert ids_at(web).read(2, 2) == CONTENT[2:4]
    assert time.time() >= until - 0.01
    assert web.counts()["requests"] <= 4


@pytest.mark.parametrize(("outage", "cause"), [("503", "503"), ("refused", "Connection refused")])
def test_in_the_end_the_error_names_the_cause(web, caplog, outage, cause):
    (file := ids_at(web, retry_timeout=0.4)).size()
    web.set(**OUTAGES[outage])
    for ask in (lambda: file.read(2, 2), file.with_name("ids.idx").exists):
        with pytest.raises(UserError, match=cause) as caught:
            ask()
        assert "Range" not in str(caught.value)
        assert "hunter" not in str(caught.value) + caplog.text


def test_silence_is_waited_out(web):
    web.set(stall=1, times=14)
    options = {"client_options": {"read_timeout": "50ms"}}
    options["retry_config"] = {"backoff": {"max_backoff": 0.01}}
    assert locate(f"{web.url}/ids.bin", options).read(2, 2) == CONTENT[2:4]


def test_writes_and_listings_are_waited_for(s3):
    with s3.behind_proxy(throttle=0.5, drop=0.5, times=14) as proxy:
        folder = locate(s3.url, {"retry_config": {"backoff": {"max_backoff": 0.01}}})
        with (folder / "a").write(overwrite=False) as file:
            file.write(b"a")
        proxy.set(throttle=0.5, drop=0.5, times=14)
        assert folder.names() == ["a"]


@pytest.mark.parametrize("status", [400, 401, 403, 404])
def test_a_wrong_key_or_name_is_not_tried_again(web, status):
    web.set(throttle=1, status=status, times=1)
    with pytest.raises(UserError, match="ids.bin"):
        locate(f"{web.url}/ids.bin").read()


def test_an_address_that_never_answered_is_not_waited_for(caplog):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="Connection refused"):
            locate(f"http://127.0.0.1:{unused.getsockname()[1]}/a").size()
    assert not said(caplog)
