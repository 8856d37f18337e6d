"""Which documents end up in which split, with no option set."""

import json
import os
import random
import tarfile
import time
from collections import Counter
from datetime import datetime
from functools import partial
from itertools import groupby
from os import getenv
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset

from lm_datamodules import (
    BabyLMDM,
    ChatDM,
    HuggingFaceDM,
    PerDocument,
    PromptDM,
    RedPajamaDM,
    TextFilesDM,
    TokenFilesDM,
)
from lm_datamodules.errors import UserError

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant: {% endif %}"
KINDS = {
    "text": partial(TextFilesDM, tokenizer="byte"),
    "chat": partial(ChatDM, tokenizer="byte", chat_template=TEMPLATE),
    "prompts": partial(PromptDM, tokenizer="byte"),
}


def record_of(kind, word):
    text = f"<{word}>"
    return {
        "text": {"text": text},
        "chat": {"prompt": text, "completion": "Yes."},
        "prompts": {"prompt": text, "target": "Yes."},
    }[kind]


def write(path, content):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    is_text = isinstance(content, str)
    path.write_text(content if is_text else "".join(json.dumps(row) + "\n" for row in content))
    return str(path)


def text_of(data, split):
    store = getattr(data, f"{split}_dataset").by_source[""].store
    ids = store.read(0, len(store))
    return bytes(ids[ids < 256].tolist()).decode()


def words_of(data, split):
    """What stands between angle brackets in the tokens of a split."""
    return [piece.partition(">")[0] for piece in text_of(data, split).split("<")[1:]]


LAYOUTS = [
    ("train.jsonl", "valid.jsonl", "test.jsonl"),
    ("training/a.jsonl", "dev/a.jsonl", "testing/train_like.jsonl"),
    ("data/train-00000-of-00001.jsonl", "data/validation-0.jsonl", "data/my_eval_set.jsonl"),
    ("pages.jsonl", "Eval.jsonl", "pages_test2.jsonl"),
]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("names", LAYOUTS)
def test_files_give_the_splits_that_they_are_named_for(kind, names):
    for name in names:
        write(f"dev/test/{name}", [record_of(kind, name)])
    for path in ("dev/test", "dev/test/**/*.jsonl"):
        data = KINDS[kind](path)
        assert [words_of(data, s) for s in ("train", "val", "test")] == [[n] for n in names]


@pytest.mark.parametrize("kind", KINDS)
def test_files_at_a_url_do_too(kind, s3):
    names = "train.jsonl", "val/a.jsonl", "test.jsonl"
    for name in names:
        write(f"data/{name}", [record_of(kind, name)])
    data = KINDS[kind](s3.put("data", "test") + "/")
    assert [words_of(data, s) for s in ("train", "val", "test")] == [[n] for n in names]


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_passed_for_validation_replaces_the_folders_own(kind):
    for name in ("train", "valid", "other"):
        write(f"data/{name}.jsonl", [record_of(kind, name)])
    data = KINDS[kind]("data", **{"val_data" if kind == "prompts" else "val_path": "data/o*"})
    assert [words_of(data, "train"), words_of(data, "val")] == [["train"], ["other"]]


@pytest.mark.parametrize(
    ("path", "trained", "tested"),
    [
        ("d/**/*.py", ["cli.py", "train.py", "test.py", "tests/test_cli.py", "test/a.py"], []),
        ("d", ["a.md", "how to test.md", "guide/dev/b.md", "driving test.txt"], []),
        ("d", ["a.txt", "b.txt"], ["test.txt", "test/c.txt"]),
        ("d", ["extra.txt", "wiki.train.raw"], ["wiki.test.raw"]),
        ("d/*", ["wiki.train.tokens"], ["wiki.test.tokens"]),
        ("d/test-*", ["test-1.txt", "test-2.txt"], []),
        (["d/train.txt", "d/test.txt"], ["train.txt", "test.txt"], []),
    ],
)
def test_a_title_is_not_a_split_and_a_file_that_is_named_is_trained_on(path, trained, tested):
    for name in trained + tested:
        write(f"d/{name}", f"<{name}>")
    data = KINDS["text"](path, split=(1, 0))
    assert sorted(words_of(data, "train")) == sorted(trained)
    if tested:
        assert sorted(words_of(data, "test")) == sorted(tested)


