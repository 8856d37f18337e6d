"""What a release has written must keep opening, and a seed must keep its order.

Never change a value or a file that these tests hold. A new format adds its own beside them.
"""

import json
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from lm_datamodules import BestFit, Corpus, LMDataModule, MixtureDM, Packed, TextFilesDM
from lm_datamodules.loading.shuffle import permute

from support import digest, quiet_trainer, stream_of, write_jsonl
from support.training import Recorder, numbered_data, numbers_of, write_numbered

FORMAT_1 = Path(__file__).parent / "format_1"
TEXTS = ["one", "", "twö", "three and more", "4"]
PINNED = json.loads((FORMAT_1 / "orders.json").read_text())


class Texts(Corpus):
    def __init__(self, texts):
        self.texts = texts

    def key(self):
        return "fixed"

    def read(self, part):
        assert self.texts, "the cache was not used"
        return self.texts


class Fixed(LMDataModule):
    """The cache was written when this had `documents()`, and "fixed" was its `corpus_key()`."""

    def __init__(self, texts=None, **options):
        super().__init__(tokenizer="byte", seq_len=8, split=(1, 0), **options)
        self.texts = texts

    def make_corpus(self):
        return Texts(self.texts)


def mixture(folder, weights, **options):
    paths = {"a": (20, 1000), "b": (7, 2000), "c": (5, 3000)}
    sources = {n: numbered_data(write_numbered(folder / f"{n}.txt", *paths[n])) for n in paths}
    return MixtureDM(sources, weights, seed=11, **options)


def first_rows(data, batches):
    return [numbers_of(batch) for batch in islice(data.iter_batches(), batches)]


def orders(folder):
    small, large = (write_numbered(folder / f"{rows}.txt", rows) for rows in (10, 5000))
    shifted = numbered_data(large, seed=2, chunking=Packed(random_offset=True))
    sample = numbered_data(small, val_path=large, seed=3, max_eval_samples=5)
    hashed = TextFilesDM(
        write_jsonl(folder / "a.jsonl", [f"{n:04}" for n in range(60)]),
        tokenizer="byte",
        seq_len=4,
        add_eos=False,
    )
    return {
        "two passes of 10": first_rows(numbered_data(small, seed=1, batch_size=5), 4),
        "5000": first_rows(numbered_data(large, seed=1), 1),
        "a trillion": permute(np.arange(4), 10**12, "order", 1, 0).tolist(),
        "random offsets": digest(next(shifted.iter_batches())["input_ids"]),
        "evaluation sample": numbers_of(next(sample.iter_batches("val"))),
        "held out": numbers_of(next(hashed.iter_batches("val"))),
        "mixture": first_rows(mixture(folder, [0.5, 0.3, 0.2]), 3),
    }


def train(folder, weights, steps, resume=None, **options):
    model, trainer = Recorder(), quiet_trainer(max_steps=steps, accumulate_grad_batches=2)
    data = mixture(folder, weights, skip_steps=[(1, 2)], **options)
    trainer.fit(model, data, ckpt_path=resume, weights_only=True)
    trainer.save_checkpoint(folder / f"{steps}.ckpt")
    return data.state_dict(), [rows for _, rows in model.seen]


def assert_holds(state, older):
    """A later format may add keys, and keeps the values of the rest."""
    if isinstance(older, dict):
        for key in older.keys() - {"format"}:
            assert_holds(state[key], older[key])
    elif isinstance(older, list):
        for now, then in zip(state, older, strict=True):
            assert_holds(now, then)
    else:
        assert state == older


def test_the_order_for_a_seed(tmp_path):
    assert orders(tmp_path) == {key: PINNED[key] for key in PINNED if key != "resumed"}


def test_a_cache_opens_under_the_same_key(cache):
    shutil.copytree(FORMAT_1 / "cache", cache, dirs_exist_ok=True)
    tokens = [id_ for text in TEXTS if text for id_ in [*text.encode(), 256]]
    assert stream_of(Fixed(chunking=Packed(keep_tail=True))) == tokens
    data = Fixed(chunking=BestFit())
    rows = [
        data.decode(row["input_ids"]).replace("<|endoftext|>", ".") for row in data.train_dataset
    ]
    assert rows == ["three an", "d more..", "twö.4..", "one....."]
    assert "4 documents" in str(data)
    assert "1 empty row" in str(data)


def test_that_cache_serves_no_datamodule_of_another_name(cache):
    class Other(Fixed):
        pass

    shutil.copytree(FORMAT_1 / "cache", cache, dirs_exist_ok=True)
    assert stream_of(Other(["a"], chunking=Packed(keep_tail=True))) == [*b"a", 256]


def test_a_checkpoint_resumes(tmp_path):
    state = json.loads((FORMAT_1 / "state.json").read_text())
    data = mixture(tmp_path, [1, 0, 3], batch_size=3, skip_steps=[(1, 2)])
    data.load_state_dict(state)
    assert first_rows(data, 4) == PINNED["resumed"]


def test_the_run_that_format_1_holds_is_the_same_today(tmp_path):
    train(tmp_path, [5, 3, 2], steps=3, batch_size=2)
    state, _ = train(tmp_path, [1, 0, 3], steps=5, resume=tmp_path / "3.ckpt", batch_size=3)
    assert_holds(state, json.loads((FORMAT_1 / "state.json").read_text()))
    _, rows = train(tmp_path, [1, 0, 3], steps=7, resume=tmp_path / "5.ckpt", batch_size=3)
    assert rows == PINNED["resumed"]


def test_a_cache_from_a_later_release_is_left_alone(cache):
    shutil.copytree(FORMAT_1 / "cache", cache, dirs_exist_ok=True)
    (manifest,) = cache.glob("tokens/*/manifest.json")
    manifest.write_text('{"format": 2}')
    with pytest.raises(ValueError, match="format 2.*Upgrade"):
        Fixed(TEXTS).setup()
