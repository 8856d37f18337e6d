"""The ids are `apply_chat_template`'s, and the targets are what the assistant has to produce."""

import json
import pickle
import re
from functools import cache
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from lm_datamodules.chat import ChatEncoder, ChatTemplate, parse_conversation
from lm_datamodules.errors import UserError
from lm_datamodules.tokenization import load_tokenizer
from lm_datamodules.tokenization.loading import snapshot
from lm_datamodules.tokens.record_encoder import BadRecord

from support.tokenizers import FAMILIES, small_tokenizer

PROMPT = "{% if add_generation_prompt %}<s>assistant:{% endif %}"


def looped(body="{{ m.content }}", prompt=PROMPT):
    return "{% for m in messages %}<s>{{ m.role }}:" + body + "</s>{% endfor %}" + prompt


PLAIN, TRIMS = looped(), looped("{{ m.content | trim }}")
FORGETS = looped("{{ m.content if loop.last else m.content.split('</think>')[-1] }}")
CALLS = looped(
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}"
    "({{ c.function.arguments | tojson }}){% endfor %}"
)
NO_HEADER = (
    "{% for m in messages %}{% if m.role == 'user' %}[Q]{{ m.content }}[/Q]"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
BYTES = load_tokenizer("byte")


def chat(*contents):
    roles = ("user", "assistant")
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(contents)]


def encoded(
    record, source=PLAIN, train_on="assistant", longest=10**6, tokenizer=BYTES, **variables
):
    encoder = ChatEncoder(ChatTemplate.of(tokenizer, source, variables), train_on, longest)
    encoder = pickle.loads(pickle.dumps(encoder))
    return encoder.encode([encoder.parse(record)], tokenizer)[0]


def runs(example, tokenizer=BYTES):
    pairs = groupby(zip(example.is_target, example.ids.tolist(), strict=True), lambda p: p[0])
    return [tokenizer.decode([id_ for _, id_ in run]) for trained, run in pairs if trained]


TEXTS = st.lists(st.sampled_from(["a", " ", "\n", "é", "🌋", "</s>", "<s>assistant:", "[/Q]", "7"]))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(TEXTS.map("".join), min_size=2, max_size=6))
def test_nothing_that_is_said_misleads(contents):
    for source, written in ((PLAIN, str), (TRIMS, str.strip), (NO_HEADER, str)):
        expected = [written(text) + "</s>" for text in contents[1::2]]
        assert runs(encoded(chat(*contents), source)) == expected


@cache
def with_template(family):
    original = small_tokenizer(family)
    original.chat_template = PLAIN.replace("</s>", "{{ eos_token }}")
    return original, load_tokenizer(snapshot(load_tokenizer(original)))


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_and_targets_are_transformers(family):
    original, tokenizer = with_template(family)
    messages = chat("it's 中文。", "the 中文 it's", "the 中文 it's", "ﬁne")
    marks = "{% generation %}{{ m.content }}</s>{% endgeneration %}"
    marked = PLAIN.replace(
        "{{ m.content }}</s>",
        "{% if m.role == 'assistant' %}" + marks + "{% else %}{{ m.content }}</s>{% endif %}",
    )
    expected = original.apply_chat_template(
        messages, chat_template=marked, return_dict=True, return_assistant_tokens_mask=True
    )
    example = encoded(messages, None, tokenizer=tokenizer)
    assert example.ids.tolist() == expected["input_ids"]
    assert example.is_target.tolist() == expected["assistant_masks"]


def test_a_template_changes_no_digest_and_older_snapshots_load():
    _, tokenizer = with_template("gpt2")
    older = {k: v for k, v in snapshot(tokenizer).items() if k[:4] != "chat"}
    del older["special_tokens"]
    assert load_tokenizer(older).digest == tokenizer.digest
    with pytest.raises(UserError, match="has no chat template.*chat_template="):
        ChatTemplate.of(load_tokenizer(older), None, None)


def test_a_template_may_rewrite_earlier_turns():
    messages = chat("q", "<think>a</think>b", "b", "<think>c</think>d")
    assert runs(encoded(messages, FORGETS)) == ["b</s>", "<think>c</think>d</s>"]
    # Its last turn is written anew.
    assert runs(encoded(messages, FORGETS, longest=50)) == ["<think>a</think>b</s>"]
    assert encoded(messages, FORGETS, longest=40).note == "too long"


def test_which_turns_are_trained():
    messages = chat("q", "a", "q", "b", "q", "c")
    assert runs(encoded(messages, train_on="last")) == ["c</s>"]
    assert encoded(messages, train_on="all").is_target.all()
    assert runs(encoded({"prompt": messages[:3], "completion": messages[3:]})) == ["b</s>", "c</s>"]
    messages[3]["weight"] = 0
    assert runs(encoded(messages)) == ["a</s>", "c</s>"]
    assert "b" not in "".join(runs(encoded(messages, train_on="all")))
    assert encoded(messages[2:4]).note == encoded(messages[:1]).note == "no label"


