"""Rendering a chat template, and probing it for what it writes and what it leaves out."""

import json
import re
from datetime import datetime
from functools import cached_property
from typing import Any

from ..errors import UserError, first_line
from ..tokens.record_encoder import BadRecord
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


TAG = re.compile(r"<[^<>\s]{1,60}>|\[/?[A-Z_]{1,60}\]")
_ATOM = re.compile(rf"{TAG.pattern}|[^\W\d]+|.", re.DOTALL)
_QUESTION, _ANSWER = turn("user", ASKED), turn("assistant", ANSWERED)
_MORE = [turn("user", NEXT), turn("assistant", "x")]


def unsure(why: str) -> BadRecord:
    return bad_record(f"the assistant's tokens cannot be told for certain: {why}", OTHER_TEMPLATE)


def shared_start(first: str, second: str, at: int = 0) -> str:
    """What `first` and `second[at:]` both start with, never ending inside a word or a tag."""
    for ours, theirs in zip(_ATOM.finditer(first), _ATOM.finditer(second, at), strict=False):
        if ours[0] != theirs[0]:
            return first[: ours.start()]
    return first[: len(second) - at]


class Edges:
    """What a template writes around an assistant's turn, learnt from a few tiny conversations."""

    def __init__(self, render: Renderer, with_tools: bool) -> None:
        self._render, self._tools = render, TOOLS if with_tools else None
        self._leads: dict[str, tuple[re.Pattern[str], str]] = {}

    def _after(self, marker: str, messages: list[Message], prompts: bool = False) -> str:
        calls = any("tool_calls" in message for message in messages)
        messages = self._render.messages_of(Conversation(messages, calls_as_text={1: "x"}))
        text = self._render(messages, TOOLS if calls else self._tools, prompts)
        if marker not in text:
            raise unsure("the chat template leaves out a turn")
        return text.rpartition(marker)[2]

    def lead(self, role: str) -> tuple[re.Pattern[str], str]:
        """What always lies between a turn of `role` and the answer, and what a prompt adds to it.

        The answer starts where it parts from the generation prompt. After a turn that is neither
        a user's nor a tool's, it is the header alone.
        """
        if role not in self._leads:
            self._leads[role] = self._lead(role)
        return self._leads[role]

    def _lead(self, role: str) -> tuple[re.Pattern[str], str]:
        marker, before = ASKED, [_QUESTION]
        if role == "tool":
            result = turn("tool", RESULT, name=FUNCTION, tool_call_id=CALL_ID)
            marker, before = RESULT, [_QUESTION, calling({"x": ARGUMENT}), result]
        prompt = self._after(marker, before, prompts=True)
        thoughtful = _ANSWER | {"reasoning_content": THOUGHT, "thinking": THOUGHT}
        earlier, *others = (
            self._after(marker, [*before, *more]).partition(ANSWERED)[0]
            for more in ([_ANSWER, *_MORE], [_ANSWER], [thoughtful])
        )
        lead = min((shared_start(prompt, text) for text in (earlier, *others)), key=len)
        header = lead[len(shared_start(lead, self._after(marker, before))) :]
        opening, unused = earlier[len(lead) :].strip(), prompt[len(lead) :]
        if opening and role == "tool" and not header.strip():
            # No generation prompt follows a tool's result, and yet the answer has the usual header.
            return self.lead("system")
        if opening and (not header.strip() or (unused.strip() and not TAG.match(opening))):
            raise unsure("the chat template's generation prompt is not how it starts an answer")
        if role not in ("user", "tool") and not (lead := header).strip():
            raise unsure("an answer follows no question, and the template gives it no header")
        pattern = re.escape(lead).replace(FUNCTION, r"[^\n]*?").replace(CALL_ID, r"[^\n]*?")
        return re.compile(pattern), unused

    @cached_property
    def closers(self) -> tuple[str, str]:
        """What ends an answer in the middle of a conversation, and what ends its last."""
        last = self._after(ANSWERED, [_QUESTION, _ANSWER])
        between = self._after(ANSWERED, [_QUESTION, _ANSWER, *_MORE]).partition(NEXT)[0]
        return self._closers(between, last)

    @cached_property
    def call_closers(self) -> tuple[str, str]:
        """The tags that end a turn of tool calls, in the same two places."""
        messages = [_QUESTION, calling({"x": ARGUMENT})]
        result = turn("tool", RESULT, name=FUNCTION, tool_call_id=CALL_ID)
        between = self._after(ARGUMENT, [*messages, result, _ANSWER]).partition(RESULT)[0]
        middle, last = self._closers(between, self._after(ARGUMENT, messages))
        if not self.closers[1].strip() and (following := TAG.search(between, len(middle))):
            middle = between[: following.end()]  # As its answers end by the next turn's tag.
        tags = [TAG.findall(closer) for closer in (middle, last)]
        if not all(found and found.count(found[-1]) == 1 for found in tags):
            raise unsure("the chat template ends a tool call with no token of its own")
        return tags[0][-1], tags[1][-1]

    def _closers(self, between: str, last: str) -> tuple[str, str]:
        if (shared := shared_start(last, between)).strip():
            # A template may start the next turn unasked, and that is no part of this one.
            prompted = self._after(ASKED, [_QUESTION], prompts=True)
            tags = list(TAG.finditer(shared))
            opens = len(tags) > 1 and last[tags[-1].end() :].strip()
            if opens and prompted.endswith(last[tags[-1].start() :]):
                shared = shared[: tags[-1].start()]
            return shared.rstrip(), shared.rstrip()
        # They differ, or the model ends its turn by writing the tag that starts the next.
        middle, final = (TAG.match(text, len(shared)) for text in (between, last))
        if last.strip() and not final:
            raise unsure("the chat template ends the last answer unlike the others")
        closer = between[: middle.end()] if middle else shared
        return closer, last[: final.end()] if final else shared


_FIX = "Change it with transform=, pass another chat_template="
# Fields of a turn that hold text for the model, and that only some templates read.
_RARE_FIELDS = ("tools", "functions", "function_calls", "refusal")
_KEPT_SHAPES = 4096


class Omissions:
    """Refuses a conversation of which the template leaves something out.

    Conversations of one shape lose the same parts, so each shape is looked at once.
    """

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
