"""Overlap is exact, and the step that it names holds the passage."""

import json
import random
import string
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from lm_datamodules import (
    BestFit,
    CausalLM,
    MixtureDM,
    OverlapResult,
    Packed,
    PerDocument,
    PerplexityCallback,
    Slice,
    Sliding,
    Stage,
    TextFilesDM,
    TokenFilesDM,
)
from lm_datamodules.cli.main import main
from lm_datamodules.evaluation import overlap, scan
from lm_datamodules.loading.lookup import Steps
from lm_datamodules.loading.shuffle import permute, unpermute

from support import quiet_trainer, write_jsonl
from support.commands import TINY
from support.proxy import Proxy
from support.tokenizers import small_tokenizer
from support.training import Recorder, inputs_of

OPTIONS = {"tokenizer": "byte", "seq_len": 32, "batch_size": 3, "split": (1, 0)}


def documents(seed, count=40):
    rng = random.Random(seed)
    return ["".join(rng.choices(string.ascii_letters, k=rng.randint(30, 70))) for _ in range(count)]


def corpus(seed, **options):
    return TextFilesDM(write_jsonl(Path(f"{seed}.jsonl"), documents(seed)), **OPTIONS | options)


def rows_of(batch):
    return ["".join(map(chr, row)) for row in inputs_of(batch).tolist()]


def check_steps(data, steps, texts):
    """Any 30 tokens leave 13 in one row of 32."""
    passages = {str(number): text[:30] for number, text in enumerate(texts)}
    results = data.overlap([Slice(name, text=text) for name, text in passages.items()])
    named = 0
    for name, text in passages.items():
        assert isinstance(results[name], OverlapResult)
        (match,) = results[name].matches
        assert (results[name].fraction, match.text) == (1, text)
        grams = [text[at : at + 13] for at in range(18)]
        holding = (step for step, rows in steps if any(g in row for g in grams for row in rows))
        if (first := next(holding, None)) is not None:
            assert match.step == first
            named += 1
    assert named > len(texts) / 2


def run_of(data, count=150):
    steps = islice(data.iter_steps(), count)
    seen = [
        (at, [row for batch in step for row in rows_of(batch)]) for at, step in enumerate(steps)
    ]
    data.load_state_dict({})
    return seen


@pytest.mark.parametrize(
    "chunking",
    [Packed(), Packed(offset=3, start_with_bos=True), Sliding(7), PerDocument(), BestFit()],
    ids=str,
)
def test_the_named_step_is_the_first_to_hold_it(chunking):
    data = corpus(1, chunking=chunking, skip_steps=[(2, 5)])
    check_steps(data, run_of(data), documents(1)[:-1])


def test_steps_of_a_mixture_in_stages():
    stages = [
        Stage(tokens=960, tokens_per_step=96, weights=[5, 0, 2]),
        Stage(tokens=19200, tokens_per_step=192, weights=[1, 3, 7]),
    ]
    data = MixtureDM([corpus(seed) for seed in (1, 2, 3)], stages=stages, skip_steps=[(3, 4)])
    check_steps(data, run_of(data), [d for seed in (1, 2, 3) for d in documents(seed)[:15]])


def test_steps_of_a_trainer_that_accumulates():
    data, model = corpus(1), Recorder(rows_of)
    quiet_trainer(max_epochs=3, accumulate_grad_batches=4).fit(model, data)
    check_steps(data, model.seen, documents(1)[:-1])


@pytest.mark.parametrize("size", [5, 4097, 8192, 70001])
def test_the_shuffle_is_undone(size):
    indexes = np.arange(size)
    assert (unpermute(permute(indexes, size, "key", 1), size, "key", 1) == indexes).all()


@pytest.mark.parametrize("collides", [False, True])
@pytest.mark.parametrize("n", [1, 6, 13])
def test_against_sets_across_every_boundary(monkeypatch, n, collides):
    monkeypatch.setattr(scan, "_BLOCK", 37)
    monkeypatch.setattr(scan, "_SMALLEST_TASK", 200)
    if collides:
        real = scan.hashes_of
        monkeypatch.setattr(scan, "hashes_of", lambda *args: real(*args) % np.uint32(50))
    rng = np.random.default_rng(n)
    train, val = rng.integers(0, 3, 900), rng.integers(0, 4, 300)
    val[100:160] = train[270:330]
    for number, part in enumerate(np.split(train, 3)):
        np.save(f"train{number}.npy", part.astype(np.uint16))
    np.save("val.npy", val.astype(np.uint16))
    known = {tuple(train[at : at + n]) for at in range(901 - n)}
    hit = {at + k for at in range(301 - n) if tuple(val[at : at + n]) in known for k in range(n)}
    data = TokenFilesDM("train*.npy", val_path="val.npy", seq_len=16)
    with ThreadPoolExecutor(2) as pool:
        result = data.overlap("val", n=n, executor=pool)["val"]
    assert result.fraction == len(hit) / 300
    assert n < 13 or result.matches[0].tokens >= 60
    for match in result.matches:
        assert match.text == str(train[match.position :][: match.tokens].tolist())


