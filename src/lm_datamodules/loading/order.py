"""The one global order of training rows, which all ranks share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .permutation import permute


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

        With `may_restart`, an order made of parts starts only the changed ones afresh.
        """

    @abstractmethod
    def taken(self, position: int) -> dict[str, tuple[int, float]]:
        """The rows and the passes of each source before `position`. One alone has no name."""

    def shares(self, weights: Any) -> dict[str, str] | None:
        """A stage's weights, or with None the order's own, as exact fractions."""
        return None

    def expect(self, shares: dict[str, str] | None) -> None:  # noqa: B027
        """Resume with these shares."""

    def reweigh(self, changes: list[tuple[int, dict[str, str] | None]]) -> None:  # noqa: B027
        """Take these shares from each of these positions on, in place of any planned before."""


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        f"{key} (other text, tokenizer, special tokens, split or limit)"
        if key.endswith("tokens")
        else f"{key} ({before.get(key)} against {now.get(key)})"
        for key in now | before
        if before.get(key) != now.get(key) and key != "salt"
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

    def __post_init__(self) -> None:
        self.epoch_rows = self.pass_rows

    @property
    def key(self) -> tuple[int | str, ...]:
        """With the number of a pass, it names that pass's shuffle."""
        return ("order", self.seed) if self.salt is None else ("source", self.salt, self.seed)

    def draws(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        if not self.shuffle:
            return positions
        passes, indexes = np.divmod(positions, self.pass_rows)
        for pass_ in np.unique(passes).tolist():
            within = passes == pass_
            indexes[within] = permute(indexes[within], self.pass_rows, *self.key, pass_)
        return np.asarray(passes * self.pass_rows + indexes)

    def describe(self) -> dict[str, Any]:
        salt = {} if self.salt is None else {"salt": self.salt}
        return {**self.identity, "seed": self.seed, "shuffle": self.shuffle, **salt}

    def resume(self, saved: dict[str, Any], position: int, may_restart: bool) -> list[str]:
        if "sources" in saved:
            return ["being a mixture (keep the MixtureDM, and change its weights)"]
        return differences(saved, self.describe())

    def taken(self, position: int) -> dict[str, tuple[int, float]]:
        return {"": (position, position / max(1, self.pass_rows))}
