"""The layouts that chat data comes in, each read into Transformers' messages."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import msgspec

from ..sources.columns import respelled
from ..tokens.record_encoder import BadRecord

Message: TypeAlias = dict[str, Any]

TURNS = ("messages", "conversations", "conversation")
# Where unpaired preference data says whether an answer is good.
LABELS = ("label", "kto_tag")
# What a record may have beside its turns.
SETTINGS = ("system", "tools", "chat_template_kwargs")
TAKE_THE_GOOD = "Take the good answers with transform="
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    "human": "user",
    **dict.fromkeys(("gpt", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
    "tool_response": "tool",
}
# The fields by which tools mark a turn, each with its value for one that is not to be trained.
_MARKS = {
    "weight": 0,
    "loss_weight": 0,
    "loss_mask": 0,
    "step_loss_mask": 0,
    "loss": False,
    "train": False,
    "training": False,
    "trainable": False,
    "label": False,
    "masked": True,
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
# The fields that are read, whatever their letter case and the spaces around them.
_OF_RECORDS = frozenset(
    (*TURNS, *SETTINGS, *LABELS, *_MEDIA, "system_prompt", "functions", "chosen", "rejected")
) | {"prompt", "completion", "response", "instruction", "input", "context", "output", "history"}
_OF_TURNS = frozenset(
    (*_MARKS, *_REASONING, "role", "from", "content", "value", "tool_calls", "function_call")
)
HEADER_FIRST = "A table must start with its header, with no title above it"
_TRANSFORM = "Convert it with transform="


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None
    # The turns that are marked as not to be trained.
    muted: frozenset[int] = frozenset()
    # How many turns are a prompt, which is there to be read.
    prompt_turns: int = 0
    # Tool calls that the record has as a turn's text, for a template that knows no others.
    calls_as_text: Mapping[int, str] = {}
    # The record's own `chat_template_kwargs`, as JSON.
    variables: str = "{}"

    def through(self, turn: int) -> "Conversation":
        return self._replace(messages=self.messages[: turn + 1])


class _Turn(NamedTuple):
    message: Message
    is_muted: bool = False
    # Its tool calls, if the record has them as its text.
    as_text: str | None = None


def bad_record(cause: str, fix: str) -> BadRecord:
    return BadRecord(f'{cause}. {fix}, or pass on_bad_record="skip".')


def parse_conversation(record: Any, edition: int = 2) -> Conversation | None:
    """None for a blank record. It raises `BadRecord` for one that is no conversation."""
    if record is None or isinstance(record, Conversation):
        return record
    if isinstance(record, list | tuple):
        is_pair = len(record) == 2 and not isinstance(record[0], Mapping)
        record = {"prompt": record[0], "completion": record[1]} if is_pair else {"messages": record}
    if not isinstance(record, Mapping):
        if isinstance(record, str) and not record.strip():
            return None
        raise bad_record(f"a {type(record).__name__} is not a conversation", _TRANSFORM)
    if edition > 1:
        record = respelled(record, _OF_RECORDS)
        if fault := preference_fault(record, _answer_is_chosen(record)):
            raise bad_record(*fault)
    for key in _MEDIA:
        if record.get(key) not in (None, "", []):
            raise bad_record(f'it has "{key}", and only text can be trained on', "Remove it")
    turns, prompt_turns = _turns(record)
    if not turns:
        return None
    read = [_turn(turn, at, edition) for at, turn in enumerate(turns)]
    system, first = record.get("system") or record.get("system_prompt"), read[0].message
    if system and first["role"] != "system":
        given = _turn({"role": "system", "content": system}, 0, edition)
        read, prompt_turns = [given, *read], prompt_turns + 1
    elif system and edition > 1 and first["content"].strip() != _text(system).strip():
        raise bad_record('its "system" field and its system turn differ', "Keep one of them")
    if edition > 1:
        if unread := _unread_field(record):
            raise bad_record(f'its "{unread}" would be left out of the conversation', _TRANSFORM)
        if read[-1].message["role"] == "assistant" and (fault := label_fault(record)):
            raise bad_record(*fault)
        prompt = _with_calls_joined(read[:prompt_turns])
        read, prompt_turns = prompt + _with_calls_joined(read[prompt_turns:]), len(prompt)
    messages = [turn.message for turn in read]
    muted = frozenset(at for at, turn in enumerate(read) if turn.is_muted)
    calls_as_text = {at: turn.as_text for at, turn in enumerate(read) if turn.as_text is not None}
    for at in calls_as_text:
        # Templates name the tool that answers, which such a record leaves to be understood.
        calls = messages[at].get("tool_calls", [])
        results = messages[at + 1 : at + 1 + len(calls)]
        is_paired = [result["role"] for result in results] == ["tool"] * len(calls)
        if is_paired and (edition > 1 or len(calls) == 1):
            for call, result in zip(calls, results, strict=True):
                result.setdefault("name", call["function"]["name"])
    tools = _tools(record, "tools")
    if edition > 1:
        tools += [tool for tool in _tools(record, "functions") if tool not in tools]
    variables = _json_field(record, "chat_template_kwargs", dict)
    own = json.dumps({k: v for k, v in variables.items() if v is not None}) if variables else "{}"
    return Conversation(messages, tools or None, muted, prompt_turns, calls_as_text, own)


def _unread_field(record: Mapping[str, Any]) -> str | None:
    """A part of the question that the record's layout has no place for."""
    if any(record.get(key) is not None for key in TURNS):
        return None
    has_prompt = record.get("completion", record.get("response")) and record.get("prompt")
    asked = str(has_prompt or record.get("input") or record.get("context") or "")
    parts = ("instruction", "input", "context") if has_prompt else ("context",)
    texts = {key: record[key].strip() for key in parts if isinstance(record.get(key), str)}
    is_text = not is_turns(has_prompt)
    return next((key for key, text in texts.items() if is_text and text not in asked), None)


