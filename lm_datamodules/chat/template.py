"""A chat template with all that it is rendered with."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ..errors import MissingFileError, UserError, first_line
from ..tokenization import Tokenizer
from ..tokenization.located import Located, encode_located
from ..tokens.record_encoder import BadRecord
from .layouts import Conversation, Message, bad_record, parse_conversation
from .renderer import DEFAULT_DAY, TAG, Renderer
from .spans import Span, SpanFinder

# Digits come through trimming, escaping and changes of case. No end of these is also their start.
_OPENING = "58203917460"
_STAND_IN = re.compile(rf"({_OPENING}[0-9]{{6}})")


class Shield:
    """Keeps a message as text where it spells a special token.

    The template sees a stand-in for each such spelling, so every special token in what it renders
    is its own. The stand-ins are then encoded as the text that they stand for.
    """

    def __init__(self, specials: tuple[str, ...]) -> None:
        self._is_on = bool(specials)
        # `str` escapes what does not print with a backslash.
        self._signs = {_OPENING, *(sign for text in specials for sign in (text[0], repr(text)[1]))}
        # The opening is hidden too, so that no message can spell a stand-in.
        spellings = sorted((*specials, _OPENING), key=len, reverse=True)
        self._stand_ins = {text: f"{_OPENING}{at:06}" for at, text in enumerate(spellings)}
        self._spellings = {stand_in: text for text, stand_in in self._stand_ins.items()}
        self._pattern = re.compile("|".join(map(re.escape, spellings)))

    def hide(self, value: Any) -> Any:
        """`value` with stand-ins in all of its strings."""
        # Nearly all text has none, and one look for a few characters shows it.
        if not self._is_on or not any(map(str(value).__contains__, self._signs)):
            return value
        if isinstance(value, str):
            return self._pattern.sub(lambda found: self._stand_ins[found[0]], value)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(one) for key, one in value.items()}
        return [*map(self.hide, value)] if isinstance(value, list | tuple) else value

    def is_in(self, text: str) -> bool:
        return self._is_on and _OPENING in text

    def reveal(self, text: str) -> str:
        if not self.is_in(text):
            return text
        return _STAND_IN.sub(lambda found: self._spellings.get(found[0], found[0]), text)

    def encode(self, text: str, tokenizer: Tokenizer) -> Located:
        """Places are those in `text`: each token of a spelling lies over its whole stand-in."""
        ids, starts, ends, at = [], [], [], 0
        for piece in filter(None, _STAND_IN.split(text)):
            size = len(piece.encode())
            if spelling := self._spellings.get(piece):
                tokens = _encode_piece(spelling, tokenizer.without_specials(), is_first=not at)
                if spelling != _OPENING and tokenizer.token_to_id(spelling) in tokens.ids.tolist():
                    cause = f"it spells {spelling}, which the tokenizer cannot encode as text"
                    raise bad_record(cause, "Take that out with transform=")
                zeros = np.zeros_like(tokens.starts)
                tokens = tokens._replace(starts=zeros, ends=zeros + size)
            else:
                tokens = _encode_piece(piece, tokenizer, is_first=not at)
            ids.append(tokens.ids)
            starts.append(tokens.starts + at)
            ends.append(tokens.ends + at)
            at += size
        return Located(np.hstack(ids), text.encode(), np.hstack(starts), np.hstack(ends))


def _encode_piece(piece: str, tokenizer: Tokenizer, is_first: bool) -> Located:
    """A newline before it takes the space that SentencePiece puts at the start of a text."""
    alone, led = encode_located(tokenizer, [piece, f"\n{piece}"])
    count = len(newline := tokenizer.encode("\n"))
    if not is_first and led and led.ids[:count].tolist() == newline:
        starts, ends = (np.maximum(edges[count:] - 1, 0) for edges in (led.starts, led.ends))
        return Located(led.ids[count:], piece.encode(), starts, ends)
    return placed(alone)


def placed(tokens: Located | None) -> Located:
    if tokens is None:
        raise bad_record(
            "the tokenizer cannot tell where its tokens lie in this text",
            "Use one that has a tokenizer.json",
        )
    return tokens


_OURS = ("messages", "add_generation_prompt", "strftime_now")
# Such as <|im_end|>, <end_of_turn> and </s>, but not the </answer> that may be meant as text.
_CONTROL = re.compile(r"<[^<>\s]*(?:[|｜]|end_of|eo[st](?![a-z]))[^<>\s]*>|</s>")


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    # For conversations with tools. Most tokenizers have one template for both.
    source_with_tools: str
    variables: Mapping[str, Any]
    # The texts that only the template may turn into special tokens.
    specials: tuple[str, ...]
    # Of the defaults. Under the first, conversations become the tokens that they did then.
    edition: int

    @classmethod
    def of(
        cls,
        tokenizer: Tokenizer,
        chat_template: str | os.PathLike[str] | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        edition: int = 2,
    ) -> "ChatTemplate":
        """`chat_template` is Jinja text, a file, or the name of one of the tokenizer's."""
        own = tokenizer.chat_templates
        if chat_template is not None:
            source = with_tools = own.get(str(chat_template)) or _read(chat_template)
        elif "default" in own:
            source, with_tools = own["default"], own.get("tool_use", own["default"])
        else:
            named = f" It has these, by name: {', '.join(own)}." if own else ""
            raise UserError(
                f"The tokenizer {tokenizer.name} has no chat template. Pass an instruct model's "
                f"tokenizer, or chat_template= with a template's text or file.{named}"
            )
        ids = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
        tokens = tokenizer.special_tokens or {
            name: tokenizer.decode([id_]) for name, id_ in ids.items() if id_ is not None
        }
        for name in () if tokenizer.special_tokens else tokens:
            if name in source and tokenizer.encode(str(tokens[name])) != [ids[name]]:
                raise UserError(
                    f"The chat template writes {name}, which {tokenizer.name} would spell out in "
                    f"pieces. Name a token that it can read with {name}=."
                )
        variables = {**tokens, **_variables(template_kwargs)}
        specials = tuple(tokenizer.special_texts()) if edition > 1 else ()
        template = cls(source, with_tools, variables, specials, edition)
        template._finder(Conversation([]))  # A mistake shows now, and not at the first record.
        return template

    def sources(self, tokenizer: Tokenizer) -> dict[str, str]:
        """By name, as a tokenizer saves them, with `template_kwargs` written in as defaults."""
        defaults = "".join(
            f"{{% set {name} = {name} | default({value!r}) %}}{{{{ '' }}}}"
            for name, value in self.variables.items()
            if value != tokenizer.special_tokens.get(name, ...) and name.isidentifier()
        )
        both = {"default": defaults + self.source, "tool_use": defaults + self.source_with_tools}
        return both if self.source != self.source_with_tools else {"default": both["default"]}

    def ends_of_turn(self) -> list[str]:
        """The last tag of a final answer, or else all its closing text, and that of a tool call."""
        ends, edges = [], self._finder(Conversation([])).edges
        with suppress(BadRecord):
            closer = edges.closers[1].strip() or edges.closers[0].strip()
            ends += (_CONTROL.findall(closer) or TAG.findall(closer) or [closer])[-1:]
            ends += _CONTROL.findall(edges.call_closers[1])
        return list(filter(None, ends))

    def check_end_of_turn(self, tokenizer: Tokenizer) -> None:
        """Refuse a control token that would be trained in pieces, at which nothing can stop."""
        tags = [*_CONTROL.findall(self.source), *(ends := self.ends_of_turn()[:1])]
        tags = [
            t for t in dict.fromkeys(tags) if _CONTROL.match(t) and tokenizer.token_to_id(t) is None
        ]
        for end in {*ends} & {*tags}:
            raise UserError(
                f"The chat template ends a turn with {end}, which is not a token of "
                f"{tokenizer.name}, so the model would not learn to stop. Pass "
                f"special_tokens={json.dumps([*tokenizer.added, *tags], ensure_ascii=False)}."
            )

    def description(self) -> object:
        first = [self.source, self.source_with_tools, dict(self.variables), DEFAULT_DAY]
        return first if self.edition == 1 else [*first, self.edition]

    @cached_property
    def shield(self) -> Shield:
        return Shield(self.specials)

    @cached_property
    def _variables_json(self) -> str:
        return json.dumps(self.variables)

    def _finder(self, conversation: Conversation) -> SpanFinder:
        with_tools = bool(conversation.tools)
        tools = self.variables.get("tools")
        if (own := conversation.variables) != "{}":
            variables = self.shield.hide(json.loads(own))
            own, tools = json.dumps(variables), variables.get("tools", tools)
        selects_tools = with_tools or (tools is not None and self.edition > 1)
        source = self.source_with_tools if selects_tools else self.source
        return _finder(source, self._variables_json, own, with_tools)

    def _inputs(self, conversation: Conversation) -> tuple[SpanFinder, list[Message], Any]:
        finder = self._finder(conversation)
        messages = self.shield.hide(finder.render.messages_of(conversation))
        return finder, messages, self.shield.hide(conversation.tools)

    def render(self, conversation: Conversation, with_spans: bool = True) -> tuple[str, list[Span]]:
        """The text, with the shield's stand-ins, and what of it the assistant has to produce."""
        finder, messages, tools = self._inputs(conversation)
        text = finder.render(messages, tools)
        if self.edition > 1:
            finder.omissions.check(messages, tools)
        return text, finder(text, messages, tools) if with_spans else []

    def prompt_and_answer(self, conversation: Any) -> tuple[str, str]:
        """All before a final assistant's turn, with the generation prompt, and that turn's text.

        The answer is empty if someone else speaks last. Tool calls are as the template has them.
        The prompt has the shield's stand-ins.
        """
        parsed = parse_conversation(conversation, self.edition)
        if parsed is None or [message["role"] for message in parsed.messages] == ["assistant"]:
            raise bad_record("the conversation has no prompt", "Remove it")
        finder, messages, tools = self._inputs(parsed)
        answer = ""
        if messages[-1]["role"] == "assistant":
            answer = (last := messages.pop())["content"]
            if "tool_calls" in last:
                text, spans = self.render(parsed)
                span = next(span for span in spans if span.turn == len(messages))
                answer = text[span.start : span.end].removesuffix(finder.render.eos or "")
        prompt = finder.render(messages, tools, prompts=True)
        if self.edition > 1:
            finder.omissions.check(messages, tools)
        return prompt, self.shield.reveal(answer)


