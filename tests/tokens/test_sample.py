"""`limit_by="sample"` takes a limit's tokens from all of a split."""

import pickle
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_datamodules import BabyLMDM, MixtureDM, Packed, PromptDM, TextFilesDM, TokenFilesDM
from lm_datamodules.tokens import TokenStore, sample_of
from lm_datamodules.tokens.store import Shard

from support import sentences, stream_of, write_jsonl

BYTES = {"tokenizer": "byte", "chunking": Packed(keep_tail=True)}


@pytest.fixture
def babylm(tmp_path):
    for ending in ("train", "dev"):
        for letter, size in {"a": 50_000, "b": 30_000, "c": 20_000}.items():
            (tmp_path / f"{letter}.{ending}").write_text(letter * size)
    limits = {"max_train_tokens": 40_000, "max_eval_tokens": 40_000}
    return lambda **options: BabyLMDM(tmp_path, **BYTES | limits | options)


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_sample_has_every_source(babylm, caplog, split):
    counts = Counter(stream_of(babylm(limit_by="sample"), split))
    assert counts.total() == 40_000
    assert [counts[id_] / 40_000 for id_ in b"abc"] == pytest.approx([0.5, 0.3, 0.2], abs=0.08)
    assert "only the first" not in caplog.text


def test_a_sample_follows_the_split_seed_alone_and_keeps_short_documents_whole(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", texts := sentences(2000))

    def sample(**options):
        data = TextFilesDM(path, split=(1, 0), max_train_tokens=5000, **BYTES)
        data = MixtureDM({"a": data}, limit_by="sample", **options)
        store = pickle.loads(pickle.dumps(data.train_dataset.sources["a"])).by_source[""].store
        ids, ends = store.read(0, 5000), np.concatenate([*store.document_ends()])
        found = [data.decode(piece) for piece in np.split(ids, ends[:-1])]
        return found, store.fingerprint

    found, identity = sample()
    assert len(set(found) - {f"{text}<|endoftext|>" for text in texts}) <= 1
    assert sample(seed=5, seq_len=9) == (found, identity)
    other, other_identity = sample(split_seed=1)
    assert other != found
    assert other_identity != identity


def test_token_files_are_sampled_within_their_split(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(10_000, dtype=np.uint16))
    options = {"max_train_tokens": 320, "max_eval_tokens": 320, "limit_by": "sample"}
    data = TokenFilesDM(tmp_path / "ids.npy", chunking=Packed(keep_tail=True), **options)
    train, val = stream_of(data), stream_of(data, "val")
    assert len(set(train)) == len(set(val)) == 320
    assert min(train) < 2000 < 7000 < max(train) < 9000 <= min(val)
    # Checkpoints rely on this sample in every release.
    assert train[::80] == [560, 2740, 4980, 7160]


def test_prompts_stay_whole():
    records = [{"prompt": f"{number:03}", "target": "=" * 40} for number in range(200)]
    data = PromptDM(
        records, tokenizer="byte", split=(1, 0), max_train_tokens=450, limit_by="sample"
    )
    rows = list(data.train_dataset)
    assert [data.decode(row["labels"]) for row in rows] == ["=" * 40 + "<|endoftext|>"] * 10
    assert int(data.decode(rows[-1]["input_ids"][:3])) > 100


@given(st.data())
def test_a_sample_is_the_tokens_and_ends_of_its_store(data):
    places = st.sets(st.integers(1, 299), max_size=30)
    ends, cuts = np.array([*sorted(data.draw(places)), 300]), [0, *sorted(data.draw(places)), 300]
    shards = [
        Shard(
            "",
            b - a,
            np.arange(a, b).copy,
            (own := ends[(ends > a) & (ends <= b)] - a).copy,
            len(own),
        )
        for a, b in pairwise(cuts)
    ]
    start, limit = data.draw(st.integers(0, 50)), data.draw(st.integers(1, 229))
    sample = sample_of(
        TokenStore(shards, "", "").view(start, 280), limit, data.draw(st.integers(0, 9))
    )
    ids = sample.read(0, 300).tolist()
    assert ids == sorted(set(ids) & set(range(start, 280)))
    assert len(ids) == limit
    expected = [at + 1 for at, id_ in enumerate(ids) if id_ + 1 in ends or id_ + 1 not in ids]
    assert np.concatenate([*sample.document_ends()]).tolist() == expected
    assert sample.documents == len(expected)
