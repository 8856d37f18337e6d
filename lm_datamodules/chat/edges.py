"""What a template writes around an assistant's turn, learnt from a few tiny conversations."""

import re
from functools import cached_property

from ..tokens.labelled import BadRecord
from .layouts import Conversation, Message, bad_record
from .renderer import (
    ANSWERED,
    ARGUMENT,
    ASKED,
    CALL_ID,
    FUNCTION,
    NEXT,
    OTHER_TEMPLATE,
    RESULT,
    THOUGHT,
    TOOLS,
    Renderer,
    calling,
    turn,
)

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
