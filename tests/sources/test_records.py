"""Whole records from each kind of source, and what a transform's fingerprint sees."""

import json
import os
import pickle
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from datasets import Dataset

from lm_datamodules.corpora.prompt_records import PromptRecords
from lm_datamodules.errors import UserError
from lm_datamodules.sources import files
from lm_datamodules.sources.objects import source_of
from lm_datamodules.sources.text_file import TextOptions
from lm_datamodules.sources.transform import Transform, Transformed
from lm_datamodules.storage import locate

ROWS = [{"title": f"t{n}", "n": str(n)} for n in range(100)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def source_named(name):
    path, table = Path(name), pa.Table.from_pylist(ROWS)
    if name in ("dataset", "stream"):
        rows = Dataset.from_list(ROWS)
        return source_of(rows if name == "dataset" else rows.to_iterable_dataset(), "text", name)
    if name == "a.parquet":
        pq.write_table(table, path, row_group_size=10)
    elif name == "a.arrow":
        pyarrow.feather.write_feather(table, path, chunksize=10)
    elif name == "a.zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("b.jsonl", LINES)
    else:
        csv = "title,n\n" + "".join(f"t{n},{n}\n" for n in range(100))
        path.write_text({"a.jsonl": LINES, "a.json": json.dumps(ROWS), "a.csv": csv}[name])
    return files.FileSource([locate(path)], TextOptions())


@pytest.mark.parametrize(
    "place",
    [
        *("a.jsonl, line 91", "a.json, row 90", "a.csv, line 92", "a.zip/b.jsonl, line 91"),
        *("a.parquet, row 90", "a.arrow, row 90", "dataset, row 90", "stream, row 90"),
    ],
)
def test_records_have_every_column_and_know_their_place(place, monkeypatch):
    monkeypatch.setattr(files, "TASK_BYTES", 500)
    source = source_named(place.split(",")[0].split("/")[0])
    odd = Transformed(source, Transform(lambda row: row["title"] if int(row["n"]) % 2 else None))
    parts = pickle.loads(pickle.dumps(odd.parts()))
    texts = [text for part in parts for block in part.read() for text in block]
    assert texts == [f"t{n}" if n % 2 else None for n in range(100)]
    with pytest.raises(UserError, match=f"{place}: .*ZeroDivisionError"):
        list(Transformed(source, Transform(lambda row: str(1 / (int(row["n"]) - 90)))).rows())


def test_every_column_of_a_dataset_counts():
    def identity(score):
        source = source_of(Dataset.from_dict({"text": ["a"], "score": [score]}), "text", "rows")
        return Transformed(source, Transform(str)).identity()

    assert identity(1) == identity(1) != identity(2)


def test_prompts_are_transformed_and_dropped():
    said, arguments = [], ("data", ["prompt", "target"], "utf-8", None)
    source_named("a.csv")
    last = Transform(lambda row: (row["title"], row["n"]) if row["n"] == "99" else None)
    given = PromptRecords("a.csv", *arguments, last)
    assert [record for record, _ in given.checked()] == [None] * 99 + [("t99", "99")]
    given.report(1, 99, said.append)
    assert "dropped 99" in said[0]


SCRIPT = """
import dataclasses, functools, re
import numpy as np
LEAST, WORDS, PATTERN, ARRAY = 3, {"a", "b", "c", "d"}, re.compile("x+"), np.arange(5)
@dataclasses.dataclass
class Rule:
    most: int
    def allows(self, n): return n < self.most
RULE = Rule(70)
@functools.lru_cache
def helper(text): return text.lower() if text else helper("y")
def make(suffix):
    def transform(record, times=1):
        import json
        words = [helper(w) for w in record["text"].split() if w in WORDS or w in {"p", "q", "r"}]
        if RULE.allows(len(words)) and len(words) > LEAST + np.sum(ARRAY):
            return PATTERN.sub("", json.dumps(words)) * times + suffix
    return transform
transform = make("!")
"""


def identity_of(script):
    scope = {"__name__": "__main__"}
    exec(script, scope)
    return Transform(scope["transform"]).identity()


def test_any_edit_that_matters_changes_the_fingerprint():
    edits = {"= 3,": "= 4,", '"d"': '"e"', "x+": "x*", "(5)": "(6)", "n < s": "n > s"}
    edits |= {"(70)": "(71)", "lower": "upper", "times=1": "times=2", '"!"': '"?"', '"r"': '"s"'}
    found = {str(identity_of(SCRIPT.replace(*edit))) for edit in [("", ""), *edits.items()]}
    assert len(found) == len(edits) + 1
    assert identity_of("# A comment\nUNUSED = 1\n" + SCRIPT) == identity_of(SCRIPT)


def test_the_fingerprint_is_the_same_in_a_new_process():
    show = "from lm_datamodules.sources.fingerprint import *; print(fingerprint(transform))"
    command, env = [sys.executable, "-c", SCRIPT + show], os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output(command, env=env, text=True).strip()
    assert {"fingerprint": printed} == identity_of(SCRIPT)


def test_a_constant_in_another_of_the_users_modules_counts(monkeypatch):
    Path("my_limits.py").write_text("LEAST = 3\n")
    monkeypatch.syspath_prepend(Path.cwd())
    script = "def transform(record):\n    from my_limits import LEAST\n    return LEAST"
    before = identity_of(script)
    sys.modules["my_limits"].LEAST = 4
    assert identity_of(script) != before
    del sys.modules["my_limits"]


def test_what_cannot_be_known_asks_for_a_key():
    lock = threading.Lock()
    for function in (lambda record: lock.locked(), lambda record: eval("record")):
        with pytest.raises(UserError, match="cache_key="):
            Transform(function).identity()
        assert Transform(function, "v1").identity() == Transform(str, "v1").identity()
