"""Refusing a conversation of which the template leaves something out."""

from functools import cached_property
from typing import Any

from .layouts import Message, bad_record
from .renderer import ANSWERED, ARGUMENT, ASKED, MARKER, TOOLS, Renderer, calling, turn

_FIX = "Change it with transform=, pass another chat_template="
# Fields of a turn that hold text for the model, and that only some templates read.
_RARE_FIELDS = ("tools", "functions", "function_calls", "refusal")
_KEPT_SHAPES = 4096


class Omissions:
    """Conversations of one shape lose the same parts, so each shape is looked at once."""

    def __init__(self, render: Renderer) -> None:
        self._render = render
        self._whole: set[object] = set()
        self._unread = [field for field in _RARE_FIELDS if field not in render.source]

    def check(self, messages: list[Message], tools: Any) -> None:
        for at, message in enumerate(messages):
            for field in filter(message.get, self._unread):
                raise bad_record(f'the chat template leaves out "{field}" of turn {at + 1}', _FIX)
        turns = [
            (m["role"], bool(m["content"].strip()), len(m.get("tool_calls", ()))) for m in messages
        ]
        if (shape := (bool(tools), *turns)) not in self._whole:
            if what := self._left_out(messages, tools):
                raise bad_record(f"the chat template leaves out {what}", _FIX)
            if len(self._whole) < _KEPT_SHAPES:
                self._whole.add(shape)

    def _left_out(self, messages: list[Message], tools: Any) -> str | None:
        names: dict[str, str] = {}

        def marker(name: str) -> str:
            names[mark := MARKER(len(names))] = name
            return mark

        marked = [dict(message) for message in messages]
        for number, message in enumerate(marked, 1):
            calls = message.get("tool_calls")
            if message["content"].strip() and not calls:
                message["content"] = marker(f"the {message['role']} turn {number}")
            elif message["content"].strip() and not self._writes_text_beside_calls:
                message["content"] = marker(f"the text beside the tool call of turn {number}")
            if calls:
                name = f"a tool call of turn {number}"
                message["tool_calls"] = [
                    call | {"function": call["function"] | {"name": marker(name)}} for call in calls
                ]
        text = self._render(marked, tools)
        if tools and text == self._render.attempt(marked, [*tools, *TOOLS]):
            return 'the "tools"'
        return next((name for mark, name in names.items() if mark not in text), None)

    @cached_property
    def _writes_text_beside_calls(self) -> bool:
        """If so, it is reasoning to a template that drops it from earlier turns."""
        call = calling({"x": ARGUMENT}) | {"content": ANSWERED}
        return ANSWERED in self._render.attempt([turn("user", ASKED), call], TOOLS)
