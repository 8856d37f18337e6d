"""A conversation's ids, and which of them are targets."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..tokenization import Tokenizer
from ..tokenization.located import Located, encode_located
from ..tokens.record_encoder import BadRecord, Example, RecordEncoder
from .layouts import Conversation, bad_record, parse_conversation
from .spans import Span
from .template import ChatTemplate, placed

CUT, TOO_LONG, NO_LABEL, NO_REASONING = "cut", "too long", "no label", "no reasoning"
# A shortened conversation can render longer than it was inside the whole. After this many tries
# the steps back double, so that the time stays near linear.
_SINGLE_STEPS = 8
_THINK = re.compile("</?think>")


@dataclass(frozen=True)
class ChatEncoder(RecordEncoder):
    """Encodes a conversation in `template`, in at most `longest` tokens."""

    template: ChatTemplate
    train_on: str
    longest: int
    skips_bad: bool = False

    def description(self) -> object:
        template = self.template.description()
        return {"chat": 1, "template": template, "train_on": self.train_on, "longest": self.longest}

    def parse(self, record: Any) -> Conversation | None:
        return parse_conversation(record, self.template.edition)

    def split_text(self, parsed: Conversation) -> str:
        first = next((m for m in parsed.messages if m["role"] == "user"), parsed.messages[0])
        return str(first["content"])

    def encode(self, parsed: list[Conversation], tokenizer: Tokenizer) -> list[Example | BadRecord]:
        rendered = [self._attempt(conversation) for conversation in parsed]
        texts = ["" if isinstance(one, BadRecord) else one[0] for one in rendered]
        results: list[Example | BadRecord] = []
        for conversation, one, located in zip(
            parsed, rendered, encode_located(tokenizer, texts), strict=True
        ):
            try:
                if isinstance(one, BadRecord):
                    raise one
                if self._lacks_last_answer(conversation):
                    results.append(_left_out(NO_LABEL))
                    continue
                tokens = self._tokens(one[0], located, tokenizer)
                if len(tokens.ids) <= self.longest:
                    results.append(self._example(conversation, tokens, one[1]))
                else:
                    results.append(self._shortened(conversation, tokens, tokenizer))
            except BadRecord as error:
                results.append(error)
        return results

    def _lacks_last_answer(self, conversation: Conversation) -> bool:
        """An earlier answer is only context for the question that ends it."""
        is_open = conversation.messages[-1]["role"] == "user"
        return is_open and self.train_on == "last" and self.template.edition > 1

    def _attempt(self, conversation: Conversation) -> tuple[str, list[Span]] | BadRecord:
        try:
            return self._rendered(conversation, self.train_on != "all")
        except BadRecord as error:
            return error

    def _tokens(self, text: str, located: Located | None, tokenizer: Tokenizer) -> Located:
        shield = self.template.shield
        return shield.encode(text, tokenizer) if shield.is_in(text) else placed(located)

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
        if trains_all and self.template.edition > 1:
            _check_only_answers_are_muted(conversation)
        is_target = np.full(len(tokens.ids), trains_all)
        if self.train_on == "last":
            spans = _of_last_turn(spans)
        for span in spans:
            is_muted = span.turn in conversation.muted
            if is_muted if trains_all else not is_muted and span.turn >= conversation.prompt_turns:
                is_target[_tokens_of(span, tokens)] = not trains_all
        if not is_target[1:].any():
            return _left_out(NO_LABEL)
        remark = NO_REASONING if self._loses_reasoning(conversation, tokens, spans) else None
        return Example(tokens.ids, is_target, note, remark)

    def _loses_reasoning(self, whole: Conversation, tokens: Located, spans: list[Span]) -> bool:
        """Of its last turn. A template that knows reasoning drops that of earlier ones."""
        last, at = whole.messages[-1], len(whole.messages) - 1
        if "thinking" not in last and "</think>" not in last["content"]:
            return False
        inline = _THINK.split(last["content"].rpartition("</think>")[0])
        start = next((span.start for span in spans if span.turn == at), 0)
        thoughts = filter(None, map(str.strip, [last.get("thinking", ""), *inline]))
        return any(
            tokens.utf8.find(self.template.shield.hide(text).encode(errors="replace"), start) < 0
            for text in thoughts
        )

    def _shortened(self, whole: Conversation, tokens: Located, tokenizer: Tokenizer) -> Example:
        """It is rendered anew, since a template may write a last turn unlike the others."""
        ends: dict[int, int] = {}
        spans = self._rendered(whole, True)[1]
        if self.train_on == "last" and self.template.edition > 1:
            spans = _of_last_turn(spans)
        for turn, _, end in spans:
            if turn not in whole.muted and (self.train_on == "all" or turn >= whole.prompt_turns):
                ends.setdefault(turn, end)
        if not ends and self.train_on != "all":
            return _left_out(NO_LABEL)
        room = tokens.ends[self.longest - 1]
        turns, tries = [turn for turn, end in ends.items() if end <= room], 0
        while turns:
            shorter = whole.through(turns[-1])
            text, spans = self._rendered(shorter, self.train_on != "all")
            tokens = self._tokens(text, encode_located(tokenizer, [text])[0], tokenizer)
            if len(tokens.ids) <= self.longest:
                return self._example(shorter, tokens, spans, CUT)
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


def _of_last_turn(spans: list[Span]) -> list[Span]:
    return [span for span in spans if span.turn == spans[-1].turn]


def _check_only_answers_are_muted(conversation: Conversation) -> None:
    for at, message in enumerate(conversation.messages):
        if at in conversation.muted and message["role"] != "assistant":
            raise bad_record(
                f"the {message['role']} turn {at + 1} is marked as not to be trained, and "
                'train_on="all" can spare only answers',
                "Leave train_on= out, remove the mark with transform=",
            )


def _left_out(note: str) -> Example:
    return Example(np.empty(0, np.uint32), np.empty(0, np.bool_), note)
