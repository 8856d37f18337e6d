"""The state of a run in stages. Never change tests/format_2: a new format adds its own."""

import json
from pathlib import Path

from test_released_formats import FORMAT_1, PINNED, assert_holds, first_rows, mixture

from lm_datamodules import Stage

from support import quiet_trainer
from support.restarts import texts_of
from support.training import Recorder

FORMAT_2 = Path(__file__).parent / "format_2"
# The checkpoint of format 1 has trained on 96 tokens.
STAGES = [Stage(120, 12), Stage(30, 6, 2, [1, 1, 1]), Stage(32, 8, 4, [0, 1, 3])]


def staged(folder, stages=STAGES, saved=FORMAT_1, **options):
    data = mixture(folder, [1, 0, 3], stages=stages, skip_steps=[(1, 2), (8, 9)], **options)
    data.load_state_dict(json.loads((saved / "state.json").read_text()))
    return data


def written(folder):
    data = staged(folder, batch_size=3)
    quiet_trainer(max_steps=5).fit(Recorder(texts_of), data)
    return data


def rest(data):
    return [[row.decode() for one in step for row in texts_of(one)] for step in data.iter_steps()]


def test_format_1_resumes_into_stages(tmp_path):
    data = staged(tmp_path, [Stage(96 + 36, 12)], batch_size=3)
    assert (data.tokens_seen, data.total_steps) == (96, 8)
    assert first_rows(data, 9) == PINNED["resumed"][:3]


def test_the_run_that_format_2_holds_is_the_same_today(tmp_path):
    data = written(tmp_path)
    assert_holds(data.state_dict(), json.loads((FORMAT_2 / "state.json").read_text()))
    assert rest(staged(tmp_path, batch_size=3))[5:] == rest(data)


def test_format_2_resumes(tmp_path):
    data = staged(tmp_path, saved=FORMAT_2, batch_size=2)
    assert rest(data) == json.loads((FORMAT_2 / "resumed.json").read_text())
