"""The named protocols and calibration on a user's file."""

import json
import random

import pytest
import torch

from lm_datamodules import Slice, calibration_samples, evaluate_perplexity, load_slice
from lm_datamodules.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore:.*uniform")

TEXTS = [f"page {n} says é " * (3 + n) + "end" for n in range(7)]
TEXTS.insert(2, "")


@pytest.fixture
def notes(tmp_path):
    rows = ({"body": text, "kind": text[5:6]} for text in TEXTS)
    (path := tmp_path / "notes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"path": path, "text_column": "body"}


def uniform(ids):
    return torch.zeros(*ids.shape, 257)


@pytest.mark.parametrize(
    ("protocol", "text"),
    [
        ("wikitext", "\n\n".join(TEXTS)),
        ("gptq-wikitext2", "\n\n".join(TEXTS)),
        ("c4", " ".join(TEXTS)),
        ("gptq-c4-new", " ".join(TEXTS)),
        ("pg19", " ".join(TEXTS[:5])),
    ],
    ids=lambda value: value[:14],
)
def test_a_stream_is_joined_in_the_protocols_way(notes, protocol, text):
    rows = load_slice(Slice("notes", protocol=protocol, **notes), "byte", 16)
    assert bytes(rows.flatten().tolist()) == text.encode()[: len(text.encode()) // 16 * 16]


@pytest.mark.parametrize("protocol", ["gptq-c4", "harness-wikitext", "llamacpp-wikitext"])
def test_protocols_that_place_their_own_windows(notes, protocol):
    text = Slice("notes", protocol=protocol, group_by="kind", **notes)
    result = evaluate_perplexity(uniform, "byte", text, 16)["notes"]
    expected = {
        "gptq-c4": 256 * 15,
        "harness-wikitext": len("".join(TEXTS).encode()),
        "llamacpp-wikitext": len("\n\n".join(TEXTS).encode()) // 16 * 7,
    }
    assert result.tokens == expected[protocol] == sum(one.tokens for one in result.by_document)
    assert [one.text for one in result.by_document] == [text for text in TEXTS if text]
    assert {kind: group.tokens for kind, group in result.by_group.items()} == {
        one.text[5]: one.tokens for one in result.by_document
    }
    with pytest.raises(UserError, match="takes no stride"):
        evaluate_perplexity(uniform, "byte", text, 16, stride=8)


def test_calibration_draws_from_a_file(notes):
    ids, draw = list("\n\n".join(TEXTS).encode()), random.Random(3).randint
    starts = [draw(0, len(ids) - 17) for _ in range(4)]
    rows = calibration_samples("byte", "gptq-wikitext2", 4, 16, 3, **notes)
    assert rows.tolist() == [ids[start : start + 16] for start in starts]
    for row in calibration_samples("byte", "gptq-c4", 4, 16, **notes).tolist():
        assert any(bytes(row) in text.encode() for text in TEXTS)
    drawn = bytes(calibration_samples("byte", n=20, seq_len=16, **notes).flatten().tolist())
    assert {page.decode() for page in drawn.split(b"\n\n")[:-1]} <= set(TEXTS)


def test_a_protocol_needs_a_known_name_and_a_text(notes):
    with pytest.raises(UserError, match="gptq-c4"):
        Slice("notes", protocol="gptq", **notes)
    with pytest.raises(UserError, match="path= or text="):
        Slice("wikitext", protocol="gptq-c4")
    with pytest.raises(UserError, match="repo="):
        calibration_samples("byte", repo="elsewhere", **notes)
