"""Interrupted runs give the rows of unbroken ones. `--restarts 120` runs the whole matrix."""

import random
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import islice

import pytest

from lm_datamodules import BestFit, MixtureDM, Packed, PerDocument, Sliding, TextFilesDM

from support import sentences, write_jsonl
from support.restarts import STOPS, Leg, run_legs, texts_of

EPOCHS = 3
KINDS = [
    Packed(),
    Packed(random_offset=True),
    Packed(isolate_documents=True, start_with_bos=True, keep_tail=True),
    Sliding(29),
    PerDocument(),
    BestFit(),
    "mixture",
]
pytestmark = pytest.mark.filterwarnings("error:.*not resumable")


def pytest_generate_tests(metafunc):
    metafunc.parametrize("number", range(metafunc.config.getoption("--restarts")))


def make_data(folder, kind, **options):
    def source(name, chunking, **options):
        files = {"path": folder / name, "val_path": folder / "val.jsonl"}
        return TextFilesDM(**files, tokenizer="byte", seq_len=32, chunking=chunking, **options)

    if kind != "mixture":
        return source("a.jsonl", kind, **options)
    sources = {"a": source("a.jsonl", Packed()), "b": source("b.jsonl", BestFit())}
    return MixtureDM(sources, [0.6, 0.4], **options)


def draw_case(number):
    """The stop and the data go round in turn, so that 56 cases hold every pair of them."""
    rng = random.Random(number)

    def pace():
        return Leg(
            ranks=rng.choice([2, 3]) if number % 5 == 4 and rng.random() < 0.7 else 1,
            batch_size=rng.randint(1, 3),
            accumulation=rng.randint(1, 3),
            workers=2 if rng.random() < 0.2 else 0,
        )

    is_elastic, first = rng.random() < 0.5, pace()
    stops = [STOPS[number % len(STOPS)], *rng.choices(STOPS, k=rng.randint(0, 2)), None]
    legs = [
        replace(
            pace() if is_elastic else first,
            stop=stop,
            after=rng.randint(1, 2 if stop in ("epoch_start", "epoch_end") else 7),
        )
        for stop in stops
    ]
    options = {
        "max_epochs": EPOCHS,
        "val_check_interval": rng.choice([1.0, 2]),
        "limit_train_batches": rng.choice([1.0, 1.0, 1.0, 3, 0.7]),
        "limit_val_batches": 2,
    }
    return KINDS[number % len(KINDS)], legs, options, is_elastic


def test_an_interrupted_run(tmp_path, number):
    for name, count in (("a", 41), ("b", 7), ("val", 20)):
        write_jsonl(tmp_path / f"{name}.jsonl", sentences(count, seed=count))
    kind, legs, options, is_elastic = draw_case(number)
    data = partial(make_data, tmp_path, kind)
    batches, weights = run_legs(data, legs, tmp_path / "broken", **options)

    if not is_elastic:
        unbroken, unbroken_weights = run_legs(data, legs[-1:], tmp_path / "unbroken", **options)
        assert [batch[:2] for batch in batches] == [batch[:2] for batch in unbroken]
        assert weights == unbroken_weights

    # A batch of one row drops none, so it shows the whole order.
    one_by_one = data(batch_size=1)
    size = len(one_by_one.train_dataset)
    order = [texts_of(batch)[0] for batch in islice(one_by_one.iter_batches(), 8 * size)]
    position, largest = 0, max(leg.ranks * leg.batch_size for leg in legs)
    for _, rows, _ in batches:
        if rows != order[position : position + len(rows)]:
            assert kind != "mixture"
            assert 0 < -position % size < largest
            position += -position % size
        assert rows == order[position : position + len(rows)]
        position += len(rows)
    if options["limit_train_batches"] == 1.0:
        assert 0 <= EPOCHS * size - position < largest * (EPOCHS if kind == "mixture" else 1)

    # Only the last step of an epoch may be short of batches.
    per_step = Counter((step, leg.accumulation) for step, _, leg in batches)
    assert [step for step, _ in per_step] == list(range(len(per_step)))
    assert sum(count != full for (_, full), count in per_step.items()) <= EPOCHS
