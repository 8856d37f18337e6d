"""Windows: which tokens the model sees together, and which of them are scored."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ..loading.batches import IGNORED

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Windows:
    """Spans of one token array. They may overlap and differ in length.

    Window `i` is `tokens[starts[i]:stops[i]]`, scored from its position `scored_from[i]`, which is
    at least 1. The model sees at most `seq_len` tokens, so a window may hold one more, as a target
    only. `bos`, if given, takes the place of every window's first token. `mask`, if given, says
    which of `tokens` may be targets.
    """

    tokens: Ints
    starts: Ints
    stops: Ints
    scored_from: Ints
    seq_len: int
    bos: int | None = None
    mask: NDArray[np.bool_] | None = None

    @classmethod
    def joined(cls, parts: Sequence["Windows"]) -> Self:
        """One after another, over their tokens end to end."""
        offsets = np.cumsum([0, *(len(one.tokens) for one in parts[:-1])])
        spans = [
            (w.starts + at, w.stops + at, w.scored_from)
            for w, at in zip(parts, offsets, strict=True)
        ]
        starts, stops, scored_from = np.hstack(spans)
        masks = [np.ones(len(w.tokens), bool) if w.mask is None else w.mask for w in parts]
        tokens, seq_len = np.hstack([w.tokens for w in parts]), max(w.seq_len for w in parts)
        if all(one.mask is None for one in parts):
            return cls(tokens, starts, stops, scored_from, seq_len, parts[0].bos)
        return cls(tokens, starts, stops, scored_from, seq_len, mask=np.hstack(masks))

    @classmethod
    def disjoint(cls, tokens: Ints, seq_len: int, bos: int | None = None) -> Self:
        """All whole windows, end to end. With `bos`, each is BOS and `seq_len - 1` new tokens."""
        tokens, stride = _making_room(tokens, seq_len, seq_len, bos)
        starts = np.arange(0, len(tokens) - seq_len + 1, stride)
        return cls.at(tokens, starts, seq_len, bos)._with_one_bos()

    @classmethod
    def at(cls, tokens: Ints, starts: Ints, seq_len: int, bos: int | None = None) -> Self:
        """Whole windows at `starts`, each scored in full."""
        return cls(tokens, starts, starts + seq_len, np.ones_like(starts), seq_len, bos)

    @classmethod
    def sliding(cls, tokens: Ints, seq_len: int, stride: int, bos: int | None = None) -> Self:
        """A window every `stride` tokens until one reaches the end, scored where it is new."""
        tokens, stride = _making_room(tokens, seq_len, stride, bos)
        starts = np.arange(0, max(len(tokens) - seq_len, 0) + stride, stride)
        # A last window of one token has nothing to score.
        starts = starts[starts < len(tokens) - 1]
        stops = np.minimum(starts + seq_len, len(tokens))
        scored_from = np.where(starts == 0, 1, max(seq_len - stride, 1))
        return cls(tokens, starts, stops, scored_from, seq_len, bos)._with_one_bos()

    def _with_one_bos(self) -> Self:
        """Where the text brings a BOS of its own, the window starts there and is shorter."""
        if self.bos is None:
            return self
        others = np.append(np.flatnonzero(self.tokens != self.bos), len(self.tokens))
        starts = others[np.searchsorted(others, self.starts + 1)] - 1
        scored_from = np.maximum(self.scored_from - (starts - self.starts), 1)
        kept = starts + scored_from < self.stops
        return replace(
            self, starts=starts[kept], stops=self.stops[kept], scored_from=scored_from[kept]
        )

    def __len__(self) -> int:
        return len(self.starts)

    def first(self, count: int | None) -> Self:
        """The first `count` windows, or all for None."""
        return replace(
            self,
            starts=self.starts[:count],
            stops=self.stops[:count],
            scored_from=self.scored_from[:count],
        )

    @property
    def counts(self) -> Ints:
        """How many targets each window has."""
        if self.mask is None:
            return self.stops - self.starts - self.scored_from
        return np.bincount(self.targets()[0], minlength=len(self))

    def targets(self) -> tuple[Ints, Ints]:
        """Each target's window and its place among the tokens, window after window."""
        sizes = self.stops - self.starts - self.scored_from
        owners = np.repeat(np.arange(len(self)), sizes)
        places = np.arange(len(owners)) + (self.stops - sizes.cumsum())[owners]
        kept = slice(None) if self.mask is None else self.mask[places]
        return owners[kept], places[kept]

    def rows(self, indices: Ints) -> Ints:
        """The ids of these windows. A short one repeats its last token, to fill the row."""
        starts, stops = self.starts[indices, None], self.stops[indices, None]
        ids = self.tokens[np.minimum(starts + np.arange((stops - starts).max()), stops - 1)]
        if self.bos is not None:
            ids[:, 0] = self.bos
        return ids

    def batch(self, indices: Ints) -> tuple[Ints, Ints]:
        """The model's inputs, and the target of each position or `IGNORED`."""
        ids = self.rows(indices)
        predicted = np.arange(1, ids.shape[1] + 1)
        lengths = self.stops[indices, None] - self.starts[indices, None]
        scored = (predicted >= self.scored_from[indices, None]) & (predicted < lengths)
        if self.mask is not None:
            scored &= self.mask.take(self.starts[indices, None] + predicted, mode="clip")
        targets = np.where(scored, np.roll(ids, -1, axis=1), IGNORED)
        return ids[:, : self.seq_len].copy(), targets[:, : self.seq_len].copy()

    def digest(self) -> str:
        """16 hex digits of the sha256 of all windows' ids, as little-endian int64."""
        digest = hashlib.sha256()
        for index in range(len(self)):
            digest.update(self.rows(np.array([index])).astype("<i8").tobytes())
        if self.mask is not None:
            digest.update(self.targets()[1].astype("<i8").tobytes())
        return digest.hexdigest()[:16]


def _making_room(tokens: Ints, seq_len: int, stride: int, bos: int | None) -> tuple[Ints, int]:
    """With `bos`, each window starts one token early, and BOS covers that token."""
    if bos is None:
        return tokens, stride
    has_bos = tokens[:1].tolist() == [bos]
    return tokens if has_bos else np.insert(tokens, 0, bos), min(stride, seq_len - 1)
