"""The layouts that chat data comes in, each read into Transformers' messages."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import msgspec

from ..store.labelled import BadRecord

Message: TypeAlias = dict[str, Any]

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    "human": "user",
    **dict.fromkeys(("gpt", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
    "tool_response": "tool",
}
_TURNS = ("messages", "conversations", "conversation")
_REASONING = ("reasoning_content", "thinking", "reasoning")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_TRANSFORM = "Convert it with transform="


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None
    # The turns with `weight: 0`.
    muted: frozenset[int] = frozenset()
    # How many turns are a prompt, which is there to be read.
    prompt_turns: int = 0
    # Tool calls that the record has as a turn's text, for a template that knows no others.
    calls_as_text: Mapping[int, str] = {}
    # The record's own `chat_template_kwargs`, as JSON.
    variables: str = "{}"

    def through(self, turn: int) -> "Conversation":
        return self._replace(messages=self.messages[: turn + 1])


def bad_record(cause: str, fix: str) -> BadRecord:
    return BadRecord(f'{cause}. {fix}, or pass on_bad_record="skip".')


def is_conversation(value: object) -> bool:
    """Whether it is a list of turns, or a record that has one."""
    if isinstance(value, Mapping):
        return any(_is_turns(value.get(key)) for key in (*_TURNS, "prompt"))
    return isinstance(value, Conversation) or _is_turns(value)


def _is_turns(value: object) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return False
    return isinstance(value[0], Mapping) and ("role" in value[0] or "from" in value[0])


def parse_conversation(record: Any) -> Conversation | None:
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
    for key in _MEDIA:
        if record.get(key) not in (None, "", []):
            raise bad_record(f'it has "{key}", and only text can be trained on', "Remove it")
    turns, prompt_turns = _turns(record)
    if not turns:
        return None
    muted: set[int] = set()
    calls_as_text: dict[int, str] = {}
    system = record.get("system") or record.get("system_prompt")
    if system and _message(turns[0], 0, set(), {})["role"] != "system":
        turns, prompt_turns = [{"role": "system", "content": system}, *turns], prompt_turns + 1
    messages = [_message(turn, at, muted, calls_as_text) for at, turn in enumerate(turns)]
    for at in calls_as_text:
        # Templates name the tool that answers, which such a record leaves to be understood.
        calls, following = messages[at].get("tool_calls", []), messages[at + 1 : at + 2]
        if len(calls) == 1 and following and following[0]["role"] == "tool":
            following[0].setdefault("name", calls[0]["function"]["name"])
    tools = _json_field(record, "tools", list) or None
    if tools:
        tools = [_wrapped(_from_json(tool, "a tool", dict)) for tool in tools]
    variables = _json_field(record, "chat_template_kwargs", dict)
    given = json.dumps({k: v for k, v in variables.items() if v is not None}) if variables else "{}"
    return Conversation(messages, tools, frozenset(muted), prompt_turns, calls_as_text, given)


def _turns(record: Mapping[str, Any]) -> tuple[list[Any], int]:
    for key in _TURNS:
        if (turns := record.get(key)) is not None:
            return (_from_json(turns, f'"{key}"', list) if turns != "" else []), 0
    prompt, answer = record.get("prompt"), record.get("completion", record.get("response"))
    if prompt is not None and (answer is not None or _is_turns(prompt)):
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
        f'"prompt" with "completion" (found: {found})',
        _TRANSFORM,
    )


def _as_turns(value: Any, role: str) -> list[Any]:
    if isinstance(value, Mapping):
        return [value]
    return list(value) if _is_turns(value) else [{"role": role, "content": value}]


def _message(turn: Any, at: int, muted: set[int], calls_as_text: dict[int, str]) -> Message:
    if type(turn) is dict and len(turn) == 2:
        role, content = turn.get("role"), turn.get("content")
        if type(content) is str and role in ("user", "assistant", "system"):
            return {"role": role, "content": content}
    if not isinstance(turn, Mapping):
        raise bad_record(f"turn {at + 1} is not an object with a role and a content", _TRANSFORM)
    # Tables give every turn the fields of all the others, as nulls.
    rest = {key: value for key, value in turn.items() if value is not None}
    name = str(rest.pop("role", None) or rest.pop("from", None)).lower()
    if name not in _ROLES:
        raise bad_record(
            f'turn {at + 1} has the unknown role "{name}"',
            'Rename it to "system", "user", "assistant" or "tool" with transform=',
        )
    content = rest.pop("content", None) if "content" in rest else rest.pop("value", None)
    calls = rest.pop("tool_calls", None) or rest.pop("function_call", None)
    if name in ("function_call", "tool_call") and not calls:
        calls = calls_as_text[at] = _text(content)
        content = ""
    if content is None and not calls and not any(key in rest for key in _REASONING):
        raise bad_record(f'turn {at + 1} has no "content"', _TRANSFORM)
    if (weight := rest.pop("weight", 1)) not in (0, 1):
        raise bad_record(f"turn {at + 1} has the weight {weight!r}", "Make it 0 or 1")
    if not weight:
        muted.add(at)
    if _ROLES[name] == "tool" and isinstance(content, dict | list) and not _is_parts(content):
        content = json.dumps(_plain(content), ensure_ascii=False)
    message: Message = {"role": _ROLES[name], "content": "" if content is None else _text(content)}
    if any(reasoning := [rest.pop(key, None) for key in _REASONING]):
        message["reasoning_content"] = message["thinking"] = _text(next(filter(None, reasoning)))
    if calls and (calls := _from_json(calls, f"the tool call of turn {at + 1}", list | dict)):
        if message["role"] != "assistant":
            raise bad_record(f"turn {at + 1} has tool calls but is no assistant's", _TRANSFORM)
        message["tool_calls"] = [*map(_call, calls if isinstance(calls, list) else [calls])]
    message.update(_plain(rest))
    return message


def _call(call: Any) -> Message:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise bad_record('a tool call has no "name"', _TRANSFORM)
    arguments = function.get("arguments", function.get("parameters"))
    function = {"name": function["name"], "arguments": {} if arguments is None else arguments}
    return {"type": "function", "function": function} | (
        {"id": call["id"]} if call.get("id") else {}
    )


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    """ShareGPT lists bare functions, and templates expect each inside a tool."""
    is_bare = "name" in tool and "function" not in tool and "type" not in tool
    return {"type": "function", "function": tool} if is_bare else tool


def _is_parts(content: Any) -> bool:
    kinds = ("text", "image", "input_", "output_text", "audio", "video", "file")
    return isinstance(content, list) and any(
        isinstance(part, Mapping) and str(part.get("type")).startswith(kinds) for part in content
    )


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
            raise bad_record(f"a turn has a part {what}; only text can be trained on", "Remove it")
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
    return value if _is_turns(value) else _plain(value)


def _plain(value: Any) -> Any:
    """A template is someone else's code, and is given no object with methods of its own."""
    try:
        return msgspec.to_builtins(value)
    except TypeError as error:
        raise bad_record(f"it holds more than JSON can ({error})", _TRANSFORM) from None
