"""Results as a table for reading. `formats` has a format for each column, and "" for text."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..terminal import printable


def shown(rows: Sequence[Mapping[str, Any]], formats: Mapping[str, str]) -> dict[str, list[str]]:
    """The cells of each column that any row has a value for."""
    return {
        name: [_cell(row.get(name), spec) for row in rows]
        for name, spec in formats.items()
        if any(row.get(name) is not None for row in rows)
    }


def aligned(columns: Mapping[str, list[str]], formats: Mapping[str, str]) -> str:
    padded = []
    for name, cells in columns.items():
        pad, width = str.rjust if formats[name] else str.ljust, max(map(len, [name, *cells]))
        padded.append([pad(cell, width) for cell in (name, *cells)])
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def _cell(value: Any, spec: str) -> str:
    if isinstance(value, tuple | list):
        return " to ".join(format(end, spec) for end in value)
    return "-" if value is None else printable(format(value, spec))