@pytest.mark.parametrize("is_archive", [False, True])
def test_more_files_move_no_document(is_archive):
    def splits(numbers):
        for n in numbers:
            write(f"data/{n}.txt", f"<{n}> and its text")
        with tarfile.open("data.tar", "w") as archive:
            archive.add("data")
        data = KINDS["text"]("data.tar" if is_archive else "data")
        return {*words_of(data, "train")}, {*words_of(data, "val")}

    (train, val), (more_train, more_val) = splits(range(100, 200)), splits(range(20))
    assert val
    assert len(train | val) == 100 == len(train) + len(val)
    assert train <= more_train
    assert val <= more_val


def test_each_file_of_tokens_gives_its_end_to_validation():
    for n in (1, 2, 3):
        np.arange(1000 * n, 1000 * n + 100 * n, dtype="<u2").tofile(f"{n}.ds")
        np.arange(25, 100 * n + 1, 25, dtype="<u8").tofile(f"{n}.ds.index")
    data = TokenFilesDM("*.ds", chunking=PerDocument())
    for split, low, high in (("train", 0, 90), ("val", 90, 100)):
        documents = [
            [*tokens]
            for n in (1, 2, 3)
            for _, tokens in groupby(range((1000 + low) * n, (1000 + high) * n), lambda t: t // 25)
        ]
        rows = getattr(data, f"{split}_dataset")
        assert [row["input_ids"][row["attention_mask"] == 1].tolist() for row in rows] == documents


def test_each_long_file_gives_its_end_to_validation():
    rng = random.Random(0)
    texts = ["".join(rng.choices("abé \n", k=length)) for length in (150_000, 2_500_000)]
    for n, text in enumerate(texts):
        write(f"books/{n}.txt", text)
    data = KINDS["text"]("books")
    assert text_of(data, "train") == "".join(text[: len(text) * 9 // 10] for text in texts)
    assert text_of(data, "val") == "".join(text[len(text) * 9 // 10 :] for text in texts)


@pytest.mark.parametrize("kind", [*KINDS, "dataset"])
@pytest.mark.parametrize("has_own_field", [True, False])
def test_a_record_is_held_out_as_it_came_and_transformed_once(kind, has_own_field):
    layout, calls = kind.replace("dataset", "text"), Counter()
    rows = [{"n": n, **(record_of(layout, n) if has_own_field else {})} for n in range(200)]
    source = Dataset.from_list(rows) if kind == "dataset" else write("rows.jsonl", rows)
    make = KINDS.get(kind, partial(HuggingFaceDM, tokenizer="byte"))

    def rewrite(record):
        calls[record["n"]] += 1
        record = record_of(layout, f"{record['n']}> {random.random()} <x")
        return record["text"] if layout == "text" else record

    def splits(data):
        data.prepare_data()
        data.setup()
        return [[w for w in words_of(data, split) if w != "x"] for split in ("train", "val")]

    train, val = splits(make(source, transform=rewrite, cache_key="v1"))
    assert sorted(map(int, train + val)) == [*range(200)]
    assert calls == Counter(range(200))
    assert [train, val] == splits(make(source, transform=rewrite, cache_key="v2"))
    if has_own_field:
        assert [train, val] == splits(make(source))


@pytest.mark.parametrize("kind", KINDS)
def test_a_transform_may_drop_what_it_has_seen(kind):
    path = write("rows.jsonl", [{"id": n, **record_of(kind, n % 100)} for n in range(300)])
    seen = set()

    def first_only(record):
        if (text := record.get("text") or record["prompt"]) not in seen:
            seen.add(text)
            return text if kind == "text" else record
        return None

    data = KINDS[kind](path, transform=first_only)
    # As a fit and then a validation would.
    for _ in range(2):
        data.prepare_data()
        data.setup()
        train, val = words_of(data, "train"), words_of(data, "val")
        assert val
        assert sorted(map(int, train + val)) == [*range(100)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_split_with_nothing_in_it_is_refused_with_its_cause(kind):
    path, causes = write("one.jsonl", [record_of(kind, "only")]), set()
    for split in ((0.999, 0.001), (0.001, 0.999)):
        with pytest.raises(UserError, match=r"split=\(1, 0\)") as error:
            KINDS[kind](path, split=split).setup()
        causes |= {
            cause for cause in ("all of it was", "none of it was") if cause in str(error.value)
        }
    assert len(causes) == 2
    assert words_of(KINDS[kind](path, split=(1, 0)), "train") == ["only"]


def test_an_empty_file_is_called_empty():
    with pytest.raises(UserError, match="not empty"):
        KINDS["chat"](write("none.jsonl", "\n")).setup()


def imports_for_itself(record):
    import numpy.random as generator

    return record["text"] * generator.randint(1, 3)


def stop_words():
    with open("words.txt") as file:
        return file.read()


class Loaded:
    def __init__(self):
        self.words = Path("words.txt").read_text()

    def __call__(self, record):
        return record["text"] + self.words


@pytest.mark.parametrize(
    ("transform", "read"),
    [
        (lambda r: r["text"] + stop_words(), "a file"),
        (lambda r: r["text"] + Path("words.txt").read_text(), "a file"),
        (lambda r: Loaded()(r), "a file"),
        (lambda r: r["text"] + os.environ.get("ENDING", ""), "the environment"),
        (lambda r: r["text"] + getenv("ENDING", ""), "the environment"),
        (lambda r: f"{r['text']} {time.time()}", "the clock"),
        (lambda r: f"{r['text']} {datetime.now()}", "the clock"),
        (lambda r: "".join(random.choice(c) for c in r["text"]), "random"),
        (lambda r: f"{r['text']} {np.random.rand()}", "random"),
        (lambda r: f"{r['text']} {np.random.default_rng().random()}", "random"),
        (lambda r: f"{r['text']} {torch.rand(1)}", "random"),
        (imports_for_itself, "random"),
    ],
)
def test_a_transform_that_reads_from_outside_is_asked_for_a_key(transform, read):
    write("words.txt", "the")
    make = partial(KINDS["text"], write("a.txt", "<a>"), split=(1, 0), transform=transform)
    with pytest.raises(UserError, match=f"it reads .*{read}.*cache_key="):
        make().prepare_data()
    assert "a" in words_of(make(cache_key="v1"), "train")


def test_a_transform_whose_inputs_are_all_seen_needs_no_key():
    write("words.txt", "the")
    for transform in (
        Loaded(),
        lambda r: f"{r['text']} {random.Random(r['text']).random()}",
        lambda r: f"{r['text']} {np.random.default_rng(0).random()}",
        lambda r: f"{r['text']} {datetime.fromisoformat('2020-01-02')} {time.gmtime(0)}",
        lambda r: os.path.basename(r["text"]) + r.get("open", ""),
    ):
        data = KINDS["text"](write("a.txt", "<a>"), split=(1, 0), transform=transform)
        assert words_of(data, "train") == ["a"]


SIZES = {"a": 60_000, "b": 1_000, "c": 39_000}


def test_a_limit_on_babylm_takes_from_each_source_in_proportion():
    for letter, size in SIZES.items():
        for ending in ("train", "dev"):
            write(f"baby/{letter}.{ending}", letter * (size - 1))
    data = BabyLMDM("baby", tokenizer="byte", max_train_tokens=5_000, max_eval_tokens=1_000)
    assert Counter(text_of(data, "train")) == {"a": 3_000, "b": 50, "c": 1_950}
    assert Counter(text_of(data, "val")) == {"a": 600, "b": 10, "c": 390}


def test_a_limit_on_redpajama_does_too():
    rows = [{"text": f"{s * 95}{n:04}"} for s, size in SIZES.items() for n in range(size // 10)]
    write("pajama/train.jsonl", rows)
    data = RedPajamaDM(repo="./pajama", tokenizer="byte", max_train_tokens=200_000)
    counts = Counter(filter(str.isalpha, text_of(data, "train")))
    for letter, size in SIZES.items():
        assert counts[letter] / counts.total() == pytest.approx(size / 100_000, abs=0.02)


def test_copies_stay_together_where_only_the_transform_knows_the_text_column():
    records = [{"id": f"n{n}", "score": n, "content": f"<{n % 50}> words"} for n in range(200)]
    options = {"tokenizer": "byte", "chunking": PerDocument()}
    data = HuggingFaceDM(Dataset.from_list(records), transform=lambda r: r["content"], **options)
    train, val = (
        {data.decode(row["input_ids"]) for row in rows}
        for rows in (data.train_dataset, data.val_dataset)
    )
    assert val
    assert not train & val
