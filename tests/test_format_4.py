"""The state after edits to a live run. Never change tests/format_4: a new format adds its own."""

import json
from pathlib import Path

from test_format_3 import rows
from test_released_formats import assert_holds

from lm_datamodules import Exclude, TextFilesDM

from support import sentences, write_jsonl

FORMAT_4 = Path(__file__).parent / "format_4"


def corpus(folder, files, excluded, **options):
    for number in range(files):
        write_jsonl(folder / f"{number}.jsonl", sentences(20, number))
    filters = [Exclude([f"0.jsonl:{line}" for line in excluded])]
    options |= {"tokenizer": "byte", "seq_len": 12, "seed": 5, "split": (1, 0)}
    return TextFilesDM(folder, filters=filters, **options)


def written(folder):
    rows(first := corpus(folder, 1, [3], batch_size=4), 3)
    second = corpus(folder, 2, [3, 4, 9], batch_size=3)
    second.load_state_dict(first.state_dict())
    rows(second, 5)
    return second.state_dict()


def resumed(folder):
    data = corpus(folder, 2, [3, 4, 9], batch_size=5)
    data.load_state_dict(json.loads((FORMAT_4 / "state.json").read_text()))
    return {"rows": rows(data, 30), "tokens_seen": data.tokens_seen}


def test_the_run_that_format_4_holds_is_the_same_today(tmp_path):
    assert_holds(written(tmp_path), json.loads((FORMAT_4 / "state.json").read_text()))


def test_format_4_resumes(tmp_path):
    assert resumed(tmp_path) == json.loads((FORMAT_4 / "resumed.json").read_text())
