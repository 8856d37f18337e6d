"""One source's own order: pass after pass over its rows, which an edit to a live run may change."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np

from .batches import Ints
from .shuffle import permute, unpermute

# An index holds `pass * rows + row` in so many low bits, and the number of its part above them.
ROW_BITS = 48
# What a source's description holds for the record, and not to tell whether its rows differ.
_HISTORY = (
    *("rows", "salt", "edition", "restarts", "tokens_offset", "passes_offset"),
    *("versions", "files"),
)


@dataclass(frozen=True)
class Version:
    """A source's data from one step on. A checkpoint holds these fields by name."""

    # The fingerprint of the tokens that the filters keep, and those filters.
    tokens: str
    filters: Any = None
    # The groups of files: one from the start of the run, and one from each time that some came.
    groups: int = 1
    rows: int = 0
    fill: str = "1"
    step: int = 0
    turn: int = 0
    # The rows made of the files that came at that step.
    added: int = 0


# The dataset's number for the rows of a version, given whether only its added files are meant.
PartNumber = Callable[[Version, bool], int]


@dataclass
class SourceOrder:
    """A turn counts the rows that the source has given.

    A new version leaves the rest of the pass its rows, and shuffles any added ones in among them.
    Later passes go over the new version's rows alone.
    """

    versions: list[Version]
    seed: int
    shuffle: bool
    # What the rows are, edits aside, and a record of each group of files.
    identity: dict[str, Any]
    files: list[Any] = field(default_factory=list)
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

    @property
    def pass_rows(self) -> int:
        return self.versions[-1].rows

    @property
    def size(self) -> int:
        """The rows that it weighs. Taking documents out must not move other sources' rows."""
        return self.versions[0].rows + sum(version.added for version in self.versions)

    @property
    def fill(self) -> Fraction:
        return Fraction(self.versions[0].fill)

    def version_at(self, step: int) -> Version:
        return [self.versions[0], *(one for one in self.versions if one.step <= step)][-1]

    def pass_ends(self) -> list[tuple[int, int]]:
        """For each version, the last pass that began before it, and the turn at which that ends."""
        ends = [(-1, 0)]
        for before, version in zip(self.versions, self.versions[1:], strict=False):
            pass_, end = ends[-1]
            passes = max(0, -((end - version.turn) // max(1, before.rows)))
            end += passes * before.rows
            ends.append((pass_ + passes, end + version.added * (end > version.turn)))
        return ends

    def indices(self, turns: Ints, number_of: PartNumber) -> Ints:
        indices, which = np.empty_like(turns), np.arange(len(turns))
        for at, (pass_, end) in reversed([*enumerate(self.pass_ends())]):
            version = self.versions[at]
            if (is_later := turns >= end).any():
                passes, rows = np.divmod(turns[is_later] - end, version.rows)
                passes += pass_ + 1
                for later in np.unique(passes).tolist() if self.shuffle else ():
                    within = passes == later
                    rows[within] = permute(rows[within], version.rows, *self.key, later)
                part = number_of(version, False) << ROW_BITS
                indices[which[is_later]] = part + passes * version.rows + rows
            turns, which = turns[~is_later], which[~is_later]
            if version.added and end > version.turn:
                turns = self._mixed(permute, turns, at, end)
                if (is_added := turns >= end - version.added).any():
                    first = (number_of(version, True) << ROW_BITS) + pass_ * version.added
                    indices[which[is_added]] = first + turns[is_added] - end + version.added
                turns, which = turns[~is_added], which[~is_added]
        return indices

    def parts_of(self, pass_: int) -> list[tuple[int, bool]]:
        """The versions that a pass takes rows from, and whether only their added ones."""
        ends, parts = self.pass_ends(), []
        for at, (version, (last, end)) in enumerate(zip(self.versions, ends, strict=True)):
            if last < pass_:
                parts = [(at, False)]
            elif last == pass_ and version.added and end > version.turn:
                parts.append((at, True))
        return parts

    def turns_of(self, pass_: int, rows: Ints, at: int, is_added: bool) -> Ints:
        """The inverse of `indices`, for rows of one of a pass's parts."""
        version, (last, end) = self.versions[at], (ends := self.pass_ends())[at]
        if is_added:
            turns = end - version.added + rows
        else:
            rows = unpermute(rows, version.rows, *self.key, pass_) if self.shuffle else rows
            turns = end + (pass_ - last - 1) * version.rows + rows
        for later, _ in self.parts_of(pass_)[1:]:
            turns = self._mixed(unpermute, turns, later, ends[later][1]) if later >= at else turns
        return turns

    def passes(self, turn: int) -> float:
        """How many there have been before `turn`. Added rows slow the count, and never undo it."""
        passes, stops = 0.0, [*(version.turn for version in self.versions[1:]), turn]
        for version, (pass_, end), stop in zip(self.versions, self.pass_ends(), stops, strict=True):
            if (stop := min(stop, turn)) >= end:
                passes = pass_ + 1 + (stop - end) / max(1, version.rows)
            elif stop > version.turn:
                passes += (pass_ + 1 - passes) * (stop - version.turn) / (end - version.turn)
        return passes

    def describe(self) -> dict[str, Any]:
        is_edited = len(self.versions) > 1 or self.versions[0].tokens != self.identity["tokens"]
        history = {
            "rows": self.pass_rows,
            "salt": self.salt,
            "restarts": self.restarts,
            "tokens_offset": self.tokens_offset,
            "passes_offset": self.passes_offset,
            "versions": [dict(vars(one)) for one in self.versions] if is_edited else None,
            "files": self.files,
        }
        kept = {key: value for key, value in history.items() if value}
        return {**self.identity, "seed": self.seed, "shuffle": self.shuffle, **kept}

    def resume(
        self, saved: dict[str, Any], step: int, turn: int, rows_of: Callable[[Version, bool], Any]
    ) -> list[str]:
        """Take the past of a source that had got to `turn`, and say what else has changed.

        Other filters and added files are no obstacle: they make a new version.
        """
        self.salt, self.restarts = saved.get("salt"), saved.get("restarts", 0)
        self.tokens_offset = saved.get("tokens_offset", 0)
        self.passes_offset = saved.get("passes_offset", 0)
        now = self.versions[-1]
        # Formats 1 and 2 do not say how long a pass was.
        unedited = Version(saved["tokens"], rows=saved.get("rows") or now.rows, fill=now.fill)
        past = [Version(**one) for one in saved.get("versions", ())] or [unedited]
        is_edited = (now.tokens, now.groups) != (past[-1].tokens, past[-1].groups)
        described = self.describe()
        if is_edited:  # other documents may leave other rows with no target
            described["drop_targetless_rows"] = saved.get("drop_targetless_rows")
        changes = differences(saved, described)
        if changes := changes or ["files (some are gone)"] * (now.groups < past[-1].groups):
            if turn:
                self.restarts += saved["seed"] == self.seed
                self.tokens_offset += turn * saved["seq_len"]
                self.passes_offset += replace(self, versions=past).passes(turn)
            return changes
        if is_edited and past == [unedited]:
            rows = rows_of(unedited, False)
            past = [replace(unedited, rows=len(rows), fill=str(rows.fill))]
        added = len(rows_of(now, True)) if now.groups > past[-1].groups else 0
        self.versions = past + [replace(now, step=step, turn=turn, added=added)] * is_edited
        return []

    def _mixed(self, shuffle: Callable[..., Ints], turns: Ints, at: int, end: int) -> Ints:
        """The shuffle of a pass's unseen rows and the added ones, or its inverse."""
        first, turns = self.versions[at].turn, turns.copy()
        if self.shuffle:
            within = turns >= first
            turns[within] = first + shuffle(
                turns[within] - first, end - first, *self.key, "add", at
            )
        return turns


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        f"{key} (other text, tokenizer, special tokens, split or limit)"
        if key.endswith("tokens")
        else f"{key} ({before.get(key)} against {now.get(key)})"
        for key in now | before
        if before.get(key) != now.get(key) and key not in _HISTORY
    ]
