"""`transform=`, through the DataModules."""

import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest
from datasets import Dataset

from lm_datamodules import HuggingFaceDM, TextFilesDM
from lm_datamodules.errors import UserError

from support import stream_of

ROWS = [{"title": f"Post {n}", "score": n % 6} for n in range(60)]
BYTES = {"tokenizer": "byte", "seq_len": 8, "split": (1, 0)}


@pytest.fixture
def posts():
    Path("posts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return "posts.jsonl"


def above(least):
    return lambda record: record["title"] if record["score"] > least else None


def expected(least):
    titles = [row["title"] for row in ROWS if row["score"] > least]
    return stream_of(HuggingFaceDM(Dataset.from_dict({"text": titles}), **BYTES))


@pytest.mark.parametrize("in_file", [True, False])
def test_a_changed_closure_gives_new_tokens(posts, in_file):
    kind, data = (TextFilesDM, posts) if in_file else (HuggingFaceDM, Dataset.from_list(ROWS))
    for least in (3, 4):
        assert stream_of(kind(data, transform=above(least), **BYTES)) == expected(least)


def test_a_cache_key_stands_for_the_function(posts):
    for least, key, kept in ((3, "v1", 3), (4, "v1", 3), (4, "v2", 4)):
        data = TextFilesDM(posts, transform=above(least), cache_key=key, **BYTES)
        assert stream_of(data) == expected(kept)


def test_plain_text_is_a_record_with_text():
    Path("lower.txt").write_text("some words of text\nand more")
    Path("upper.txt").write_text("SOME WORDS OF TEXT\nAND MORE")
    data = TextFilesDM("lower.txt", transform=lambda record: record["text"].upper(), **BYTES)
    assert stream_of(data) == stream_of(TextFilesDM("upper.txt", **BYTES))


def test_a_lambda_reaches_another_process(posts):
    data = TextFilesDM(posts, transform=above(3), **BYTES)
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as executor:
        data.prepare_data(executor=executor)
    assert stream_of(data) == expected(3)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda record: record["body"], 'posts.jsonl, line 1: .*KeyError.*"title", "score"'),
        (lambda record: record["score"] > 3, "posts.jsonl, line 1: .*returned a bool"),
        (above(9), "dropped all 60"),
    ],
)
def test_mistakes_are_named(posts, transform, message):
    with pytest.raises(UserError, match=message):
        stream_of(TextFilesDM(posts, transform=transform, **BYTES))
