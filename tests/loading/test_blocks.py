"""Batches that are read a block at a time are those that are read one row at a time."""

import ctypes
import tempfile
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_datamodules import MixtureDM, Sliding, TokenFilesDM
from lm_datamodules.loading import loaders
from lm_datamodules.tokens import store as token_store

SHARD = st.tuples(st.integers(1, 60), st.sampled_from(["<u2", "<u2", "<u2", "<u4", "<i4"]))


def write(folder, shards, first):
    """The tokens count up, so that a row's first tells what the rest must be."""
    folder.mkdir()
    for number, (length, dtype) in enumerate(shards):
        np.save(folder / f"{number}.npy", np.arange(first, first := first + length).astype(dtype))
    return folder


def test_rows_across_shards_types_and_sources(tmp_path):
    @given(st.lists(st.lists(SHARD, max_size=5), min_size=1, max_size=3), st.integers(1, 5))
    def check(sources, batch_size):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        options = {"seq_len": 7, "split": (1, 0), "chunking": Sliding(3)}
        made = [
            TokenFilesDM(write(folder / str(n), [(30, "<u2"), *shards], 1000 * n), **options)
            for n, shards in enumerate(sources)
        ]
        for batch in islice(
            MixtureDM(made, batch_size=batch_size, with_origin=True).iter_batches(), 40
        ):
            firsts = 1000 * batch["source_index"] + 3 * batch["row_index"]
            assert batch["input_ids"].tolist() == [list(range(n, n + 7)) for n in firsts.tolist()]
            assert batch["labels"].equal(batch["input_ids"])

    check()


@pytest.mark.parametrize("is_cold", [True, False])
def test_only_rows_from_a_cold_disk_are_asked_for_ahead(tmp_path, monkeypatch, is_cold):
    asked, real = [], token_store.expect_reads

    def record(addresses, sizes, maps):
        real(addresses, sizes, maps)
        pieces = map(ctypes.string_at, addresses, sizes)
        asked.extend(np.frombuffer(piece, "<u2").tolist() for piece in pieces)

    monkeypatch.setattr(token_store, "expect_reads", record)
    monkeypatch.setattr(token_store, "_RANDOM_READS_FROM", 1)
    monkeypatch.setattr(loaders, "blocks_read", count(step=is_cold).__next__)
    folder = write(tmp_path / "tokens", [(400, "<u2"), (400, "<u2")], 0)
    batches = TokenFilesDM(folder, seq_len=8, batch_size=2, split=(1, 0)).train_dataloader()
    for batch in islice(batches, 1, None):
        assert all((row in asked) == is_cold for row in batch["input_ids"].tolist())
    assert len(asked) == 98 * is_cold