def _answer_is_chosen(record: Mapping[str, Any]) -> bool:
    """Some datasets have the chosen answer in their turns as well."""
    if (chosen := record.get("chosen")) is not None:
        with suppress(BadRecord, IndexError):
            last, best = _turns(record)[0][-1], _as_turns(chosen, "assistant")[-1]
            return _turn(last, 0, 2).message == _turn(best, 0, 2).message
    return False


def _with_calls_joined(turns: list[_Turn]) -> list[_Turn]:
    """Calls that follow an assistant's turn with no result between belong to it."""
    joined: list[_Turn] = []
    for turn in turns:
        calls, before = turn.message.get("tool_calls"), joined[-1] if joined else None
        is_bare = calls and not turn.message["content"] and "thinking" not in turn.message
        if not (is_bare and before and before.message["role"] == "assistant"):
            joined.append(turn)
            continue
        if before.is_muted != turn.is_muted:
            raise bad_record("only a part of an assistant's turn is marked", "Mark all or none")
        earlier = before.message.get("tool_calls", [])
        texts = [before.as_text if earlier else before.message["content"], turn.as_text]
        as_text = None if None in texts else "\n".join(filter(None, texts))
        message = before.message | {"tool_calls": earlier + calls}
        joined[-1] = _Turn(message, turn.is_muted, as_text)
    return joined


def _turns(record: Mapping[str, Any]) -> tuple[list[Any], int]:
    for key in TURNS:
        if (turns := record.get(key)) is not None:
            return (_from_json(turns, f'"{key}"', list) if turns != "" else []), 0
    prompt, answer = record.get("prompt"), record.get("completion", record.get("response"))
    if prompt is not None and (answer is not None or is_turns(prompt)):
        if not prompt and not answer:
            return [], 0
        asked = _as_turns(prompt, "user")
        return asked + ([] if answer is None else _as_turns(answer, "assistant")), len(asked)
    instruction, answer = record.get("instruction"), record.get("output", record.get("response"))
    if instruction is not None and answer is not None:
        parts = (instruction, record.get("input") or record.get("context"))
        question = "\n\n".join(_text(part) for part in parts if part not in (None, ""))
        pairs = [*_json_field(record, "history", list), (question, answer)]
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            raise bad_record('"history" is not a list of question and answer pairs', _TRANSFORM)
        turns = [t for q, a in pairs for t in _as_turns(q, "user") + _as_turns(a, "assistant")]
        return (turns if question or answer else []), 0
    if all(value in (None, "") for value in record.values()):
        return [], 0
    found = ", ".join(f'"{key}"' for key, value in record.items() if value is not None)
    raise bad_record(
        'no conversation: it needs "messages", "conversations", "instruction" with "output", or '
        f'"prompt" with "completion" (found: {found}). {HEADER_FIRST}',
        _TRANSFORM,
    )


