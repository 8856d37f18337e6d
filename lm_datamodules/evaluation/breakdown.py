"""A slice's loss by position, window, document and group, and the interval of its mean."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from ..tokenization import Tokenizer
from .protocols import Cut
from .windows import Floats, Ints

_LEVEL = 0.95


class Estimate(NamedTuple):
    """A mean. With one window, nothing can be said of its error."""

    mean: float
    stderr: float | None = None
    interval: list[float] | None = None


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
    """

    def __init__(self, cut: Cut, tokenizer: Tokenizer, losses: Floats) -> None:
        self._windows = windows = cut.windows
        self._documents = documents = cut.documents
        self._tokenizer, self._losses = tokenizer, losses
        owners, places = windows.targets()
        self._sizes = documents.sizes(tokenizer, windows.tokens)
        self.bytes = None if self._sizes is None else int(self._sizes[places].sum())
        positions = places - windows.starts[owners] - 1
        width = int((windows.stops - windows.starts).max()) - 1
        with np.errstate(invalid="ignore"):
            means = np.bincount(positions, losses, width) / np.bincount(positions, None, width)
        self.loss_by_position: list[float] = means.tolist()
        self._clusters: Ints = (
            documents.rows_at(windows.starts) if cut.is_by_document else np.arange(len(windows))
        )

    def estimate(self, values: Floats) -> Estimate:
        """The mean of a value for each target, clustered by document or else by window."""
        return clustered_mean(self._by_window(values), self._windows.counts, self._clusters)

    @cached_property
    def by_window(self) -> list[Passage]:
        """Each window, in order. Its text is all that it holds, context included."""
        pairs = zip(
            self._by_window(self._losses).tolist(), self._windows.counts.tolist(), strict=True
        )
        return [
            Passage(index, total / count, count, self._window_text)
            for index, (total, count) in enumerate(pairs)
        ]

    @cached_property
    def by_document(self) -> list[Passage]:
        """Each document that has a target, in order. Its text is whole, even if cut short."""
        rows, totals, counts, _ = self._document_sums
        return [
            Passage(row, total / count, count, self._document_text)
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
        totals: dict[str, Floats] = {}
        for row, values in zip(rows.tolist(), np.stack(sums, 1), strict=True):
            if (group := group_of.get(row)) is not None:
                totals[group] = totals.get(group, 0) + values
        return {group: _group_score(*values.tolist()) for group, values in totals.items()}

    def _by_window(self, values: Floats) -> Floats:
        owners, _ = self._windows.targets()
        return np.bincount(owners, values, len(self._windows)).astype(np.float64)

    @cached_property
    def _owners(self) -> Ints:
        return self._documents.owners(self._tokenizer, self._windows.tokens)

    @cached_property
    def _document_sums(self) -> tuple[Ints, Floats, Ints, Floats]:
        """The rows that have targets, and each one's summed loss, targets and bytes."""
        places = self._windows.targets()[1]
        rows, which, counts = np.unique(
            self._owners[places], return_inverse=True, return_counts=True
        )
        sizes = np.zeros(len(places)) if self._sizes is None else self._sizes[places]
        totals, size = (
            np.bincount(which, values).astype(np.float64) for values in (self._losses, sizes)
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


def exp(value: float) -> float:
    """As `math.exp`, which would raise on a model that has diverged."""
    return torch.tensor(value, dtype=torch.float64).exp().item()


def _group_score(total: float, tokens: float, size: float) -> GroupScore:
    bits = total / size / math.log(2) if size else None
    return GroupScore(total / tokens, exp(total / tokens), int(tokens), bits)


def clustered_mean(sums: Floats, counts: Ints, clusters: Ints) -> Estimate:
    """The mean per target, from each window's sum, its count of targets and its cluster.

    The error is the leave-one-cluster-out jackknife's, with Bell and McCaffrey's degrees of
    freedom. For clusters of one size, that is the plain t interval of their means.
    """
    sums, counts, clusters = sums[counts > 0], counts[counts > 0], clusters[counts > 0]
    if not np.isfinite(sums).all():
        return Estimate(sum(sums.tolist()))
    mean = float(sums.sum() / counts.sum())
    names, members = np.unique(clusters, return_inverse=True)
    if len(names) == 1:
        members = np.arange(len(sums))  # Within one document, only its windows can be compared.
    sizes = np.bincount(members, counts)
    if len(sizes) < 2:
        return Estimate(mean)
    shifts = np.bincount(members, sums - mean * counts) / (sizes.sum() - sizes)
    stderr = math.sqrt(np.square(shifts).sum() * (len(sizes) - 1) / len(sizes))
    shares = sizes / sizes.sum()
    pulls = shares**2 / (1 - shares)
    freedom = 1 / (np.square(shares).sum() + pulls.sum() ** 2 - np.square(pulls).sum())
    margin = _student_quantile(max(freedom, 1.0)) * stderr
    return Estimate(mean, stderr, [mean - margin, mean + margin])


def _student_quantile(freedom: float) -> float:
    """With t = sqrt(freedom) * tan(angle), the angle's density is cos(angle) ** (freedom - 1)."""
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 20_001)
    mass = np.append(0, np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)))
    return math.sqrt(freedom) * math.tan(np.interp(_LEVEL * mass[-1], mass, edges))
