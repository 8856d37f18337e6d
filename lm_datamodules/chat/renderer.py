"""A template with its variables, and the form in which it wants messages."""

import json
from datetime import datetime
from functools import cached_property
from typing import Any

from ..errors import UserError, first_line
from ..tokens.labelled import BadRecord
from .layouts import Conversation, Message, bad_record

DEFAULT_DAY = "2025-01-01"
OTHER_TEMPLATE = "Pass another chat_template="
# Stand-ins for text. Digits come through trimming, escaping and changes of case.
MARKER = "73910582{:07d}4".format
ASKED, ANSWERED, RESULT, NEXT, ARGUMENT, THOUGHT = map(MARKER, range(6))
FUNCTION, CALL_ID = "probed_function", "probedid9"
_PARAMETERS = {
    "type": "object",
    "properties": {"x": {"type": "string", "description": "x"}},
    "required": ["x"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": FUNCTION, "description": "x", "parameters": _PARAMETERS},
    }
]


def turn(role: str, content: str, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


def calling(arguments: object) -> Message:
    function = {"name": FUNCTION, "arguments": arguments}
    call = {"type": "function", "id": CALL_ID, "function": function}
    return turn("assistant", "", tool_calls=[call])


class Renderer:
    def __init__(self, source: str, variables: dict[str, Any]) -> None:
        from jinja2 import TemplateSyntaxError
        from transformers.utils.chat_template_utils import _compile_jinja_template

        try:
            self._template = _compile_jinja_template(source)
        except TemplateSyntaxError as error:
            raise UserError(
                f"The chat template is not valid Jinja at line {error.lineno}: "
                f"{first_line(error)}. Pass a corrected one as chat_template=."
            ) from None
        try:
            today = datetime.fromisoformat(variables.get("today", DEFAULT_DAY))
        except (TypeError, ValueError):
            raise UserError(
                f'template_kwargs has today={variables["today"]!r}. Write it as "{DEFAULT_DAY}".'
            ) from None
        defaults = {**self._template.globals, "documents": None}
        self._variables = {**defaults, **variables, "strftime_now": today.strftime}
        self.source, self.eos = source, variables.get("eos_token")
        # Templates of models that also see images may take nothing but lists of parts.
        self._wants_parts = False
        if ASKED not in self.attempt([turn("user", ASKED)], None):
            self._wants_parts = True
            self._wants_parts = ASKED in self.attempt([turn("user", ASKED)], None)

    def __call__(self, messages: list[Message], tools: Any, prompts: bool = False) -> str:
        if self._wants_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        variables = self._variables | {"messages": messages, "add_generation_prompt": prompts}
        variables["tools"] = tools or self._variables.get("tools")
        try:
            # As `render` does it, but for merging the globals anew each time.
            context = self._template.new_context(variables, shared=True)
            return "".join(self._template.root_render_func(context))
        except Exception as error:  # A template can raise anything.
            raise bad_record(
                f"the chat template refuses this conversation: {first_line(error)}",
                "Correct it with transform=, pass another chat_template=",
            ) from error

    def attempt(self, messages: list[Message], tools: Any) -> str:
        """The rendering, or nothing if the template refuses."""
        try:
            return self(messages, tools)
        except BadRecord:
            return ""

    @cached_property
    def _argument_forms(self) -> tuple[bool, bool]:
        """Whether it writes a call's arguments when they are an object, and when they are JSON."""
        text = json.dumps(arguments := {"x": ARGUMENT})
        as_object, as_text = (
            self.attempt([turn("user", ASKED), calling(form)], TOOLS) for form in (arguments, text)
        )
        return ARGUMENT in as_object, text in as_text

    def messages_of(self, conversation: Conversation) -> list[Message]:
        return [
            self._with_calls(message, conversation.calls_as_text.get(at))
            if "tool_calls" in message
            else message
            for at, message in enumerate(conversation.messages)
        ]

    def _with_calls(self, message: Message, as_text: str | None) -> Message:
        takes_objects, takes_text = self._argument_forms
        if not takes_objects and not takes_text:
            if as_text is None:
                raise bad_record("the chat template does not write tool calls", OTHER_TEMPLATE)
            return turn("assistant", as_text)
        calls = []
        for call in message["tool_calls"]:
            arguments = call["function"]["arguments"]
            if isinstance(arguments, str) and not takes_text:
                try:
                    arguments = json.loads(arguments or "{}")
                except ValueError:
                    raise bad_record("a tool call's arguments are not JSON", "Fix them") from None
            elif not isinstance(arguments, str) and not takes_objects:
                arguments = json.dumps(arguments, ensure_ascii=False)
            calls.append(call | {"function": call["function"] | {"arguments": arguments}})
        return message | {"tool_calls": calls}
