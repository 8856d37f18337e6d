"""WikiText."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any, Literal, get_args

from ..errors import check_choice
from ..sources.base import Source
from ..sources.derived import Regrouped
from ..tokens.tokenized import TokenizedCorpus
from .hub import HubCorpus, HubDataModule

Name = Literal["wikitext-2-raw-v1", "wikitext-2-v1", "wikitext-103-raw-v1", "wikitext-103-v1"]
_TITLE = re.compile(r" = [^=].* = \n")


class _WikiText(HubCorpus):
    def _sources(self, job: TokenizedCorpus) -> dict[str, Source]:
        return {
            split: Regrouped(lines, articles, "articles", across_parts=True)
            for split, lines in super()._sources(job).items()
        }


class WikiTextDM(HubDataModule):
    """Good and featured Wikipedia articles (Merity et al., 2016; CC BY-SA).

    Args:
        name: The size, and whether rare words are kept ("raw") or replaced by <unk>.
        options: The keywords of `LMDataModule`.
    """

    corpus = _WikiText(
        "Salesforce/wikitext", splits={"train": "train", "val": "validation", "test": "test"}
    )

    def __init__(self, name: Name = "wikitext-2-raw-v1", **options: Any) -> None:
        self.name = name
        super().__init__(**options)

    def make_corpus(self) -> HubCorpus:
        return replace(super().make_corpus(), config=self.name)

    def _configure(self) -> None:
        super()._configure()
        check_choice("name", self.name, get_args(Name))


def articles(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """A title stands between empty lines. Some lines of formulas look like one, but do not."""
    article: list[str] = []
    previous, first = "", 0
    for index, (line, following) in enumerate(pairwise(chain(lines, [""]))):
        if article and not previous.strip() and not following.strip() and _TITLE.fullmatch(line):
            yield first, "".join(article)
            article = []
        if line:
            first = first if article else index
            article.append(line)
        previous = line
    if article:
        yield first, "".join(article)
