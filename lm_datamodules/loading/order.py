"""The one global order of training rows, which all ranks share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .permutation import permute

# What a source's description holds for the record, and not to tell whether its rows differ.
_HISTORY = ("rows", "salt", "edition", "restarts", "tokens_offset", "passes_offset")


class Order(ABC):
    """An endless sequence of rows. A position counts from its start."""

    # No batch crosses a multiple of `pass_rows`.
    pass_rows: int
    epoch_rows: int

    @abstractmethod
    def draws(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """What to ask the dataset for, for each of these rising positions."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Plain values that identify the sequence, for checkpoints and for comparing ranks."""

    @abstractmethod
    def resume(self, saved: dict[str, Any], position: int, may_restart: bool) -> list[str]:
        """Go on at `position` from the order that `saved` describes, or say what is in the way.

        With `may_restart`, what has changed starts afresh, in a new shuffle.
        """

    @abstractmethod
    def taken(self, position: int) -> dict[str, tuple[int, float]]:
        """The rows and the passes of each source before `position`. One alone has no name."""

    @property
    @abstractmethod
    def sources(self) -> dict[str, "PassOrder"]:
        """Each source's own order."""

    def counts(self, position: int) -> dict[str, tuple[int, float]]:
        """The real tokens and the passes of each source before `position`, over all restarts."""
        return {
            name: (rows * own.identity["seq_len"] + own.tokens_offset, passes + own.passes_offset)
            for name, (rows, passes) in self.taken(position).items()
            for own in [self.sources[name]]
        }

    def shares(self, weights: Any) -> dict[str, str] | None:
        """A stage's weights, or with None the order's own, as exact fractions."""
        return None

    def expect(self, shares: dict[str, str] | None) -> None:  # noqa: B027
        """Resume with these shares."""

    def reweigh(self, changes: list[tuple[int, dict[str, str] | None]]) -> None:  # noqa: B027
        """Take these shares from each of these positions on, in place of any planned before."""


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


@dataclass
class PassOrder(Order):
    """Pass after pass over the same rows, each in a new order."""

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

    def __post_init__(self) -> None:
        self.epoch_rows = self.pass_rows

    @property
    def key(self) -> tuple[int | str, ...]:
        """With the number of a pass, it names that pass's shuffle."""
        key = ("order", self.seed) if self.salt is None else ("source", self.salt, self.seed)
        return (*key, "restart", self.restarts) if self.restarts else key

    @property
    def sources(self) -> dict[str, "PassOrder"]:
        return {"": self}

    def draws(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        if not self.shuffle:
            return positions
        passes, indexes = np.divmod(positions, self.pass_rows)
        for pass_ in np.unique(passes).tolist():
            within = passes == pass_
            indexes[within] = permute(indexes[within], self.pass_rows, *self.key, pass_)
        return np.asarray(passes * self.pass_rows + indexes)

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

    def resume(self, saved: dict[str, Any], position: int, may_restart: bool) -> list[str]:
        if "sources" in saved:
            self.restarts = 1 + max(one.get("restarts", 0) for one in saved["sources"].values())
            return ["being a mixture (keep the MixtureDM, and change its weights)"]
        return self.take_over(saved, position)

    def take_over(self, saved: dict[str, Any], rows: int) -> list[str]:
        """Take the past of a source that had given so many rows, and say how this one differs."""
        self.salt, self.restarts = saved.get("salt"), saved.get("restarts", 0)
        self.tokens_offset = saved.get("tokens_offset", 0)
        self.passes_offset = saved.get("passes_offset", 0)
        if (changes := differences(saved, self.describe())) and rows:
            self.restarts += saved["seed"] == self.seed
            self.tokens_offset += rows * saved["seq_len"]
            # Formats 1 and 2 do not say how long a pass was.
            self.passes_offset += rows / (saved.get("rows") or max(1, self.pass_rows))
        return changes

    def taken(self, position: int) -> dict[str, tuple[int, float]]:
        return {"": (position, position / max(1, self.pass_rows))}