def test_a_long_conversation_is_cut_after_an_answer():
    messages = chat(*"qa" * 250)
    pair = len(encoded(messages[:2]).ids)
    for longest, pairs in ((pair, 1), (3 * pair - 1, 2), (3 * pair, 3)):
        example = encoded(messages, longest=longest)
        assert (len(example.ids), example.note) == (pairs * pair, "cut")
    example = encoded(messages, longest=pair - 1)
    assert (len(example.ids), example.note) == (0, "too long")
    assert encoded(messages, longest=250 * pair).note is None


@pytest.mark.parametrize("arguments", [{"x": 1}, '{"x":1}'])
def test_tool_calls_are_trained_and_results_are_not(arguments):
    call = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }
    messages = [*chat("q"), call, {"role": "tool", "content": "2"}, chat("", "2")[1]]
    assert runs(encoded(messages, CALLS)) == ['f({"x": 1})</s>', "2</s>"]
    assert "does not write tool calls" in str(encoded(messages))


def test_a_call_that_came_as_text_stays_text_under_a_template_without_calls():
    turns = [*chat("q"), {"from": "function_call", "value": '{"name": "f"}'}]
    turns += [{"from": "observation", "value": "2"}, {"from": "gpt", "value": "a"}]
    assert runs(encoded(turns)) == ['{"name": "f"}</s>', "a</s>"]


@pytest.mark.parametrize(("answer", "trained"), [("the", " the</s>"), ("", "</s>")])
def test_a_token_across_the_edge_is_trained_with_the_answer(answer, trained):
    _, tokenizer = with_template("gpt2")
    source = looped(" {{ m.content }}", PROMPT.replace(":", ": "))
    assert runs(encoded(chat("q", answer), source, tokenizer=tokenizer), tokenizer) == [trained]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (looped("{{ m.content | upper }}"), "rewrites the text"),
        (looped("{{ m.content }}{{ m.content }}"), "twice"),
        (looped(prompt=""), "generation prompt"),
        (looped(prompt=PROMPT.replace("assistant", "model")), "generation prompt"),
        (PLAIN.replace("in messages", "in messages[-2:]"), "leaves out the user turn 1"),
        (PLAIN.replace("in messages", "in messages[::-1]"), "order"),
        ("{{ raise_exception('Not so') }}", "refuses this conversation: Not so"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_it_does_not_guess(source, cause):
    result = encoded(chat(*"qaqb"), source)
    assert isinstance(result, BadRecord)
    assert cause in str(result)


def test_the_date_is_fixed():
    source = "{{ strftime_now('%d %b %Y') }}" + PLAIN
    for variables, day in (({}, "01 Jan 2025"), ({"today": "2030-02-03"}, "03 Feb 2030")):
        assert BYTES.decode(encoded(chat(*"qa"), source, **variables).ids).startswith(day)


def test_a_template_from_a_file_gives_prompts(tmp_path):
    (path := tmp_path / "a.jinja").write_text(PLAIN, encoding="utf-8-sig")
    template = ChatTemplate.of(BYTES, path, None)
    assert template.prompt_and_answer(chat(*"qa")) == ("<s>user:q</s><s>assistant:", "a")
    assert template.prompt_and_answer(chat("q")) == ("<s>user:q</s><s>assistant:", "")
    for wrong, cause in (("b.jinja", "nor a file"), ("{% for %}", "not valid Jinja")):
        with pytest.raises(UserError, match=cause):
            ChatTemplate.of(BYTES, wrong, None)


def test_stock_templates_and_real_files(shared):
    expected = json.loads((shared / "chat/expected.json").read_bytes())
    original = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = load_tokenizer(original)
    encoder = ChatEncoder(ChatTemplate.of(tokenizer, None, None), "assistant", 10**6)
    for file in (shared / "chat/files").iterdir():
        # This template has no place for tools, and some of these answers are labelled as bad.
        records = [one | {"tools": None, "label": None} for one in json.loads(file.read_bytes())]
        parsed = [*map(parse_conversation, records)]
        for one, example in zip(parsed, encoder.encode(parsed, tokenizer), strict=True):
            assert example.note is None
            if not one.calls_as_text:
                assert example.ids.tolist() == original.apply_chat_template(one.messages).input_ids

    controls = {token for one in expected["templates"].values() for token in one["control_tokens"]}
    original.add_tokens(sorted(controls), special_tokens=True)
    tokenizer, dates = load_tokenizer(original), re.compile(r"\d\d \w{3} \d{4}|\d{4}-\d\d-\d\d")
    for name, one in expected["templates"].items():
        for case, wanted in one["cases"].items():
            source, record = (
                shared / f"chat/templates/{name}.jinja",
                expected["conversations"][case],
            )
            example = encoded(record, source, tokenizer=tokenizer)
            text = tokenizer.decode(example.ids.tolist())
            assert dates.sub("", text) == dates.sub("", wanted["text"]), (name, case)
            trained = [run.strip() for run in runs(example, tokenizer)]
            assert trained == [span.strip() for span in wanted["trained"]], (name, case)
