"""Conversations, with the loss on the assistant's tokens."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from ..chat import ChatEncoder, ChatTemplate
from ..datamodule import LMDataModule
from ..errors import UserError, check_choice
from ..loading.chunking import PerDocument
from ..loading.serialization import serialize
from ..sources.base import Source
from ..tokens.corpus import Corpus
from ..tokens.tokenized import TokenizedCorpus
from .records import split_record_sources


class ChatDM(LMDataModule):
    """Conversations in the tokenizer's chat template, with the loss on the assistant's turns.

    The layout is recognised: `messages`, ShareGPT, Alpaca, or prompt with completion.
    By default a row is one conversation, and held-out ones have no limit on their tokens.
    `transform` gives a record of a known layout.

    Args:
        path: Files, a folder or a glob, local or at URLs, a Hub name, a dataset or a list of
            records. A repository or a DatasetDict keeps its splits.
        val_path: The same for validation. Without it, `split` holds some conversations out.
        test_path: The same for testing.
        name: The configuration, of a repository that has several.
        revision: A branch, tag or commit on the Hub. By default, the latest.
        chat_template: Jinja text, a file of it, or the name of one of the tokenizer's templates.
        template_kwargs: Variables for the template, such as {"enable_thinking": False}.
        train_on: Every "assistant" turn, only the "last" one, or "all" tokens.
        on_bad_record: What to do with a record that cannot be used: "error", or "skip" and count.
        encoding: Of the files, as Python names it.
        quoting: False if quotes in CSV and TSV files are ordinary text, True if they enclose
            fields. By default they enclose fields, and a file that leaves doubt is refused.
        options: The keywords of `LMDataModule`.
    """

    _defaults: ClassVar = {"chunking": PerDocument()}
    _inapplicable: ClassVar = {"add_bos": None, "add_eos": None}

    def __init__(
        self,
        path: Any,
        *,
        val_path: Any = None,
        test_path: Any = None,
        name: str | None = None,
        revision: str | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        train_on: Literal["assistant", "last", "all"] = "assistant",
        on_bad_record: Literal["error", "skip"] = "error",
        encoding: str = "utf-8",
        quoting: bool | None = None,
        **options: Any,
    ) -> None:
        self.path, self.val_path, self.test_path = path, val_path, test_path
        self.name, self.revision, self.chat_template = name, revision, chat_template
        self.template_kwargs = template_kwargs
        self.train_on, self.on_bad_record = train_on, on_bad_record
        self.encoding, self.quoting = encoding, quoting
        super().__init__(**options)

    def _configure(self) -> None:
        super()._configure()
        check_choice("train_on", self.train_on, ("assistant", "last", "all"))
        check_choice("on_bad_record", self.on_bad_record, ("error", "skip"))
        if not isinstance(self.chat_template, str | os.PathLike | None):
            raise UserError("chat_template= is not valid. Pass Jinja text, or a file of it.")
        if not isinstance(self.template_kwargs, Mapping | None):
            raise UserError(
                f"template_kwargs={serialize(self.template_kwargs)!r} is not valid. Pass a dict, "
                'like {"enable_thinking": False}.'
            )
        for name in ("path", "val_path", "test_path"):
            # An iterator cannot be read again.
            if isinstance(records := getattr(self, name), Iterator):
                vars(self)[name] = list(records)

    def make_corpus(self) -> Corpus:
        return _Chats(self)


@dataclass
class _Chats(Corpus):
    data: ChatDM

    _is_chat = True

    def _sources(self, job: TokenizedCorpus) -> Mapping[str, Source]:
        data = self.data
        return split_record_sources(
            data.path,
            {"val": data.val_path, "test": data.test_path},
            job,
            name=data.name,
            revision=data.revision,
            encoding=data.encoding,
            quoting=data.quoting,
        )

    def _texts(self, job: TokenizedCorpus) -> list[Source]:
        raise UserError('tokenizer="char" has no ids for a template\'s text. Pass "byte".')

    def _encoder(self, job: TokenizedCorpus) -> ChatEncoder:
        data, edition = self.data, job.settings.edition
        template = ChatTemplate.of(job.tokenizer, data.chat_template, data.template_kwargs, edition)
        if edition > 1:
            template.check_end_of_turn(job.tokenizer)
        skips_bad = data.on_bad_record == "skip"
        return ChatEncoder(template, data.train_on, job.settings.longest_record, skips_bad)

    def _eval_tokens(self, for_held_out: int | None) -> None:
        return None
