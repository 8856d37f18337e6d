"""The order of a mixture: each source in its own order, interleaved by weight."""

from collections import Counter
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError
from .interleaving import Interleaving
from .order import Order, PassOrder, differences
from .ranks import tell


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
        self, sources: dict[str, PassOrder], weights: dict[str, Fraction], epoch_rows: int
    ) -> None:
        self.epoch_rows = epoch_rows
        self._sources = sources
        *firsts, self._all_rows = accumulate((o.pass_rows for o in sources.values()), initial=0)
        self._first_rows = dict(zip(sources, firsts, strict=True))
        self._weights = {name: str(weight) for name, weight in weights.items() if weight}
        self._phases = [_Phase(0, self._weights, {})]
        # Sources that earlier phases had. One that comes back goes on from its count.
        self._retired: dict[str, Any] = {}

    def draws(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        draws = np.empty_like(positions)
        phase_of = np.searchsorted([phase.position for phase in self._phases], positions, "right")
        for number in np.unique(phase_of).tolist():
            phase, within = self._phases[number - 1], np.flatnonzero(phase_of == number)
            for name, which, before in phase.interleaving.assign(
                positions[within] - phase.position
            ):
                if name not in self._sources:
                    raise UserError(f'Those rows come from "{name}". Put it back in the mixture.')
                source = self._sources[name]
                own = source.draws(before + phase.counts.get(name, 0))
                passes, rows = np.divmod(own, source.pass_rows)
                draws[within[which]] = passes * self._all_rows + self._first_rows[name] + rows
        return draws

    def describe(self) -> dict[str, Any]:
        sources = self._retired | {name: order.describe() for name, order in self._sources.items()}
        phases = [
            {"position": phase.position, "weights": phase.weights, "counts": phase.counts}
            for phase in self._phases
        ]
        return {"sources": sources, "phases": phases}

    def resume(self, saved: dict[str, Any], position: int) -> list[str]:
        """New weights and sources are no obstacle: they start a new phase."""
        mine = {name: order.describe() for name, order in self._sources.items()}
        if "sources" not in saved:
            # A run on one corpus goes on as a mixture that has it.
            name = next((n for n in mine if mine[n]["tokens"] == saved["tokens"]), "")
            phase = {"position": 0, "weights": {name: "1"}, "counts": {}}
            saved = {"sources": {name: saved}, "phases": [phase]}
        if not (shared := [name for name in mine if name in saved["sources"]]):
            return ["its sources (none is the same)"]
        if changes := [
            f'{change} of source "{name}"'
            for name in shared
            for change in differences(saved["sources"][name], mine[name])
        ]:
            return changes
        self._retired = {name: one for name, one in saved["sources"].items() if name not in mine}
        earlier = [_Phase(**phase) for phase in saved["phases"] if phase["position"] < position]
        self._phases = earlier or [_Phase(0, self._weights, {})]
        if self._phases[-1].weights != self._weights:
            counts = self._phases[-1].counts_at(position)
            self._phases.append(_Phase(position, self._weights, counts))
            news = [
                f"{name} {float(Fraction(weight)):.1%} from its row {counts.get(name, 0):,}"
                for name, weight in self._weights.items()
            ]
            tell(f"The mixture has changed, and goes on with {', '.join(news)}.")
        return []
