import logging
from fractions import Fraction
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_datamodules import BestFit, CausalLM, MixtureDM, PerDocument, PromptDM, TextFilesDM
from lm_datamodules.loading.interleaving import Interleaving

from support import quiet_trainer, sentences, write_jsonl
from support.tokenizers import small_tokenizer
from support.training import Recorder, numbered_data, numbers_of, write_numbered

SIZES = {"a": 30, "b": 10, "c": 7}


@pytest.fixture
def source(tmp_path):
    """Source "a" has the rows 1000 and up, "b" 2000 and up, and so on."""
    for number, (name, size) in enumerate(SIZES.items(), 1):
        write_numbered(tmp_path / f"{name}.txt", size, first=number * 1000)
    return lambda name, **options: numbered_data(tmp_path / f"{name}.txt", **options)


def rows_of(data, count):
    rows = (row for batch in data.iter_batches() for row in numbers_of(batch))
    return list(islice(rows, count))


def assert_whole_passes(rows):
    for number, size in enumerate(SIZES.values(), 1):
        own = [row for row in rows if row // 1000 == number]
        passes = [tuple(own[at : at + size]) for at in range(0, len(own), size)]
        assert all(len(set(one)) == len(one) for one in passes)
        assert len(set(passes)) == len(passes) > 1


def worst_error(rows, shares):
    taken = np.array(rows)[:, None] // 1000 == np.arange(1, len(shares) + 1)
    return np.abs(taken.cumsum(axis=0) - np.arange(1, len(rows) + 1)[:, None] * shares).max()


@given(
    st.lists(st.integers(0, 30) | st.integers(1, 10**12), min_size=1, max_size=25).filter(any),
    st.sampled_from([0, 10**6, 10**15]),
)
def test_every_prefix_is_within_two_rows_of_its_shares(weights, first):
    shares = {str(name): Fraction(weight, sum(weights)) for name, weight in enumerate(weights)}
    mix = Interleaving(shares)
    counts = mix.counts(first)
    turns = sorted(
        (at, name, count)
        for name, which, before in mix.assign(first + np.arange(200))
        for at, count in zip(which.tolist(), before.tolist(), strict=True)
    )
    assert [at for at, _, _ in turns] == list(range(200))
    for at, name, count in turns:
        assert count == counts[name]
        counts[name] += 1
        assert max(abs(counts.get(n, 0) - s * (first + at + 1)) for n, s in shares.items()) < 2


def test_each_source_goes_through_its_own_passes(source):
    data = MixtureDM([source(name) for name in SIZES], [0.5, 0.2, 0.3], batch_size=7, seed=4)
    rows = rows_of(data, 300)
    assert worst_error(rows, [0.5, 0.2, 0.3]) < 2
    assert_whole_passes(rows)
    same = MixtureDM([source(name) for name in SIZES], [5, 2, 3], batch_size=2, seed=4)
    assert rows_of(same, 300) == rows


def test_without_weights_an_epoch_holds_each_row_once(source):
    data = MixtureDM([source(name, batch_size=1) for name in SIZES])
    rows = [row for batch in data.train_dataloader() for row in numbers_of(batch)]
    assert sorted(rows) == [int(bytes(row["input_ids"].tolist())) for row in data.train_dataset]


def test_sources_of_one_size_do_not_move_in_step(source):
    rows = rows_of(MixtureDM({1: source("a"), 2: source("a")}, {1: 1, 2: 1}), 60)
    assert sorted(rows[::2]) == sorted(rows[1::2])
    assert rows[::2] != rows[1::2]


def test_a_renamed_source_goes_on_and_a_replaced_one_starts_alone(source):
    def mixture(sources, state=None, **options):
        sources = {name: source(file, shuffle=False) for name, file in sources.items()}
        data = MixtureDM(sources, np.ones(len(sources)), batch_size=2, **options)
        data.load_state_dict(state or {})
        return data, sorted(rows_of(data, 2))

    state = mixture({"x": "a", "y": "b"})[0].state_dict()
    assert mixture({"x": "a", "z": "b"}, state)[1] == [1001, 2001]
    assert mixture({"x": "b"}, state)[1] == [2001, 2002]
    assert mixture({"x": "a", "y": "c"}, state, on_data_change="restart")[1] == [1001, 3000]


def test_epoch_rows_and_the_summary(source, caplog):
    data = MixtureDM({"a": source("a"), "b": source("b")}, {"b": 3, "a": 1}, epoch_rows=100)
    with caplog.at_level(logging.INFO):
        quiet_trainer(max_epochs=2).fit(model := Recorder(), data)
    assert len(model.seen) == 24
    assert "25.0% of the mixture's tokens, 25% of its targets, 0.83 passes an epoch" in caplog.text
    assert "75.0% of the mixture's tokens, 75% of its targets, 7.50 passes an epoch" in caplog.text


def test_restarts_may_change_weights_and_sources(source):
    plans = [None, {"a": 1, "b": 1}, {"a": 1, "b": 0, "c": 4}, {"c": 1}, {"b": 2, "a": 1}]
    rows, checkpoint = [], None
    for number, weights in enumerate(plans, 1):
        data = source("a", batch_size=3)
        if weights:
            data = MixtureDM({name: source(name) for name in weights}, weights, batch_size=3)
        trainer = quiet_trainer(max_steps=7 * number)
        trainer.fit(model := Recorder(), data, ckpt_path=checkpoint, weights_only=True)
        trainer.save_checkpoint(checkpoint := f"{number}.ckpt")
        new = [row for _, batch in model.seen for row in batch]
        shares = np.array([(weights or {"a": 1}).get(name, 0) for name in SIZES])
        assert len(new) == 21
        assert worst_error(new, shares / shares.sum()) < 2
        rows += new
    assert_whole_passes(rows)
    changed = MixtureDM({"a": source("a"), "b": source("b", max_train_tokens=20)})
    with pytest.raises(ValueError, match='tokens .* of source "b"'):
        quiet_trainer(max_steps=99).fit(Recorder(), changed, ckpt_path=checkpoint)


@pytest.mark.parametrize("batch_format", ["hf", "xy"])
@pytest.mark.parametrize("first", [BestFit(), PerDocument()])
def test_a_row_is_the_same_in_a_mixture_of_chunkings(tmp_path, batch_format, first):
    options = {"tokenizer": "byte", "seq_len": 48, "split": (1, 0), "batch_format": batch_format}
    path = write_jsonl(tmp_path / "a.jsonl", sentences(9))
    sources = [
        TextFilesDM(path, chunking=first, **options),
        TextFilesDM(path, **options),
        PromptDM([("Q:", "A")], **options),
    ]
    mixed = MixtureDM(sources).train_dataset
    batch = mixed.batch(range(len(mixed)))
    tensors = dict(enumerate(batch)) if batch_format == "xy" else batch
    assert (2 in tensors or "position_ids" in tensors) == (first == BestFit())
    for index, row in enumerate(row for data in sources for row in data.train_dataset):
        for key, alone in (dict(enumerate(row)) if batch_format == "xy" else row).items():
            if key in tensors:
                assert tensors[key][index, : len(alone)].equal(alone)
                padding = {1: -100, "labels": -100, "attention_mask": 0}.get(key, 256)
                assert (tensors[key][index, len(alone) :] == padding).all()


def test_each_source_is_validated_and_tested_by_name(source, tmp_path):
    sources = {name: source(name, val_path=tmp_path / f"{name}.txt") for name in "ab"}
    data = MixtureDM(sources | {"c": source("c")})
    model = CausalLM({"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 1}, vocab_size=257)
    trainer = quiet_trainer()
    validated = trainer.validate(model, data, verbose=False)[0]
    tested = trainer.test(model, data, verbose=False)[0]
    assert list(data.val_dataloader()) == ["a", "b"]
    for name, alone in sources.items():
        loss = trainer.validate(model, alone, verbose=False)[0]["val/loss"]
        assert validated[f"val/{name}/loss"] == tested[f"test/{name}/loss"] == pytest.approx(loss)


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        ({"seq_len": 8}, {}, r"differ in seq_len \(textfiles: 4, textfiles_2: 8\)"),
        ({"tokenizer": small_tokenizer()}, {}, "differ in tokenizer"),
        ({"batch_format": "xy"}, {}, "differ in batch_format"),
        ({"batch_size": 3}, {}, "differ in batch_size"),
        ({}, {"seq_len": 8}, "seq_len is 4 for source"),
        ({}, {"weights": [1]}, "one number for each"),
        ({}, {"weights": [1, -1]}, "none negative"),
        ({}, {"weights": {"a": 1, "b": 1}}, "textfiles, textfiles_2"),
        ({"max_train_tokens": 2}, {}, '"textfiles_2" is too short'),
    ],
)
def test_mistakes(source, other, options, message):
    with pytest.raises(ValueError, match=message):
        MixtureDM([source("a"), source("b", **other)], **options).setup()
