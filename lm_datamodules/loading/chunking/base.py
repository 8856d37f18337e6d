"""What every chunking provides."""

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import UserError
from ...tokens import TokenStore

# A name, and each argument's value and default.
SavedAs = tuple[str, dict[str, tuple[object, object]]]


@dataclass(frozen=True)
class Layout:
    """What a chunking needs to know besides the tokens."""

    seq_len: int
    # 1 in the "xy" format, whose rows hold one more token: the last target.
    overlap: int
    seed: int
    bos: int | None
    pad: int
    cache: Path
    # Of the defaults: see `Settings.edition`.
    edition: int

    @property
    def width(self) -> int:
        return self.seq_len + self.overlap


class Spans(NamedTuple):
    """The runs of tokens that make up some rows, in order."""

    starts: list[int]
    lengths: list[int]
    # How many of the spans each row takes. None if each takes one.
    per_row: list[int] | None = None


class Rows(ABC):
    """A chunking applied to one store."""

    count: int
    # Tokens in no row, and places in rows that hold no token. None if only reading tells.
    dropped: int = 0
    padded: int | None = 0
    # Whether documents in a row are kept from seeing each other.
    isolates: bool = False
    # Whether a batch is only as wide as its longest row.
    is_ragged: bool = False
    # A token to put in front of every row.
    first_token: int | None = None

    @abstractmethod
    def spans(self, draws: NDArray[np.int64]) -> Spans:
        """A draw is `pass * count + row`, since a row may differ from pass to pass."""

    def doubtful(self) -> NDArray[np.int64]:
        """The rows, in order, whose pieces may all be too short to hold a target."""
        return np.empty(0, np.int64)


class Chunking(ABC):
    """A way of cutting tokens into rows."""

    @abstractmethod
    def apply(self, store: TokenStore, layout: Layout) -> Rows: ...

    def for_evaluation(self) -> "Chunking":
        return self

    def description(self) -> str:
        """How a checkpoint knows it. It omits defaults, so that an argument can be added."""
        name, arguments = self._saved_as()
        if "_saved_as" not in vars(type(self)):  # a user's own class
            return str(self)
        changed = (f"{key}={value}" for key, (value, usual) in arguments.items() if value != usual)
        return f"{name}({', '.join(changed)})"

    def _saved_as(self) -> SavedAs:
        """As in state format 1, whatever the class and its fields are called today."""
        return "", {}

    def changed_arguments(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        return {
            field.name: value
            for field in dataclasses.fields(self)  # type: ignore[arg-type]
            if (value := getattr(self, field.name)) != field.default
        }

    def __str__(self) -> str:
        arguments = ", ".join(f"{key}={value}" for key, value in self.changed_arguments().items())
        return f"{type(self).__name__}({arguments})"

    def _require_documents(self, store: TokenStore) -> None:
        if not store.has_documents:
            raise UserError(
                f"{self} needs to know where documents end, and {store.label} does not record "
                "that. Use Packed() or Sliding(), or token files with a document index."
            )
