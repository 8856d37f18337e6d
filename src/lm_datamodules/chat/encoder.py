"""A conversation's ids, and which of them are targets."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import check_choice
from ..store.labelled import BadRecord, Example, RecordEncoder
from ..tokenization import Tokenizer
from ..tokenization.located import Located, encode_located
from .layouts import Conversation, bad_record, parse_conversation
from .spans import Span
from .template import ChatTemplate

CUT, TOO_LONG, NO_LABEL, NO_REASONING = "cut", "too long", "no label", "no reasoning"
# A shortened conversation can render longer than it was inside the whole. After this many tries
# the steps back double, so that the time stays near linear.
_SINGLE_STEPS = 8


@dataclass(frozen=True)
class ChatEncoder(RecordEncoder):
    template: ChatTemplate
    train_on: str
    longest: int

    def __post_init__(self) -> None:
        check_choice("train_on", self.train_on, ("assistant", "last", "all"))

    def description(self) -> object:
        template = self.template.description()
        return {"chat": 1, "template": template, "train_on": self.train_on, "longest": self.longest}

    def parse(self, record: Any) -> Conversation | None:
        return parse_conversation(record)

    def split_text(self, parsed: Conversation) -> str:
        first = next((m for m in parsed.messages if m["role"] == "user"), parsed.messages[0])
        return str(first["content"])

    def encode(self, parsed: list[Conversation], tokenizer: Tokenizer) -> list[Example | BadRecord]:
        results: list[Example | BadRecord] = []
        for conversation, one in zip(parsed, self._tokens(parsed, tokenizer), strict=True):
            try:
                if isinstance(one, BadRecord):
                    results.append(one)
                elif len(one[0].ids) <= self.longest:
                    results.append(self._example(conversation, *one))
                else:
                    results.append(self._shortened(conversation, one[0], tokenizer))
            except BadRecord as error:
                results.append(error)
        return results

    def _tokens(
        self, conversations: list[Conversation], tokenizer: Tokenizer
    ) -> list[tuple[Located, list[Span]] | BadRecord]:
        texts: list[str] = []
        spans: list[list[Span] | BadRecord] = []
        for conversation in conversations:
            try:
                text, found = self._rendered(conversation, self.train_on != "all")
                spans.append(found)
            except BadRecord as error:
                text = ""
                spans.append(error)
            texts.append(text)
        return [
            found if isinstance(found, BadRecord) else (tokens, found) if tokens else _unplaced()
            for tokens, found in zip(encode_located(tokenizer, texts), spans, strict=True)
        ]

    def _rendered(self, conversation: Conversation, with_spans: bool) -> tuple[str, list[Span]]:
        """The text, and its spans in bytes."""
        text, spans = self.template.render(conversation, with_spans or bool(conversation.muted))
        if text.isascii():
            return text, spans
        in_bytes, at, size = [], 0, 0
        try:
            for turn, start, end in spans:
                first = size + len(text[at:start].encode())
                at, size = end, first + len(text[start:end].encode())
                in_bytes.append(Span(turn, first, size))
            text[at:].encode()
        except UnicodeEncodeError:
            raise bad_record("it has half of a surrogate pair", "Correct the text") from None
        return text, in_bytes

    def _example(
        self,
        conversation: Conversation,
        tokens: Located,
        spans: list[Span],
        note: str | None = None,
    ) -> Example:
        trains_all = self.train_on == "all"
        is_target = np.full(len(tokens.ids), trains_all)
        if self.train_on == "last":
            spans = [span for span in spans if span.turn == spans[-1].turn]
        for span in spans:
            is_muted = span.turn in conversation.muted
            if is_muted if trains_all else not is_muted and span.turn >= conversation.prompt_turns:
                is_target[_tokens_of(span, tokens)] = not trains_all
        if not is_target[1:].any():
            return _left_out(NO_LABEL)
        remark = NO_REASONING if _loses_reasoning(conversation, tokens) else None
        return Example(tokens.ids, is_target, note, remark)

    def _shortened(self, whole: Conversation, tokens: Located, tokenizer: Tokenizer) -> Example:
        """It is rendered anew, since a template may write a last turn unlike the others."""
        ends: dict[int, int] = {}
        for turn, _, end in self._rendered(whole, True)[1]:
            if turn not in whole.muted and (self.train_on == "all" or turn >= whole.prompt_turns):
                ends.setdefault(turn, end)
        if not ends and self.train_on != "all":
            return _left_out(NO_LABEL)
        room = tokens.ends[self.longest - 1]
        turns, tries = [turn for turn, end in ends.items() if end <= room], 0
        while turns:
            shorter = whole.through(turns[-1])
            if isinstance(one := self._tokens([shorter], tokenizer)[0], BadRecord):
                raise one
            if len(one[0].ids) <= self.longest:
                return self._example(shorter, *one, CUT)
            tries += 1
            del turns[-(2 ** max(0, tries - _SINGLE_STEPS)) :]
        return _left_out(TOO_LONG)


def _tokens_of(span: Span, tokens: Located) -> slice:
    """A token across an edge is the span's, unless only its white space is and it has more."""
    _, utf8, starts, ends = tokens
    first, stop = int(ends.searchsorted(span.start, "right")), int(starts.searchsorted(span.end))
    if first < stop and (start := starts[first]) < span.start:
        first += bool(
            utf8[start : span.start].strip() and not utf8[span.start : ends[first]].strip()
        )
    if first < stop and (end := ends[stop - 1]) > span.end:
        stop -= bool(utf8[span.end : end].strip() and not utf8[starts[stop - 1] : span.end].strip())
    return slice(first, stop)


def _loses_reasoning(conversation: Conversation, tokens: Located) -> bool:
    """Of its last turn. A template that knows reasoning drops that of earlier ones on purpose."""
    reasoning = conversation.messages[-1].get("thinking", "")
    return reasoning.strip().encode(errors="replace") not in tokens.utf8


def _left_out(note: str) -> Example:
    return Example(np.empty(0, np.uint32), np.empty(0, np.bool_), note)


def _unplaced() -> BadRecord:
    return bad_record(
        "the tokenizer cannot tell where its tokens lie in this text",
        "Use one that has a tokenizer.json",
    )
