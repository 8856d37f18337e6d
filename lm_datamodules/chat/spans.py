"""Where the assistant's turns lie in a rendered conversation.

The conversation is rendered again with a marker in place of each text. In that skeleton nothing
that anyone said can be taken for the template's own. The places found there hold for the real
rendering once it is shown to be the skeleton with the texts put back. Conversations of one shape
share a skeleton, so most are rendered once.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

from .layouts import Message, bad_record
from .renderer import MARKER, OTHER_TEMPLATE, TAG, Edges, Omissions, Renderer, shared_start, unsure

_MARKERS = re.compile(r"73910582(\d{7})4")
# Text that a template looks for in a message.
_SOUGHT = re.compile(
    r"""["']([^"'\\\n]{2,40})["']\s+(?:not\s+)?in\b"""
    r"""|\.(?:r?split|replace|startswith|endswith)\(\s*["']([^"'\\\n]{2,40})["']"""
)
_KEPT_SKELETONS = 256


class Span(NamedTuple):
    turn: int
    start: int
    end: int


class _Marked:
    """Messages with markers for texts. What `kept` matches stays, for the template to act on."""

    def __init__(self, messages: list[Message], kept: re.Pattern[str] | None) -> None:
        self._kept = kept
        self.texts: list[str] = []
        self.owners: list[tuple[int, str]] = []
        self.messages = [self._message(at, message) for at, message in enumerate(messages)]

    def _message(self, at: int, message: Message) -> Message:
        marked = dict(message)
        if reasoning := message.get("thinking"):
            marked["thinking"] = marked["reasoning_content"] = self._text(reasoning, at, "thinking")
        calls = message.get("tool_calls")
        if message["content"].strip() or not (calls or message["role"] in ("system", "developer")):
            marked["content"] = self._text(message["content"], at, "content")
        if calls:
            marked["tool_calls"] = [
                call | {"function": function | {"name": self._marker(function["name"], at, "call")}}
                for call in calls
                for function in [call["function"]]
            ]
        return marked

    def _text(self, text: str, at: int, kind: str) -> str:
        if self._kept is None:
            return self._marker(text, at, kind)
        pieces, before = self._kept.split(text), len(self.texts)
        for index in range(0, len(pieces), 2):
            if core := pieces[index].strip():
                pieces[index] = pieces[index].replace(core, self._marker(core, at, kind), 1)
        return "".join(pieces) + (self._marker("", at, kind) if len(self.texts) == before else "")

    def _marker(self, text: str, at: int, kind: str) -> str:
        self.texts.append(text)
        self.owners.append((at, kind))
        return MARKER(len(self.texts) - 1)


class _Skeleton:
    """The template's own text, the slots between its pieces, and the spans as places in those."""

    def __init__(self, text: str, marked: _Marked) -> None:
        self._text, self._marked = text, marked
        self._found = [m for m in _MARKERS.finditer(text) if int(m[1]) < len(marked.texts)]
        self._slots = [int(found[1]) for found in self._found]
        self._starts = [0, *(found.end() for found in self._found)]
        ends = [*(found.start() for found in self._found), len(text)]
        self._pieces = [text[start:end] for start, end in zip(self._starts, ends, strict=True)]
        self._places: list[tuple[int, int, int, int, int]] | None = None

    def fit(self, real: str, texts: list[str]) -> list[int] | None:
        """Where each piece starts in `real`, if that is this with `texts` in its slots."""
        if not real.startswith(self._pieces[0]):
            return None
        starts, at = [0], len(self._pieces[0])
        for slot, piece in zip(self._slots, self._pieces[1:], strict=True):
            for text in _as_written(texts[slot]):
                if real.startswith(text, at) and real.startswith(piece, at + len(text)):
                    break
            else:
                return None
            starts.append(at + len(text))
            at += len(text) + len(piece)
        return starts if at == len(real) else None

    def spans(self, starts: list[int], edges: Edges, eos: str | None) -> list[Span]:
        if self._places is None:
            self._places = [
                (turn, *self._place(start), *self._place(end))
                for turn, start, end in self._marked_spans(edges, eos)
            ]
        return [Span(turn, starts[a] + i, starts[b] + j) for turn, a, i, b, j in self._places]

    def _place(self, at: int) -> tuple[int, int]:
        piece = bisect_right(self._starts, at) - 1
        return piece, at - self._starts[piece]

    def _extents(self) -> list[tuple[int, int, int]]:
        """Each turn that is written, in order, with its first marker's start and last's end."""
        messages, owners = self._marked.messages, self._marked.owners
        seen: set[int] = set()
        extents: list[tuple[int, int, int]] = []
        for slot, found in zip(self._slots, self._found, strict=True):
            at, kind = owners[slot]
            if slot in seen:
                if kind != "call" and messages[at]["role"] == "assistant":
                    raise unsure(f"the chat template writes turn {at + 1} twice")
                continue
            seen.add(slot)
            start = extents.pop()[1] if extents and extents[-1][0] == at else found.start()
            extents.append((at, start, found.end()))
        written = {owners[slot] for slot in seen}
        for slot, (at, kind) in enumerate(owners):
            # Templates drop old reasoning, also where it is the content of a turn with calls.
            may_go = kind == "thinking" or messages[at]["role"] == "system"
            may_go |= "tool_calls" in messages[at] or messages[at]["role"] == "developer"
            if slot not in seen if kind == "call" else not may_go and (at, kind) not in written:
                what = (
                    "a tool call of turn" if kind == "call" else f"the {messages[at]['role']} turn"
                )
                raise bad_record(f"the chat template leaves out {what} {at + 1}", OTHER_TEMPLATE)
        order = [at for at, _, _ in extents if messages[at]["role"] not in ("system", "developer")]
        if order != sorted(set(order)):
            raise unsure("the chat template changes the order of turns")
        return extents

    def _marked_spans(self, edges: Edges, eos: str | None) -> Iterator[Span]:
        text, messages, extents = self._text, self._marked.messages, self._extents()
        end = 0
        for index, (at, first, last) in enumerate(extents):
            if (message := messages[at])["role"] != "assistant":
                continue
            before, _, after = extents[index - 1] if index else (at, 0, 0)
            lead, prompted = edges.lead(messages[before]["role"])
            is_adjacent = messages[before]["role"] in ("user", "tool")
            is_adjacent &= not _tail(messages[before]["content"])
            match = lead.match(text, after, first) if is_adjacent else None
            leads = [match] if match else list(lead.finditer(text, max(after, end), first))
            if len(leads) != 1:
                raise unsure(f"turn {at + 1} does not start as the generation prompt does")
            start = leads[0].end()
            start += len(shared_start(prompted, text[start:first]))

            is_last = index + 1 == len(extents)
            limit = len(text) if is_last else extents[index + 1][1]
            if calls := message.get("tool_calls"):
                closer = edges.call_closers[is_last]
                if closer in str(calls[-1]["function"]["arguments"]):
                    raise unsure(f"a tool call of turn {at + 1} has {closer} in its arguments")
                end = text.find(closer, last, limit)
            else:
                closer, tail = edges.closers[is_last], _tail(message["content"])
                end = last + len(shared_start(tail, text, last))
                if not text.startswith(closer, end):
                    end = last + len(tail.rstrip())
                if not text.startswith(closer, end):
                    closer = edges.closers[is_last].lstrip()
                    end = text.find(closer, end, limit)
            if end < 0:
                raise unsure(f"turn {at + 1} does not end as other answers do")
            yield Span(at, start, end := end + len(closer))
            if is_last and eos and text[end:].strip() == eos:
                yield Span(at, ending := text.index(eos, end), ending + len(eos))


def _tail(marked: str) -> str:
    return _MARKERS.split(marked)[-1]


def _as_written(text: str) -> Iterator[str]:
    """The ways in which a template writes a text."""
    yield text
    yield from (text.strip(), text.lstrip("\n"), text.strip("\n"), text.lstrip(), text.rstrip())
    yield json.dumps(text, ensure_ascii=False)[1:-1]
    yield json.dumps(text)[1:-1]


class SpanFinder:
    def __init__(self, render: Renderer, with_tools: bool) -> None:
        self.render, self.edges = render, Edges(render, with_tools)
        self.omissions = Omissions(render)
        self._skeletons: dict[tuple[str, ...], _Skeleton] = {}
        sought = {a or b for a, b in _SOUGHT.findall(render.source)}
        words = map(re.escape, sorted(sought, key=lambda word: (-len(word), word)))
        self._kept = re.compile("(" + "|".join([TAG.pattern, *words, r"[\r\n]+"]) + ")")

    def __call__(self, text: str, messages: list[Message], tools: Any) -> list[Span]:
        """The spans of `text`, which is the rendering of `messages`."""
        is_plain = not tools and all(len(m) == 2 and m["content"].strip() for m in messages)
        shape = tuple(message["role"] for message in messages) if is_plain else ()
        skeleton = self._skeletons.get(shape)
        starts = skeleton and skeleton.fit(text, [message["content"] for message in messages])
        for kept in (None, self._kept)[bool(skeleton) :]:
            if starts:
                break
            marked = _Marked(messages, kept)
            skeleton = _Skeleton(self.render(marked.messages, tools), marked)
            starts = skeleton.fit(text, marked.texts)
            if shape and kept is None:
                if len(self._skeletons) >= _KEPT_SKELETONS:
                    self._skeletons.clear()
                self._skeletons[shape] = skeleton
        if not skeleton or not starts:
            raise unsure("the chat template rewrites the text of a turn")
        return skeleton.spans(starts, self.edges, self.render.eos)