def _as_turns(value: Any, role: str) -> list[Any]:
    if isinstance(value, Mapping):
        return [value]
    return list(value) if is_turns(value) else [{"role": role, "content": value}]


def _turn(turn: Any, at: int, edition: int) -> _Turn:
    if type(turn) is dict and len(turn) == 2:
        role, content = turn.get("role"), turn.get("content")
        if type(content) is str and role in ("user", "assistant", "system"):
            return _Turn({"role": role, "content": content})
    if not isinstance(turn, Mapping):
        raise bad_record(f"turn {at + 1} is not an object with a role and a content", _TRANSFORM)
    if edition > 1:
        turn = respelled(turn, _OF_TURNS)
    # Tables give every turn the fields of all the others, as nulls.
    rest = {key: value for key, value in turn.items() if value is not None}
    name = str(rest.pop("role", None) or rest.pop("from", None)).lower()
    name = name.strip() if edition > 1 else name
    if name not in _ROLES:
        raise bad_record(
            f'turn {at + 1} has the unknown role "{name}"',
            'Rename it to "system", "user", "assistant" or "tool" with transform=',
        )
    content = rest.pop("content", None) if "content" in rest else rest.pop("value", None)
    calls = rest.pop("tool_calls", None) or rest.pop("function_call", None)
    if edition > 1 and _is_parts(content):
        content = [*map(_text_part, content)]
    as_text = None
    if name in ("function_call", "tool_call") and not calls:
        calls = as_text = _text(content)
        content = ""
    if content is None and not calls and not any(key in rest for key in _REASONING):
        raise bad_record(f'turn {at + 1} has no "content"', _TRANSFORM)
    is_muted = False
    for mark in _MARKS if edition > 1 else ["weight"]:
        if (value := rest.pop(mark, not _MARKS[mark])) not in (0, 1):
            raise bad_record(f"turn {at + 1} has the {mark} {value!r}", "Make it 0 or 1")
        is_muted |= value == _MARKS[mark]
    if _ROLES[name] == "tool" and isinstance(content, dict | list) and not _is_parts(content):
        content = json.dumps(_plain(content), ensure_ascii=False)
    message: Message = {"role": _ROLES[name], "content": "" if content is None else _text(content)}
    if any(reasoning := [rest.pop(key, None) for key in _REASONING]):
        message["reasoning_content"] = message["thinking"] = _text(next(filter(None, reasoning)))
    if calls and (calls := _from_json(calls, f"the tool call of turn {at + 1}", list | dict)):
        if message["role"] != "assistant":
            raise bad_record(f"turn {at + 1} has tool calls but is no assistant's", _TRANSFORM)
        message["tool_calls"] = [*map(_call, calls if isinstance(calls, list) else [calls])]
    return _Turn(message | _plain(rest), is_muted, as_text)


def _call(call: Any) -> Message:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise bad_record('a tool call has no "name"', _TRANSFORM)
    arguments = function.get("arguments", function.get("parameters"))
    function = {"name": function["name"], "arguments": {} if arguments is None else arguments}
    return {"type": "function", "function": function} | (
        {"id": call["id"]} if call.get("id") else {}
    )


def _tools(record: Mapping[str, Any], key: str) -> list[Any]:
    return [_wrapped(_from_json(tool, "a tool", dict)) for tool in _json_field(record, key, list)]


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    """ShareGPT lists bare functions, and templates expect each inside a tool."""
    is_bare = "name" in tool and "function" not in tool and "type" not in tool
    return {"type": "function", "function": tool} if is_bare else tool


