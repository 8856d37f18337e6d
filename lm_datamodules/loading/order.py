"""The one global order of training rows: each source in its own order, interleaved by weight."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, partial
from itertools import pairwise
from math import ceil
from typing import Any, Protocol

import numpy as np

from ..errors import UserError
from .batches import Ints
from .interleaving import Interleaving
from .ranks import tell
from .source_order import SourceOrder, Version

# Shares of rows are rounded to so many parts if need be, which keeps interleaving in 64 bits.
_FINEST_SHARE = 2**30

# Exact fractions by source, written as text.
Shares = dict[str, str]


class Parts(Protocol):
    """The dataset that an order's indices are for."""

    def part_number(self, source: str, now: Version, version: Version, is_added: bool) -> int: ...

    def part(self, source: str, now: Version, version: Version, is_added: bool) -> Any: ...


@dataclass(frozen=True)
class _Weighting:
    """From `position` on, these weights hold. `counts` is how far each source had got by then."""

    position: int
    weights: Shares
    counts: dict[str, int]

    @cached_property
    def interleaving(self) -> Interleaving:
        return Interleaving({name: Fraction(weight) for name, weight in self.weights.items()})

    def counts_at(self, position: int) -> dict[str, int]:
        taken = Counter(self.interleaving.counts(position - self.position))
        return dict(sorted((taken + Counter(self.counts)).items()))


