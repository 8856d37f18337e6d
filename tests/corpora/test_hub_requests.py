"""Rate limits, failed listings, the requests of many ranks, and local copies."""

import os
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from lm_datamodules import HuggingFaceDM, Packed
from lm_datamodules.sources import hub as hub_source

from support import quiet_trainer, stream_of, write_jsonl
from support.processes import run_ranks
from support.training import Recorder

BYTES = {"tokenizer": "byte", "chunking": Packed(keep_tail=True), "split": (1, 0)}


@pytest.fixture
def repo(tmp_path):
    (folder := tmp_path / "me/mine").mkdir(parents=True)
    write_jsonl(folder / "train.jsonl", ["old " * 200])
    return folder


@pytest.fixture
def served(hub, repo, tmp_path, monkeypatch):
    """Notes each request, and answers with the status that `refuse` gives for its path, if any."""
    hub.handler.root = tmp_path
    state = SimpleNamespace(paths=[], waits=[], refuse=lambda path: None)
    serve = hub.handler.do_GET

    def handle(request):
        state.paths.append(request.path)
        if status := state.refuse(request.path):
            return request.reply(status, b"", {"RateLimit": '"api";r=0;t=200'})
        return serve(request)

    hub.handler.do_GET = hub.handler.do_HEAD = hub.handler.do_POST = handle
    monkeypatch.setattr(
        hub_source, "time", SimpleNamespace(sleep=state.waits.append, time=time.time)
    )
    return state


def text_of(dataset="me/mine"):
    return bytes(stream_of(HuggingFaceDM(dataset, **BYTES))[:3])


@pytest.mark.parametrize("endpoint", ["/api/", "/revision/", "/paths-info/"])
def test_a_rate_limit_is_waited_out(served, endpoint):
    served.refuse = lambda path: endpoint in path and not served.waits and 429
    assert text_of() == b"old"
    assert served.waits == [201]


def test_a_rate_limit_that_stays_is_an_error(served):
    served.refuse = lambda path: 429
    with pytest.raises(ValueError, match="me/mine.*429"):
        text_of()
    assert served.waits == [201] * 3


def test_a_failed_listing_leaves_the_cached_commit_usable(served, repo, monkeypatch, caplog):
    assert text_of() == b"old"
    write_jsonl(repo / "train.jsonl", ["new"])
    served.refuse = lambda path: "/paths-info/" in path and 429
    assert text_of() == b"old"
    assert "the last that was listed" in caplog.text
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert text_of() == b"old"
    served.refuse = lambda path: None
    assert text_of() == b"new"


def start_run(cache, nodes):
    # Each node has a cache of its own.
    cache_dir = cache / os.environ["GROUP_RANK"]
    data = HuggingFaceDM(
        "me/mine", seq_len=8, batch_size=1, split_by="position", cache_dir=cache_dir
    )
    if nodes == 1:
        assert data.vocab_size == 50257
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = quiet_trainer(strategy="ddp", devices=devices, num_nodes=nodes)
    trainer.validate(Recorder(lambda batch: None), data, verbose=False)
    return data.val_dataset.identity()


def test_requests_do_not_grow_with_the_ranks(served, shared, cache):
    def requests(ranks, nodes):
        for note in cache.glob("*/listings/*.json"):
            if '"answer"' in note.read_text():
                note.unlink()
        served.paths.clear()
        identities = run_ranks(start_run, ranks, cache, nodes, nodes=nodes)
        return identities[-1], sorted(path for path in served.paths if "/api/" in path)

    cold, _ = requests(2, nodes=2)
    identity, alone = requests(1, nodes=1)
    assert identity == cold
    assert any("gpt2" in path for path in alone)
    assert requests(2, nodes=1) == requests(2, nodes=2) == (identity, alone)


@pytest.mark.parametrize("name", ["../me/mine", "../link", "../link/../mine", "../above/mine"])
def test_a_local_copy_by_any_path(repo, tmp_path, monkeypatch, name):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    (tmp_path / "link").symlink_to(repo)
    (tmp_path / "above").symlink_to(repo.parent)
    monkeypatch.chdir(repo.parent)
    assert text_of(name) == text_of(tmp_path / name[3:]) == b"old"