def _is_parts(content: Any) -> bool:
    kinds = ("text", "image", "input_", "output_text", "audio", "video", "file")
    return isinstance(content, list) and any(
        isinstance(part, Mapping) and str(part.get("type")).startswith(kinds) for part in content
    )


def _text_part(part: Any) -> Any:
    """Some tools call the text of a part its "value" or its "content"."""
    if isinstance(part, Mapping) and part.get("type") == "text" and part.get("text") is None:
        texts = [part[key] for key in ("value", "content") if isinstance(part.get(key), str)]
        return texts[0] if texts else part
    return part


def _text(content: Any) -> str:
    if isinstance(content, str):
        return str(content)
    if isinstance(content, int | float) and not isinstance(content, bool) and content == content:
        return str(content)
    if not isinstance(content, list | tuple):
        raise bad_record(f"a turn's content is a {type(content).__name__}, not text", _TRANSFORM)
    texts = []
    for part in content:
        kind = part.get("type") or "text" if isinstance(part, Mapping) else "text"
        text = part.get("text") if isinstance(part, Mapping) else part
        if kind not in ("text", "input_text", "output_text") or not isinstance(text, str):
            what = "with no text" if kind == "text" else f'of type "{kind}"'
            raise bad_record(f"a turn has a part {what}; only text can be trained on", _TRANSFORM)
        texts.append(text)
    return "".join(texts)


def _json_field(record: Mapping[str, Any], key: str, kind: type) -> Any:
    return _from_json(value, f'"{key}"', kind) if (value := record.get(key)) else kind()


def _from_json(value: Any, what: str, kind: Any) -> Any:
    """Tables and ShareGPT keep nested values as JSON text."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except ValueError as error:
            raise bad_record(f"{what} is not valid JSON ({error})", "Correct it") from None
    if not isinstance(value := list(value) if isinstance(value, tuple) else value, kind):
        raise bad_record(f"{what} cannot be a {type(value).__name__}", _TRANSFORM)
    # Turns are taken apart field by field, which names an image better.
    return value if is_turns(value) else _plain(value)


def _plain(value: Any) -> Any:
    """A template is someone else's code, and is given no object with methods of its own."""
    try:
        return msgspec.to_builtins(value)
    except TypeError as error:
        raise bad_record(f"it holds more than JSON can ({error})", _TRANSFORM) from None


def is_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping) and any(
        str(key).strip().casefold() in ("role", "from") for key in first
    )


def label_fault(record: Mapping[str, Any]) -> tuple[str, str] | None:
    """The cause and the fix, if the record's answer is labelled as a bad one."""
    for key in LABELS:
        if str(record.get(key)).strip().lower() in ("false", "0"):
            function = f'lambda r: None if str(r["{key}"]).lower() in ("false", "0") else r'
            return f'"{key}" is false, which marks a bad answer', TAKE_THE_GOOD + function
    return None


def preference_fault(record: Mapping[str, Any], answer_is_chosen: bool) -> tuple[str, str] | None:
    """The cause and the fix, if the record has a chosen answer that its turns lack."""
    if record.get("chosen_response") is not None:
        fix = 'lambda r: {"prompt": r["prompt"], "completion": r["chosen_response"]}'
        return 'it is preference data, with "chosen_response"', TAKE_THE_GOOD + fix
    if not isinstance(record.get("chosen"), str | list | tuple | Mapping) or answer_is_chosen:
        return None
    chosen = record["chosen"]
    key = next((key for key in TURNS if record.get(key) is not None), None)
    if is_turns(chosen) and len(chosen) > 1:
        fix = '{"messages": r["chosen"]}'
    elif key:
        fix = f'{{**r, "{key}": None, "prompt": r["{key}"], "completion": r["chosen"]}}'
    elif "instruction" in record:
        fix = '{**r, "output": r["chosen"]}'
    else:
        asked = next((key for key in ("prompt", "question", "input") if key in record), "prompt")
        fix = f'{{**r, "prompt": r["{asked}"], "completion": r["chosen"]}}'
    return 'it is preference data, with "chosen" and "rejected"', f"{TAKE_THE_GOOD}lambda r: {fix}"
