"""The order of a mixture: each source in its own order, interleaved by weight."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from math import ceil
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError
from .interleaving import Interleaving
from .order import Order, PassOrder
from .ranks import tell

# Shares of rows are rounded to so many parts if need be, which keeps interleaving in 64 bits.
_FINEST_SHARE = 2**30


@dataclass(frozen=True)
class _Phase:
    """From `position` on, these weights hold. `counts` is how far each source had got by then."""

    position: int
    weights: dict[str, str]
    counts: dict[str, int]

    @cached_property
    def interleaving(self) -> Interleaving:
        return Interleaving({name: Fraction(weight) for name, weight in self.weights.items()})

    def counts_at(self, position: int) -> dict[str, int]:
        taken = Counter(self.interleaving.counts(position - self.position))
        return dict(sorted((taken + Counter(self.counts)).items()))


class MixtureOrder(Order):
    """Its draws are `pass * all rows + row`, with the sources' rows numbered end to end."""

    # One pass without end, so that no position is dropped and the shares hold over any prefix.
    pass_rows = 2**62

    def __init__(
        self,
        sources: dict[str, PassOrder],
        weights: dict[str, Fraction],
        fills: dict[str, Fraction],
        epoch_rows: int,
    ) -> None:
        """`weights` are shares of the tokens. `fills` say how full each source's rows are."""
        self.epoch_rows = epoch_rows
        self._sources, self._fills = sources, fills
        *firsts, self._all_rows = accumulate((o.pass_rows for o in sources.values()), initial=0)
        self._first_rows = dict(zip(sources, firsts, strict=True))
        self._usual = {name: str(share) for name, share in weights.items() if share}
        self._weights = self._of_rows(self._usual)
        self._phases = [_Phase(0, self._weights, {})]
        # Sources that earlier phases had. One that comes back goes on from its count.
        self._retired: dict[str, Any] = {}

    @property
    def sources(self) -> dict[str, PassOrder]:
        return self._sources

    def draws(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        draws = np.empty_like(positions)
        phase_of = np.searchsorted([phase.position for phase in self._phases], positions, "right")
        for number in np.unique(phase_of).tolist():
            if number == 0:
                raise UserError("Those rows are from before a source's data was replaced.")
            phase, within = self._phases[number - 1], np.flatnonzero(phase_of == number)
            for name, which, before in phase.interleaving.assign(
                positions[within] - phase.position
            ):
                if name not in self._sources:
                    raise UserError(
                        f'Those rows come from the source then named "{name}". Use the '
                        "configuration and a checkpoint of that time."
                    )
                source = self._sources[name]
                own = source.draws(before + phase.counts.get(name, 0))
                passes, rows = np.divmod(own, source.pass_rows)
                draws[within[which]] = passes * self._all_rows + self._first_rows[name] + rows
        return draws

    def taken(self, position: int) -> dict[str, tuple[int, float]]:
        begun = [phase for phase in self._phases if phase.position <= position]
        counts = begun[-1].counts_at(position) if begun else {}
        return {name: one.taken(counts.get(name, 0))[""] for name, one in self._sources.items()}

    def shares(self, weights: Any) -> dict[str, str]:
        if (exact := checked_weights(weights, list(self._sources))) is None:
            return self._usual
        return {name: str(share) for name, share in normalized(exact).items() if share}

    def expect(self, shares: dict[str, str] | None) -> None:
        self._weights = self._of_rows(shares or self._usual)

    def reweigh(self, changes: list[tuple[int, dict[str, str] | None]]) -> None:
        if changes:
            self._phases = [phase for phase in self._phases if phase.position <= changes[0][0]]
        for position, shares in changes:
            last = self._phases[-1]
            if shares and (shares := self._of_rows(shares)) != last.weights:
                counts = last.counts_at(position)
                self._phases = [phase for phase in self._phases if phase.position < position]
                self._phases.append(_Phase(position, shares, counts))

    def describe(self) -> dict[str, Any]:
        sources = self._retired | {name: order.describe() for name, order in self._sources.items()}
        phases = [
            {"position": phase.position, "weights": phase.weights, "counts": phase.counts}
            for phase in self._phases
        ]
        return {"sources": sources, "phases": phases}

    def resume(self, saved: dict[str, Any], position: int, may_restart: bool) -> list[str]:
        """New weights and sources are no obstacle: they start a new phase."""
        if "sources" not in saved:
            # A run on one corpus goes on as a mixture that has it.
            phase = {"position": 0, "weights": {"": "1"}, "counts": {}}
            saved = {"sources": {"": saved}, "phases": [phase]}
        theirs = saved["sources"]
        formerly = self._former_names(theirs)
        if not formerly:
            for source in self._sources.values():
                source.restarts = 1 + max(one.get("restarts", 0) for one in theirs.values())
            return ["its sources (none is the same)"]
        earlier = [_Phase(**phase) for phase in saved["phases"] if phase["position"] < position]
        counts = earlier[-1].counts_at(position) if earlier else {}
        changes = {
            name: found
            for name, former in formerly.items()
            if (found := self._sources[name].take_over(theirs[former], counts.get(former, 0)))
        }
        problems = [f'{one} of source "{name}"' for name in changes for one in changes[name]]
        if changes and not may_restart:
            return problems
        if changes:
            tell(f"The checkpoint differs in {' and '.join(problems)}, which starts afresh.")
        gone = theirs.keys() - self._sources.keys() - set(formerly.values())
        self._retired = {name: theirs[name] for name in sorted(gone)}
        counts = {name: counts.get(name, 0) for name in gone} | {
            name: counts.get(former, 0) for name, former in formerly.items() if name not in changes
        }
        # Earlier phases would show the new text of a changed source as if it had been trained on.
        is_replaced = any(name in theirs and name != old for name, old in formerly.items())
        self._phases = [] if changes or is_replaced else earlier
        is_renamed = any(name != former for name, former in formerly.items())
        if not self._phases or self._phases[-1].weights != self._weights or is_renamed:
            counts = {name: count for name, count in sorted(counts.items()) if count}
            self._phases.append(_Phase(position, self._weights, counts))
            news = [f"{name} from its row {counts.get(name, 0):,}" for name in self._weights]
            if position:
                tell(f"The mixture goes on with {', '.join(news)}.")
        return []

    def _of_rows(self, shares: dict[str, str]) -> dict[str, str]:
        rows = row_shares({name: Fraction(share) for name, share in shares.items()}, self._fills)
        return {name: str(share) for name, share in rows.items()}

    def _former_names(self, theirs: dict[str, Any]) -> dict[str, str]:
        """A source is known by its name or, if it was renamed, by its tokens."""
        formerly = {name: name for name in self._sources if name in theirs}
        spare = {one["tokens"]: name for name, one in theirs.items() if name not in self._sources}
        for name, order in self._sources.items():
            former = spare.get(order.identity["tokens"])
            is_other = name not in theirs or theirs[name]["tokens"] != order.identity["tokens"]
            if former is not None and is_other:
                formerly[name] = spare.pop(order.identity["tokens"])
        return formerly


def row_shares(shares: dict[str, Fraction], fills: dict[str, Fraction]) -> dict[str, Fraction]:
    """The shares of the rows that give these shares of the tokens, since padding is no token."""
    if len({fills[name] for name in shares if shares[name]}) == 1:
        return shares
    rows = normalized({name: share / fills[name] for name, share in shares.items()})
    if max(share.denominator for share in rows.values()) <= _FINEST_SHARE:
        return rows
    return normalized({name: Fraction(ceil(share * _FINEST_SHARE)) for name, share in rows.items()})


def normalized(weights: dict[str, Fraction]) -> dict[str, Fraction]:
    total = sum(weights.values())
    return {name: weight / total for name, weight in weights.items()}


def checked_weights(weights: Any, names: list[str]) -> dict[str, Fraction] | None:
    """As exact fractions, so that (0.7, 0.3) and (7, 3) give the same order."""
    if weights is None:
        return None
    try:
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