class Order:
    """An endless sequence of rows. A position counts from its start.

    Args:
        sources: By name. A corpus that is in no mixture has the empty name.
        weights: Each source's share of the tokens. By default, its size.
        epoch_rows: The length of an epoch. By default, the rows of all sources with a share.
        weighs_rows: Count padding as tokens, as the first edition of the defaults does.
    """

    def __init__(
        self,
        sources: dict[str, SourceOrder],
        weights: dict[str, Fraction] | None,
        epoch_rows: int | None,
        weighs_rows: bool,
    ) -> None:
        self.sources, self._weights, self._epoch_rows = sources, weights, epoch_rows
        self._weighs_rows = weighs_rows
        self._weightings = [_Weighting(0, self.of_rows(self.usual), {})]
        # Sources that the run once had. One that comes back goes on from its count.
        self._retired: dict[str, Any] = {}

    @property
    def pass_rows(self) -> int:
        """No batch crosses a multiple of it. A mixture drops nothing, so that its shares hold."""
        return self.sources[""].pass_rows if "" in self.sources else 2**62

    @property
    def pass_end(self) -> int:
        """Passes end at this position, and at every `pass_rows` after it."""
        return self.sources[""].pass_ends()[-1][1] if "" in self.sources else 0

    @property
    def usual(self) -> Shares:
        """The shares of the tokens where no stage gives others."""
        sizes = {name: max(1, one.size) * self._fill(name) for name, one in self.sources.items()}
        return {n: str(share) for n, share in normalized(self._weights or sizes).items() if share}

    @property
    def epoch_rows(self) -> int:
        if "" in self.sources:
            return self.pass_rows
        return self._epoch_rows or sum(self.sources[name].size for name in self.usual)

    def indices(self, positions: Ints, step: int, parts: Parts) -> Ints:
        """What to ask the dataset for at `step`, for each of these rising positions."""
        indices = np.empty_like(positions)
        starts = positions.searchsorted([one.position for one in self._weightings]).tolist()
        if starts[0]:
            raise UserError("Those rows are from before a source's data was replaced.")
        for one, start, stop in zip(self._weightings, starts, [*starts[1:], None], strict=True):
            since = positions[start:stop] - one.position
            for name, which, turns in one.interleaving.assign(since) if len(since) else ():
                if name not in self.sources:
                    raise UserError(
                        f'Those rows come from the source then named "{name}". Use the '
                        "configuration and a checkpoint of that time."
                    )
                source, turns = self.sources[name], turns + one.counts.get(name, 0)
                number_of = partial(parts.part_number, name, source.version_at(step))
                indices[start:stop][which] = source.indices(turns, number_of)
        return indices

    def position_of(self, source: str, turn: int) -> int | None:
        """Where the source has this turn, if it ever does."""
        stops = [*(one.position for one in self._weightings[1:]), 2**63]
        for one, stop in zip(self._weightings, stops, strict=True):
            if (since := turn - one.counts.get(source, 0)) >= 0:
                place = one.interleaving.position_of(source, since)
                if place is not None and one.position + place < stop:
                    return one.position + place
        return None

    def turns(self, position: int) -> dict[str, int]:
        """The rows that each source has given before `position`."""
        begun = [one for one in self._weightings if one.position <= position]
        counts = begun[-1].counts_at(position) if begun else {}
        return {name: counts.get(name, 0) for name in self.sources}

    def counts(self, position: int) -> dict[str, tuple[int, float]]:
        """The real tokens and the passes of each source before `position`, over all restarts."""
        counts = {}
        for name, turn in self.turns(position).items():
            own = self.sources[name]
            tokens = turn * own.identity["seq_len"] + own.tokens_offset
            counts[name] = tokens, own.passes(turn) + own.passes_offset
        return counts

    def shares(self, weights: Any, is_past: bool = False) -> Shares | None:
        """A stage's weights or, with None, the order's own. One corpus alone has none."""
        if (
            exact := checked_weights(weights or self._weights, list(self.sources), is_past)
        ) is None:
            return None if "" in self.sources else self.usual
        return {name: str(share) for name, share in normalized(exact).items() if share}

    def reweigh(self, changes: list[tuple[int, Shares | None]]) -> None:
        """Take these shares from each of these positions on, in place of any planned before."""
        if changes:
            self._weightings = [one for one in self._weightings if one.position <= changes[0][0]]
        for position, shares in changes:
            last = self._weightings[-1]
            if shares and (shares := self.of_rows(shares)) != last.weights:
                self._weightings = [one for one in self._weightings if one.position < position]
                self._weightings.append(_Weighting(position, shares, last.counts_at(position)))

    def describe(self) -> dict[str, Any]:
        """Plain values that identify the sequence, as a checkpoint holds them."""
        sources = self._retired | {name: one.describe() for name, one in self.sources.items()}
        phases = [
            {"position": one.position, "weights": one.weights, "counts": one.counts}
            for one in self._weightings
        ]
        return sources[""] if "" in self.sources else {"sources": sources, "phases": phases}

    def edits_at(self, step: int, position: int) -> list[str]:
        """What was changed of the data when the run went on from there."""
        edits = []
        for name, source in self.sources.items():
            for old, new in (pair for pair in pairwise(source.versions) if pair[1].step == step):
                whose = f'source "{name}"' if name else "the training text"
                edits += [f"{whose} has {new.added:,} rows of new files"] * (
                    new.groups > old.groups
                )
                if new.groups == old.groups or _specs(new) != _specs(old):
                    edits.append(
                        f"{whose} has other filters ({old.rows:,} to {new.rows:,} rows a pass)"
                    )
        for one in self._weightings:
            if position and one.position == position:
                shares = (f"{n} {float(Fraction(share)):.1%}" for n, share in one.weights.items())
                edits.append(f"the rows are {', '.join(shares)}")
        return edits

    def resume(
        self, saved: dict[str, Any], step: int, position: int, parts: Parts, may_restart: bool
    ) -> list[str]:
        """Go on from what `describe` gave, or say what is in the way.

        New weights, sources, filters and files are no obstacle. With `may_restart`, a mixture's
        source that has changed in another way starts afresh, in a new shuffle.
        """

        def resume(name: str, former: str, turn: int) -> list[str]:
            rows_of = partial(parts.part, name, self.sources[name].versions[-1])
            return self.sources[name].resume(theirs[former], step, turn, rows_of)

        theirs = sources_in(saved)
        if "" in self.sources and "sources" not in saved:
            return resume("", "", position)
        if "" in self.sources or not (formerly := self._former_names(theirs)):
            for source in self.sources.values():
                source.restarts = 1 + max(one.get("restarts", 0) for one in theirs.values())
            alone = "being a mixture (keep the MixtureDM, and change its weights)"
            return [alone if "" in self.sources else "its sources (none is the same)"]
        phases = saved.get("phases", [{"position": 0, "weights": {"": "1"}, "counts": {}}])
        earlier = [_Weighting(**phase) for phase in phases if phase["position"] < position]
        counts = earlier[-1].counts_at(position) if earlier else {}
        changes = {
            name: found
            for name, former in formerly.items()
            if (found := resume(name, former, counts.get(former, 0)))
        }
        problems = [f'{one} of source "{name}"' for name in changes for one in changes[name]]
        if changes and not may_restart:
            return problems
        if changes:
            tell(f"The checkpoint differs in {' and '.join(problems)}, which starts afresh.")
        gone = theirs.keys() - self.sources.keys() - set(formerly.values())
        self._retired = {name: theirs[name] for name in sorted(gone)}
        counts = {name: counts.get(name, 0) for name in gone} | {
            name: counts.get(former, 0) for name, former in formerly.items() if name not in changes
        }
        # The past would show the new text of a changed source as if it had been trained on.
        is_replaced = any(name in theirs and name != old for name, old in formerly.items())
        self._weightings = [] if changes or is_replaced else earlier
        is_renamed = any(name != former for name, former in formerly.items())
        if not self._weightings or is_renamed:
            counts = {name: count for name, count in sorted(counts.items()) if count}
            self._weightings.append(_Weighting(position, self.of_rows(self.usual), counts))
        return []

    def of_rows(self, shares: Shares) -> Shares:
        """The shares of the rows that give these shares of the tokens."""
        exact = {name: Fraction(share) for name, share in shares.items()}
        rows = _row_shares(exact, {name: self._fill(name) for name in shares})
        return {name: str(share) for name, share in rows.items()}

    def _fill(self, source: str) -> Fraction:
        return Fraction(1) if self._weighs_rows else self.sources[source].fill

    def _former_names(self, theirs: dict[str, Any]) -> dict[str, str]:
        """A source is known by its name or, if it was renamed, by its tokens."""
        formerly = {name: name for name in self.sources if name in theirs}
        spare = {one["tokens"]: name for name, one in theirs.items() if name not in self.sources}
        for name, order in self.sources.items():
            former = spare.get(order.identity["tokens"])
            is_other = name not in theirs or theirs[name]["tokens"] != order.identity["tokens"]
            if former is not None and is_other:
                formerly[name] = spare.pop(order.identity["tokens"])
        return formerly


