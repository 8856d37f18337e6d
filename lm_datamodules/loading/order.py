"""The one global order of training rows: each source in its own order, interleaved by weight."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from math import ceil
from typing import Any

import numpy as np

from ..errors import UserError
from .batches import Ints
from .interleaving import Interleaving
from .ranks import tell
from .shuffle import permute, unpermute

# An index holds `pass * rows + row` in so many low bits, and the number of its source above them.
ROW_BITS = 48
# What a source's description holds for the record, and not to tell whether its rows differ.
_HISTORY = ("rows", "salt", "edition", "restarts", "tokens_offset", "passes_offset")
# Shares of rows are rounded to so many parts if need be, which keeps interleaving in 64 bits.
_FINEST_SHARE = 2**30

# Exact fractions by source, written as text.
Shares = dict[str, str]


@dataclass
class SourceOrder:
    """Pass after pass over one source's rows. A turn counts the rows that it has given."""

    pass_rows: int
    seed: int
    shuffle: bool
    # What the rows are.
    identity: dict[str, Any]
    # Keeps sources of one size and seed from moving in step.
    salt: str | None = None
    # How often other data has taken this source's place, each time with shuffles of its own.
    restarts: int = 0
    # What to add to the counts of its rows: earlier data, less padding.
    tokens_offset: int = 0
    passes_offset: float = 0

    @property
    def key(self) -> tuple[int | str, ...]:
        """With the number of a pass, it names that pass's shuffle."""
        key = ("order", self.seed) if self.salt is None else ("source", self.salt, self.seed)
        return (*key, "restart", self.restarts) if self.restarts else key

    def indices(self, turns: Ints) -> Ints:
        if not self.shuffle:
            return turns
        passes, rows = np.divmod(turns, self.pass_rows)
        for pass_ in np.unique(passes).tolist():
            within = passes == pass_
            rows[within] = permute(rows[within], self.pass_rows, *self.key, pass_)
        return np.asarray(passes * self.pass_rows + rows)

    def turns_of(self, pass_: int, rows: Ints) -> Ints:
        """The inverse of `indices`, within one pass."""
        if self.shuffle:
            rows = unpermute(rows, self.pass_rows, *self.key, pass_)
        return pass_ * self.pass_rows + rows

    def passes(self, turn: int) -> float:
        return turn / max(1, self.pass_rows)

    def describe(self) -> dict[str, Any]:
        history = {
            "rows": self.pass_rows,
            "salt": self.salt,
            "restarts": self.restarts,
            "tokens_offset": self.tokens_offset,
            "passes_offset": self.passes_offset,
        }
        kept = {key: value for key, value in history.items() if value}
        return {**self.identity, "seed": self.seed, "shuffle": self.shuffle, **kept}

    def resume(self, saved: dict[str, Any], turn: int) -> list[str]:
        """Take the past of a source that had got to `turn`, and say how this one differs."""
        self.salt, self.restarts = saved.get("salt"), saved.get("restarts", 0)
        self.tokens_offset = saved.get("tokens_offset", 0)
        self.passes_offset = saved.get("passes_offset", 0)
        if (changes := differences(saved, self.describe())) and turn:
            self.restarts += saved["seed"] == self.seed
            self.tokens_offset += turn * saved["seq_len"]
            # Formats 1 and 2 do not say how long a pass was.
            self.passes_offset += turn / (saved.get("rows") or max(1, self.pass_rows))
        return changes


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
        weights: Each source's share of the tokens.
        fills: How full each source's rows are.
        epoch_rows: The length of an epoch.
    """

    def __init__(
        self,
        sources: dict[str, SourceOrder],
        weights: dict[str, Fraction],
        fills: dict[str, Fraction],
        epoch_rows: int,
    ) -> None:
        self.sources, self.epoch_rows, self._fills = sources, epoch_rows, fills
        self._usual = {name: str(share) for name, share in weights.items() if share}
        self._weightings = [_Weighting(0, self._of_rows(self._usual), {})]
        # Sources that the run once had. One that comes back goes on from its count.
        self._retired: dict[str, Any] = {}

    @property
    def pass_rows(self) -> int:
        """No batch crosses a multiple of it. A mixture drops nothing, so that its shares hold."""
        return self.sources[""].pass_rows if "" in self.sources else 2**62

    def indices(self, positions: Ints) -> Ints:
        """What to ask the dataset for, for each of these rising positions."""
        indices, numbers = np.empty_like(positions), {n: i for i, n in enumerate(self.sources)}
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
                own = self.sources[name].indices(turns + one.counts.get(name, 0))
                indices[start:stop][which] = own + (numbers[name] << ROW_BITS)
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

    def shares(self, weights: Any) -> Shares | None:
        """A stage's weights or, with None, the order's own. One corpus alone has none."""
        if (exact := checked_weights(weights, list(self.sources))) is None:
            return None if "" in self.sources else self._usual
        return {name: str(share) for name, share in normalized(exact).items() if share}

    def reweigh(self, changes: list[tuple[int, Shares | None]]) -> None:
        """Take these shares from each of these positions on, in place of any planned before."""
        if changes:
            self._weightings = [one for one in self._weightings if one.position <= changes[0][0]]
        for position, shares in changes:
            last = self._weightings[-1]
            if shares and (shares := self._of_rows(shares)) != last.weights:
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

    def resume(
        self, saved: dict[str, Any], position: int, may_restart: bool, shares: Shares | None
    ) -> list[str]:
        """Go on at `position`, with `shares`, from what `describe` gave. Or say what is in the way.

        New weights and sources are no obstacle. With `may_restart`, a mixture's source that has
        changed starts afresh, in a new shuffle.
        """
        theirs = sources_in(saved)
        if "" in self.sources and "sources" not in saved:
            return self.sources[""].resume(saved, position)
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
            if (found := self.sources[name].resume(theirs[former], counts.get(former, 0)))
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
        weights = self._of_rows(shares or self._usual)
        if not self._weightings or self._weightings[-1].weights != weights or is_renamed:
            counts = {name: count for name, count in sorted(counts.items()) if count}
            self._weightings.append(_Weighting(position, weights, counts))
            news = [f"{name} from its row {counts.get(name, 0):,}" for name in weights]
            if position:
                tell(f"The mixture goes on with {', '.join(news)}.")
        return []

    def _of_rows(self, shares: Shares) -> Shares:
        rows = row_shares({name: Fraction(share) for name, share in shares.items()}, self._fills)
        return {name: str(share) for name, share in rows.items()}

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


def sources_in(described: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The description of each source of an order. One alone has no name."""
    return dict(described.get("sources", {"": described}))


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        f"{key} (other text, tokenizer, special tokens, split or limit)"
        if key.endswith("tokens")
        else f"{key} ({before.get(key)} against {now.get(key)})"
        for key in now | before
        if before.get(key) != now.get(key) and key not in _HISTORY
    ]
