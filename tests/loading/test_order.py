"""The order of rows, with no Trainer."""

import multiprocessing
import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning import seed_everything

from lm_datamodules.loading.shuffle import permute

from support.processes import finish, start
from support.training import numbered_data, numbers_of, write_numbered


@pytest.fixture
def path(tmp_path):
    return write_numbered(tmp_path / "rows.txt", 103)


def rows_of(batches):
    return [row for batch in batches for row in numbers_of(batch)]


@given(st.integers(1, 70_000), st.integers(0, 2**40))
def test_a_shuffle_holds_every_row_once(size, seed):
    assert np.array_equal(np.sort(permute(np.arange(size), size, seed)), np.arange(size))


@pytest.mark.parametrize("size", [10, 5000, 10**12])
def test_any_row_is_as_likely_to_come_first_and_neighbours_part(size):
    pairs = [permute(np.arange(2), size, seed) * 5 // size for seed in range(2500)]
    counts = Counter(map(tuple, pairs))
    assert len(counts) == 25
    assert max(counts.values()) < 150


def test_each_epoch_is_new_and_drops_other_rows(path):
    loader = numbered_data(path, batch_size=10).train_dataloader()
    first, second = rows_of(loader), rows_of(loader)
    assert len(loader) == 10
    assert len(set(first)) == len(set(second)) == 100
    assert set(first) != set(second)
    data = numbered_data(path, batch_size=10)
    assert [rows_of(data.train_dataloader()) for _ in range(2)] == [first, second]
    loader.sampler.set_epoch(0)
    assert rows_of(loader) == first
    assert rows_of(islice(numbered_data(path, batch_size=10).iter_batches(), 20)) == first + second


def test_the_seed_is_the_argument_or_else_lightnings(path):
    def order(**options):
        return rows_of(numbered_data(path, **options).train_dataloader())

    assert order() == order(seed=0) != order(seed=7)
    seed_everything(7)
    assert order() == order(seed=7) != order(seed=0)
    assert order(shuffle=False) == list(range(96))


@pytest.mark.parametrize("workers", [0, 2])
def test_no_global_generator_is_touched(path, workers):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    list(numbered_data(path, num_workers=workers).train_dataloader())
    assert states() == before


def rows_from_spawned_workers(path):
    multiprocessing.set_start_method("spawn", force=True)
    return rows_of(numbered_data(path, num_workers=1).train_dataloader())


def test_spawned_workers(path):
    (rows,) = finish([start(rows_from_spawned_workers, path)])
    assert rows == rows_of(numbered_data(path).train_dataloader())


def test_evaluation_sees_each_row_once_in_equal_numbers_of_batches(tmp_path, monkeypatch):
    path = write_numbered(tmp_path / "rows.txt", 40)

    @given(st.integers(1, 45), st.integers(1, 5), st.integers(1, 6))
    def check(sample, ranks, batch_size):
        data = numbered_data(path, val_path=path, batch_size=batch_size, max_eval_samples=sample)
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        by_rank = []
        for rank in range(ranks):
            monkeypatch.setenv("RANK", str(rank))
            by_rank.append(list(data.val_dataloader()))
        (count,) = {len(batches) for batches in by_rank}
        real = [batch for batches in by_rank for batch in batches if batch["labels"].max() >= 0]
        assert len(rows_of(real)) == len(set(rows_of(real))) == min(sample, 40)
        assert max(len(batch["labels"]) for batch in real) <= batch_size
        assert len(real) == min(count * ranks, sample, 40)

    check()