def _specs(version: Version) -> list[Any]:
    return [one[0] for one in version.filters or ()]


def _row_shares(shares: dict[str, Fraction], fills: dict[str, Fraction]) -> dict[str, Fraction]:
    """A source whose rows are padded must give more of them."""
    if len({fills[name] for name in shares if shares[name]}) == 1:
        return shares
    rows = normalized({name: share / fills[name] for name, share in shares.items()})
    if max(share.denominator for share in rows.values()) <= _FINEST_SHARE:
        return rows
    return normalized({name: Fraction(ceil(share * _FINEST_SHARE)) for name, share in rows.items()})


def normalized(weights: dict[str, Fraction]) -> dict[str, Fraction]:
    total = sum(weights.values())
    return {name: weight / total for name, weight in weights.items()}


def checked_weights(
    weights: Any, names: list[str], is_past: bool = False
) -> dict[str, Fraction] | None:
    """As exact fractions, so that (0.7, 0.3) and (7, 3) give the same order.

    Those of a stage that has run need not name the sources that came later.
    """
    if weights is None:
        return None
    try:
        if is_past:
            named = weights if isinstance(weights, Mapping) else names[: len(weights)]
            names = [name for name in names if name in named] or names
        values = [weights[name] for name in names] if isinstance(weights, Mapping) else weights
        exact = [Fraction(str(value)) for value in values]
        if len(weights) == len(names) and min(exact) >= 0 and any(exact):
            return dict(zip(names, exact, strict=True))
    except (KeyError, TypeError, ValueError):
        pass
    raise UserError(
        f"weights={weights!r} is not valid. Pass one number for each of {', '.join(names)}: none "
        "negative, and not all 0."
    )


def sources_in(described: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The description of each source of an order. One alone has no name."""
    return dict(described.get("sources", {"": described}))