def test_clean_and_repetitive_text():
    data = TextFilesDM(write_jsonl(Path("a.jsonl"), ["a" * 100_000]), **OPTIONS)
    results = data.overlap([Slice("same", text="a" * 500), Slice("clean", text="ab" * 500)])
    assert (results["same"].fraction, results["clean"].fraction) == (1, 0)
    assert results["clean"].matches == ()


def test_the_warning_is_cached(monkeypatch):
    text = Slice("mine", text=[documents(1)[3][:30], "0" * 30])
    for _ in range(2):
        trainer = quiet_trainer(
            callbacks=[PerplexityCallback(text, 8, check_overlap=True)], fast_dev_run=True
        )
        with pytest.warns(UserWarning, match="mine: 50.00%"):
            trainer.fit(CausalLM(TINY, vocab_size=257), corpus(1))
        monkeypatch.setattr(overlap, "measure", None)


def test_the_commands(capsys):
    data, text = corpus(1), documents(1)[0][:30]
    step = next(at for at, rows in run_of(data) if any(text in row for row in rows)) // 2
    config = {"class_path": "TextFilesDM", "init_args": OPTIONS | {"path": "1.jsonl"}}
    Path("run.yaml").write_text(json.dumps({"data": config, "trainer": {"devices": 2}}))
    Path("test.txt").write_text(text)
    main(["overlap", "--config", "run.yaml", "--slices", "test.txt", "--json"])
    (match,) = json.loads(capsys.readouterr().out)["results"]["test.txt"]["matches"]
    assert (match["step"], match["document"]) == (step, 0)
    assert match["place"].endswith("1.jsonl:1")
    main(["inspect", "--config", "run.yaml", "--find", text])
    assert f"at steps {step}, " in capsys.readouterr().out


def test_a_text_is_found_whatever_its_edges():
    from lm_datamodules.evaluation.scan import find_text

    line = "Then the other one said that there was nothing in the house of the mother."
    path = write_jsonl(Path("a.jsonl"), [line])
    data = TextFilesDM(path, **OPTIONS | {"tokenizer": small_tokenizer()})
    for start in range(12):
        text = line[start : len(line) - start]
        store = data.train_dataset.by_source[""].store
        ((first, stop),), _ = find_text(text, data._tokenizer, store)
        assert text in data.decode(store.read(first, stop))


@pytest.mark.parametrize(
    "options",
    [
        {"chunking": Packed(random_offset=True)},
        {
            "stages": [
                Stage(tokens=1200, tokens_per_step=24, seq_len=8),
                Stage(tokens=9600, tokens_per_step=96, seq_len=32),
            ]
        },
    ],
)
def test_rows_that_move_or_are_cut_hold_what_is_said(options):
    data = corpus(1, **options)
    seen, steps = dict(run_of(data)), Steps(data._plan_ahead())
    for start in range(40, 1500, 97):
        text = "".join(map(chr, data.train_dataset.by_source[""].store.read(start, start + 20)))
        sightings = steps.sightings("", [start], 20, 13, 2)
        assert len(sightings) == 2
        for step, first, stop, _ in sightings:
            assert any(text[first:stop] in row for row in seen[step])


def test_tokens_at_a_url(monkeypatch):
    monkeypatch.setattr(scan, "_REQUEST", 1000)
    Path("files").mkdir()
    np.arange(5000, dtype=np.uint16).tofile("files/a.bin")
    np.r_[990:1010, 6000:6020].astype(np.uint16).tofile("files/b.bin")
    with Proxy(Path("files").absolute()) as server:
        train, val = (f"{server.url}/{name}.bin" for name in "ab")
        result = TokenFilesDM(train, val_path=val, dtype="uint16", seq_len=8).overlap("val")["val"]
    assert (result.fraction, result.matches[0].position) == (0.5, 990)
