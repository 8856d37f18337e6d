"""The state after a restart. Never change tests/format_3: a new format adds its own."""

import json
from pathlib import Path

from test_released_formats import assert_holds

from lm_datamodules import MixtureDM, PerDocument, TextFilesDM

from support import sentences, write_jsonl

FORMAT_3 = Path(__file__).parent / "format_3"


def mixture(folder, documents, **options):
    short = write_jsonl(folder / "short.jsonl", [f"{n} " * (1 + n % 3) for n in range(documents)])
    sources = {
        "short": TextFilesDM(short, chunking=PerDocument()),
        "long": TextFilesDM(write_jsonl(folder / "long.jsonl", sentences(40))),
    }
    return MixtureDM(sources, [1, 2], tokenizer="byte", seq_len=12, seed=5, **options)


def rows(data, batches):
    taken = zip(range(batches), data.iter_batches(), strict=False)
    return [[data.decode(row) for row in batch["labels"]] for _, batch in taken]


def written(folder):
    rows(first := mixture(folder, 60, batch_size=4), 6)
    second = mixture(folder, 50, batch_size=3, on_data_change="restart")
    second.load_state_dict(first.state_dict())
    rows(second, 5)
    return second.state_dict()


def resumed(folder):
    data = mixture(folder, 50, batch_size=5)
    data.load_state_dict(json.loads((FORMAT_3 / "state.json").read_text()))
    return {"rows": rows(data, 20), "tokens_seen": data.tokens_seen}


def test_the_run_that_format_3_holds_is_the_same_today(tmp_path):
    assert_holds(written(tmp_path), json.loads((FORMAT_3 / "state.json").read_text()))


def test_format_3_resumes(tmp_path):
    assert resumed(tmp_path) == json.loads((FORMAT_3 / "resumed.json").read_text())
