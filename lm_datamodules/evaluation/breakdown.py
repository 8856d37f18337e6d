"""A slice's loss by position, window, document and group, and the bytes that it covers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from ..tokenization import Tokenizer
from .protocols import Cut
from .windows import Ints


@dataclass(frozen=True)
class Passage:
    """A window or a document: the mean `loss` of its `tokens` targets, and its `text`.

    `index` is the window's number, or the document's row in its source, from 0.
    """

    index: int
    loss: float
    tokens: int
    _text_of: Callable[[int], str] = field(repr=False, compare=False)

    @property
    def text(self) -> str:
        return self._text_of(self.index)


@dataclass(frozen=True)
class GroupScore:
    """The score of all targets in the documents of one group."""

    loss: float
    perplexity: float
    tokens: int
    bits_per_byte: float | None


class Breakdown:
    """What the loss of each target says beyond the mean. Text is read only when it is asked for.

    Attributes:
        bytes: The UTF-8 bytes of the targets, or None if they cannot be known.
        loss_by_position: Item `i` is the mean loss of the targets that follow `i + 1` tokens of
            their window. It is NaN where no window has one.
        clusters: Each window's document if the protocol keeps documents apart, else its number.
    """

    def __init__(self, cut: Cut, tokenizer: Tokenizer, losses: NDArray[np.float64]) -> None:
        self._windows = windows = cut.windows.first(len(losses))
        self._documents = documents = cut.documents
        self._tokenizer, self._losses = tokenizer, losses
        # A window's targets are `tokens[first:stop]`.
        self._firsts = windows.starts + windows.scored_from
        self._sizes = documents.sizes(tokenizer, windows.tokens)
        self.bytes: int | None = None
        if self._sizes is not None:
            before = np.insert(self._sizes.cumsum(), 0, 0)
            self.bytes = int((before[windows.stops] - before[self._firsts]).sum())
        counts = self._scored().sum(0)
        means = np.divide(losses.sum(0), counts, out=np.full(len(counts), np.nan), where=counts > 0)
        self.loss_by_position: list[float] = means.tolist()
        self.clusters: Ints = (
            documents.rows_at(windows.starts) if cut.is_by_document else np.arange(len(windows))
        )

    @cached_property
    def by_window(self) -> list[Passage]:
        """Each window, in order. Its text is all that it holds, context included."""
        counts = (self._windows.stops - self._firsts).tolist()
        return [
            Passage(index, float(total) / count, count, self._window_text)
            for index, (total, count) in enumerate(zip(self._losses.sum(1), counts, strict=True))
        ]

    @cached_property
    def by_document(self) -> list[Passage]:
        """Each document that has a target, in order. Its text is whole, even if cut short."""
        rows, totals, counts, _ = self._document_sums
        text_of = partial(Breakdown._document_text, self)
        return [
            Passage(row, total / count, count, text_of)
            for row, total, count in zip(
                rows.tolist(), totals.tolist(), counts.tolist(), strict=True
            )
        ]

    @cached_property
    def by_group(self) -> dict[str, GroupScore]:
        """By the value of the slice's `group_by` column. Empty if it has none."""
        if (groups := self._documents.groups) is None:
            return {}
        rows, *sums = self._document_sums
        texts = islice(self._documents.texts(), int(rows[-1]) + 1)
        filled = (row for row, text in enumerate(texts) if text.strip())
        group_of = dict(zip(filled, groups, strict=False))
        totals: dict[str, NDArray[np.float64]] = {}
        for row, values in zip(rows.tolist(), np.stack(sums, 1), strict=True):
            if (group := group_of.get(row)) is not None:
                totals[group] = totals.get(group, 0) + values
        return {group: _group_score(*values.tolist()) for group, values in totals.items()}

    def _scored(self) -> NDArray[np.bool_]:
        places = self._places()
        return (places >= self._firsts[:, None]) & (places < self._windows.stops[:, None])

    def _places(self) -> Ints:
        """Where among the tokens each position's target is."""
        return self._windows.starts[:, None] + np.arange(1, self._losses.shape[1] + 1)

    @cached_property
    def _owners(self) -> Ints:
        return self._documents.owners(self._tokenizer, self._windows.tokens)

    @cached_property
    def _document_sums(self) -> tuple[Ints, NDArray[np.float64], Ints, NDArray[np.float64]]:
        """The rows that have targets, and each one's summed loss, targets and bytes."""
        scored = self._scored()
        places = self._places()[scored]
        rows, which, counts = np.unique(
            self._owners[places], return_inverse=True, return_counts=True
        )
        sizes = np.zeros(len(places)) if self._sizes is None else self._sizes[places]
        totals, size = (
            np.bincount(which, values).astype(np.float64)
            for values in (self._losses[scored], sizes)
        )
        return rows, totals, counts, size

    @cached_property
    def _texts(self) -> dict[int, str]:
        wanted = set(self._document_sums[0].tolist())
        rows = enumerate(islice(self._documents.texts(), max(wanted) + 1))
        return {row: text for row, text in rows if row in wanted}

    def _document_text(self, row: int) -> str:
        if self._documents.source:
            return self._texts[row]
        start, stop = np.searchsorted(self._owners, [row, row + 1])
        return self._tokenizer.decode(self._windows.tokens[start:stop].tolist())

    def _window_text(self, index: int) -> str:
        return self._tokenizer.decode(self._windows.rows(np.array([index]))[0].tolist())


def break_down(cut: Cut, tokenizer: Tokenizer, losses: NDArray[np.float64]) -> Breakdown:
    """`losses[w, p]` is the loss of the target at position `p` of `Windows.batch`, or 0."""
    return Breakdown(cut, tokenizer, losses)


def _group_score(total: float, tokens: float, size: float) -> GroupScore:
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(total / tokens))
    bits = total / size / math.log(2) if size else None
    return GroupScore(total / tokens, perplexity, int(tokens), bits)
