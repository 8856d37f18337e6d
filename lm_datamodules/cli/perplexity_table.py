"""The scores of several models as one table: for a terminal, or as JSON, CSV or Markdown."""

import csv
import io
import json
import math
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from ..evaluation.result import PerplexityResult, PerplexityResults
from ..evaluation.table import aligned, shown
from ..terminal import printable

# By the name that the command was given for each model.
Scores: TypeAlias = Mapping[str, PerplexityResults]

# The columns for reading, and their formats. One that no row has is left out.
_COLUMNS = {
    "model": "",
    "slice": "",
    "group": "",
    "perplexity": ".4f",
    "loss": ".4f",
    "loss_interval": ".4f",
    "word_perplexity": ".4f",
    "bits_per_byte": ".4f",
    "loss_difference": "+.5f",
    "loss_difference_interval": "+.5f",
    "kl": ".4g",
    "kl_p99": ".4g",
    "top1_agreement": ".2%",
    "tokens": ",",
    "seq_len": "d",
    "stride": "d",
    "digest": "",
}
# What Markdown could act on. An underscore inside a word is safe.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$@#:]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.")


def as_text(scores: Scores) -> str:
    return aligned(shown(_rows(scores), _COLUMNS), _COLUMNS)


def as_markdown(scores: Scores) -> str:
    columns = [
        [name, "--:", *cells]
        if _COLUMNS[name]
        else [name, "---", *(_MARKUP.sub(r"\\\g<0>", cell) for cell in cells)]
        for name, cells in shown(_rows(scores), _COLUMNS).items()
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in zip(*columns, strict=True))


def as_json(scores: Scores) -> str:
    plain = {name: json.loads(results.to_json()) for name, results in scores.items()}
    return json.dumps(plain, indent=2) + "\n"


def as_csv(scores: Scores) -> str:
    """Every field that fits in a cell, unrounded."""
    rows = [_flat(row) for row in _rows(scores)]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _rows(scores: Scores) -> list[dict[str, Any]]:
    """One for each model and slice, followed by those of its groups."""
    rows = []
    for model, results in scores.items():
        for result in results.values():
            names = {"model": model, "slice": result.slice, "group": None}
            rows.append(names | _fields(result) | names)
            for group, score in (result.by_group or {}).items():
                rows.append(_fields(score) | names | {"group": str(group)})
    return rows


def _fields(score: PerplexityResult | Any) -> dict[str, Any]:
    return {key: value for key, value in vars(score).items() if not key.startswith("_")}


def _flat(row: Mapping[str, Any]) -> dict[str, Any]:
    flat = {}
    for key, value in row.items():
        if key.endswith("_interval"):
            flat[f"{key}_low"], flat[f"{key}_high"] = value or (None, None)
        elif key == "versions":
            flat |= {f"{package}_version": version for package, version in (value or {}).items()}
        elif key != "by_group" and isinstance(value, str | int | float | None):
            flat[key] = value
    return {key: _inert(value) for key, value in flat.items()}


def _inert(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, str):
        # Where the separator is a semicolon, a cell can start after one.
        return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", printable(value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
