"""BookCorpus."""

from collections.abc import Iterable, Iterator
from itertools import islice
from operator import itemgetter
from typing import ClassVar

from ..sources.base import Source
from ..sources.derived import Regrouped
from ..tokens.tokenized import TokenizedCorpus
from .hub import HubCorpus, HubDataModule


class _BookCorpus(HubCorpus):
    def _sources(self, job: TokenizedCorpus) -> dict[str, Source]:
        sentences = super()._sources(job)["train"]
        return {"train": Regrouped(sentences, passages_of_64, "passages_of_64", across_parts=False)}


class BookCorpusDM(HubDataModule):
    """Self-published novels (Zhu et al., 2015), in passages of 64 sentences, with 10% held out."""

    corpus = _BookCorpus("rojagtap/bookcorpus")

    _defaults: ClassVar = {"split_seed": 42}


def passages_of_64(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """The files do not mark where books end, and single sentences would leak across the split."""
    sentences = filter(itemgetter(1), enumerate(lines))
    while passage := list(islice(sentences, 64)):
        yield passage[0][0], " ".join(map(itemgetter(1), passage))