@lru_cache(maxsize=16)
def _finder(source: str, variables: str, of_record: str, with_tools: bool) -> SpanFinder:
    return SpanFinder(Renderer(source, json.loads(variables) | json.loads(of_record)), with_tools)


def _read(given: object) -> str:
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return given
    if not isinstance(given, str | os.PathLike):
        raise UserError(f"chat_template= got a {type(given).__name__}. Pass Jinja text or a file.")
    if not os.path.isfile(path := Path(given).expanduser()):
        raise MissingFileError(
            f"chat_template={os.fspath(given)!r} is neither Jinja text nor a file. Check the path."
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
        found = json.loads(text)["chat_template"] if path.suffix == ".json" else text
        if isinstance(found, list):
            found = {one["name"]: one["template"] for one in found}["default"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} has no chat template ({first_line(error)}). Pass a Jinja file in UTF-8, or a "
            '.json file with a "chat_template".'
        ) from None
    return str(found)


def _variables(given: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        variables: dict[str, Any] = msgspec.to_builtins(dict(given or {}))
    except (TypeError, ValueError) as error:
        raise UserError(
            f"template_kwargs is not valid: {first_line(error)}. Pass a dict of JSON values."
        ) from None
    for name in _OURS:
        if name in variables:
            raise UserError(f'template_kwargs cannot set "{name}". Leave it out.')
    return variables
