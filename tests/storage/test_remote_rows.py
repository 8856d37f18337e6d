"""Rows read in place are those of the local files."""

import struct
from functools import partial

import numpy as np
import pytest
import torch

from lm_datamodules import BestFit, MixtureDM, Packed, PerDocument, Sliding, TokenFilesDM
from lm_datamodules.errors import UserError

from support import quiet_trainer
from support.processes import finish, start
from support.restarts import Leg, run_legs
from support.training import Recorder

QUICK = {"retry_config": {"backoff": {"init_backoff": 0.005, "max_backoff": 0.05}}}


@pytest.fixture(autouse=True)
def ranges_only(monkeypatch):
    """A local copy would keep rows from meeting these faults."""
    monkeypatch.setenv("LM_DATAMODULES_COPY_GB", "0")


@pytest.fixture
def copies(s3, tmp_path):
    """Three Megatron shards, in a folder and in a bucket."""
    rng, folder = np.random.default_rng(0), tmp_path / "shards"
    folder.mkdir()
    for number, count in enumerate([600, 40, 7]):
        lengths = rng.integers(2, 12, count).astype("<i4")
        rng.integers(0, 256, lengths.sum()).astype("<u2").tofile(folder / f"{number}.bin")
        offsets = np.array([*(lengths.cumsum() - lengths) * 2, *range(count + 1)], "<i8")
        header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1)
        (folder / f"{number}.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes())
    return folder, s3.put(folder, "shards")


def data_at(place, **options):
    defaults = {"seq_len": 16, "batch_size": 8, "split": (0.9, 0.1), "storage_options": QUICK}
    return TokenFilesDM(place, **defaults | options)


def batches_of(data):
    data.setup()
    val = data.val_dataloader()
    loaders = data.train_dataloader(), *(val.values() if isinstance(val, dict) else [val])
    return [
        {key: value.tolist() for key, value in batch.items() if torch.is_tensor(value)}
        for loader in loaders
        for batch in loader
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 2},
        {"chunking": Packed(isolate_documents=True, keep_tail=True)},
        {"chunking": BestFit()},
        {"chunking": PerDocument()},
        {"chunking": Sliding(20)},
        {"chunking": Packed(isolate_documents=True), "max_train_tokens": 1000},
    ],
    ids=str,
)
def test_batches_are_the_local_ones(copies, options):
    folder, url = copies
    expected = batches_of(data_at(folder, **options | {"num_workers": 0}))
    assert len(expected) > 5
    assert batches_of(data_at(url, **options)) == expected


def test_a_mixture_of_a_bucket_and_a_folder(copies):
    local, mixed = (
        MixtureDM({"a": data_at(copies[0]), "b": data_at(place, seed=1)}, seq_len=16, batch_size=8)
        for place in copies
    )
    assert batches_of(mixed) == batches_of(local)
    assert mixed.train_dataset.is_remote


def test_reading_ahead_does_not_end_the_epoch(copies):
    seen = []
    for data in map(data_at, copies):
        loader = data.train_dataloader()
        next(iter(loader))
        seen.append([[batch["input_ids"].tolist() for batch in loader] for _ in range(2)])
    assert seen[0] == seen[1]


def test_packed_rows_need_only_their_own_bytes(s3, copies):
    with s3.behind_proxy() as proxy:
        data = data_at(copies[1], split=(1, 0))
        dataset = data.train_dataset
        proxy.reset()
        assert "647 documents" in dataset.summary()
        assert not proxy.log()
        tokens = sum(batch["input_ids"].numel() for batch in data.train_dataloader())
        assert all(target.endswith(".bin") for _, target, _ in proxy.log())
        # A busy machine makes stragglers, so each range counts once.
        ranges = [asked.removeprefix("bytes=").split("-") for *_, asked in set(proxy.log())]
        assert sum(int(last) + 1 - int(first) for first, last in ranges) == 2 * tokens


def test_a_shard_replaced_during_the_run_stops_the_loader(s3, copies):
    loader = data_at(copies[1]).train_dataloader()
    s3.store.put("shards/0.bin", (copies[0] / "0.bin").read_bytes()[::-1])
    with pytest.raises(UserError, match=r"shards/0\.bin was replaced"):
        list(loader)


def test_two_ranks_and_a_restart_with_one_request_in_twenty_failing(s3, copies, tmp_path):
    folder, url = copies
    legs = [Leg("batch_end", after=23, ranks=2, workers=1), Leg(ranks=2, batch_size=4)]
    expected = run_legs(partial(data_at, folder), legs, tmp_path / "local", max_epochs=2)
    with s3.behind_proxy(drop=0.02, throttle=0.015, cut=0.015) as proxy:
        assert run_legs(partial(data_at, url), legs, tmp_path / "remote", max_epochs=2) == expected
        assert all(proxy.counts()[fault] for fault in ("drop", "throttle", "cut"))


def fit_after_reading(place):
    data = data_at(place, num_workers=1)
    data.train_dataset[0]
    model = Recorder(lambda batch: batch["input_ids"].tolist())
    trainer = quiet_trainer(devices=2, strategy="ddp_fork", max_steps=5)
    trainer.fit(model, data)
    return model.table.tolist()


def test_ranks_forked_from_a_process_that_has_read(copies):
    local, remote = (finish([start(fit_after_reading, place)]) for place in copies)
    assert remote == local
