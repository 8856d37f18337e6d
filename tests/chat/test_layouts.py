"""Every layout of chat data comes out as the same messages, or as an error that names the cause."""

import json

import pytest

from lm_datamodules.chat import parse_conversation
from lm_datamodules.tokens.record_encoder import BadRecord

ASK, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}
PARTS = [{"type": "text", "text": "H", "image": None}, {"type": "text", "text": "i"}]
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]


@pytest.mark.parametrize(
    "record",
    [
        [ASK, ANSWER],
        ("Hi", "Yo"),
        {"messages": [ASK, ANSWER], "id": 1},
        {"messages": json.dumps([ASK, ANSWER]), "tools": "[]"},
        {"messages": [ASK | {"content": PARTS}, ANSWER | {"tool_calls": None, "weight": 1}]},
        {"messages": [ASK | {"role": "User"}, ANSWER | {"tool_calls": []}], "images": []},
        {"conversations": SHAREGPT, "messages": None, "system": ""},
        {"instruction": "Hi", "input": "", "output": "Yo"},
        {"prompt": "Hi", "completion": "Yo"},
        {"prompt": [ASK], "completion": [ANSWER]},
        {"prompt": [ASK], "completion": "Yo"},
    ],
)
def test_layouts_agree(record):
    conversation = parse_conversation(record)
    assert (conversation.messages, conversation.tools) == ([ASK, ANSWER], None)


def test_alpaca_has_input_system_and_history():
    record = {"instruction": "a", "input": "b", "output": 4, "system": "s", "history": [["q", "r"]]}
    contents = [message["content"] for message in parse_conversation(record).messages]
    assert contents == ["s", "q", "r", "a\n\nb", "4"]


def test_sharegpt_has_tool_roles():
    function = {"name": "f", "arguments": {"x": 1}}
    turns = [("human", "Hi"), ("function_call", json.dumps(function)), ("observation", "2")]
    conversation = parse_conversation(
        {"conversations": [{"from": a, "value": b} for a, b in turns], "tools": '[{"name": "f"}]'}
    )
    assert conversation.tools == [{"type": "function", "function": {"name": "f"}}]
    call = {"type": "function", "function": function}
    assert conversation.messages[1:] == [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "2", "name": "f"},
    ]


@pytest.mark.parametrize("record", [None, "", {}, [], {"messages": []}, {"messages": None}])
def test_a_blank_record_is_none(record):
    assert parse_conversation(record) is None


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"text": "Hi"}, 'found: "text"'),
        ("Hi", "not a conversation"),
        ([ASK, {"role": "narrator", "content": "x"}], 'turn 2 has the unknown role "narrator"'),
        ([ASK | {"content": [{"type": "image", "image": object()}]}], '"image"'),
        ({"messages": [ASK, ANSWER], "images": ["a.png"]}, '"images"'),
        ([ASK, {"role": "assistant", "text": "Yo"}], 'no "content"'),
        ([ASK, ANSWER | {"weight": 0.5}], "weight 0.5"),
        ([ASK, {"from": "function_call", "value": "{"}], "not valid JSON"),
        ([ASK, ANSWER | {"tool_calls": [{}]}], 'no "name"'),
        ([ASK, ANSWER | {"extra": object()}], "more than JSON"),
    ],
)
def test_a_bad_record_names_its_cause(record, cause):
    with pytest.raises(BadRecord, match=f'{cause}.*on_bad_record="skip"'):
        parse_conversation(record)
