"""What the `perplexity` command prints and saves: a table, JSON, CSV, Markdown and a plot."""

import csv
import json
import math
import os
import re
from argparse import Namespace
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ..errors import UserError
from ..evaluation.result import PerplexityResult, PerplexityResults, models_by_slices, table
from ..reporting import log
from ..terminal import printable

# By the name that the command was given for each model.
Scores: TypeAlias = Mapping[str, PerplexityResults]

_FORMATS = (".png", ".svg", ".pdf")
_BINS = 24


class Report:
    """The finished scores. The files are written after each model, so a crash loses none."""

    def __init__(self, args: Namespace) -> None:
        self.scores: dict[str, Any] = {}
        self._is_single = len(args.models) == 1
        self._is_plain = self._is_single and not (args.reference or args.group_by)
        given = {kind: getattr(args, kind) for kind in _WRITERS}
        self._files = {kind: Path(name).expanduser() for kind, name in given.items() if name}
        for kind, file in self._files.items():
            if file.is_dir():
                raise UserError(f"--{kind} {given[kind]} is a folder. Pass the name of a file.")
            nearest = next(path for path in (file, *file.absolute().parents) if path.exists())
            if not os.access(nearest, os.W_OK) or not (nearest == file or nearest.is_dir()):
                raise UserError(f"--{kind} {given[kind]} cannot be written. Pass another.")
        if len({file.resolve() for file in self._files.values()}) < len(self._files):
            raise UserError(
                "Two of --json, --csv, --markdown and --plot name one file. Change one."
            )
        if "plot" in self._files:
            _check_plot(self._files["plot"])

    def save(self) -> None:
        for kind, file in self._files.items():
            try:
                file.parent.mkdir(parents=True, exist_ok=True)
                if kind == "json" and self._is_single:
                    next(iter(self.scores.values())).save(file)
                else:
                    _WRITERS[kind](self.scores, file)
            except OSError as error:
                raise UserError(
                    f"{file} cannot be written ({error.strerror}). Pass another."
                ) from error

    def show(self) -> None:
        if not self.scores:
            return
        first = next(iter(self.scores.values()))
        print(first if self._is_plain else _tables(self.scores))
        for name in first:
            if len({results[name].digest for results in self.scores.values()}) > 1:
                log.info(
                    'The models saw different tokens or windows of "%s", so their perplexities do '
                    "not compare. Compare bits_per_byte, with the same --seq_len.",
                    name,
                )


def _write_json(scores: Scores, file: Path) -> None:
    plain = {name: json.loads(results.to_json()) for name, results in scores.items()}
    file.write_text(json.dumps(plain, indent=2) + "\n")


def _write_markdown(scores: Scores, file: Path) -> None:
    file.write_text(_tables(scores, markdown=True) + "\n", encoding="utf-8")


def _write_csv(scores: Scores, file: Path) -> None:
    """Every field that fits in a cell, unrounded."""
    rows = [_flat(row) for row in _rows(scores)]
    with file.open("w", encoding="utf-8", newline="") as text:
        writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)


def _tables(scores: Scores, markdown: bool = False) -> str:
    """Several models on several slices are models by slices, below any figures that this lacks."""
    rows, slices = _rows(scores), next(iter(scores.values()))
    if len(scores) == 1 or len(slices) == 1:
        return table(rows, markdown)
    windows = {(row["slice"], row.get("digest")) for row in rows}
    has_more = len(windows) > len(slices) or any(row.get("reference") for row in rows)
    return "\n\n".join([table(rows, markdown)] * has_more + [models_by_slices(rows, markdown)])


def _rows(scores: Scores) -> list[dict[str, Any]]:
    """One for each model and slice, followed by those of its groups. The reference comes first."""
    scored = [(model, result) for model, results in scores.items() for result in results.values()]
    baselines = {
        (own.slice, own.digest): (f"{result.reference} (reference)", own)
        for _, result in scored
        if (own := result.reference_result)
    }
    rows = []
    for model, result in [*baselines.values(), *scored]:
        names = {"model": model, "slice": result.slice, "group": None}
        rows.append(names | vars(result) | names)
        for group, score in result.by_group.items():
            rows.append(vars(score) | names | {"group": group})
    return rows


def _flat(row: Mapping[str, Any]) -> dict[str, Any]:
    flat = {}
    for key, value in row.items():
        if key.endswith("_interval"):
            flat[f"{key}_low"], flat[f"{key}_high"] = value or (None, None)
        elif key == "versions":
            flat |= {f"{package}_version": version for package, version in (value or {}).items()}
        elif isinstance(value, str | int | float | None):
            flat[key] = value
    return {key: _inert(value) for key, value in flat.items()}


def _inert(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, str):
        # Where the separator is a semicolon, a cell can start after one.
        return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", printable(value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _check_plot(file: Path) -> None:
    if file.suffix.lower() not in _FORMATS:
        raise UserError(f"--plot {file} names no format. End it in one of {', '.join(_FORMATS)}.")
    if find_spec("matplotlib") is None:
        raise UserError('--plot needs matplotlib. Run `pip install "lm-datamodules[plot]"`.')


def _plot(scores: Scores, file: Path) -> None:
    """For each slice, the models side by side and the loss by position."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    slices = list(next(iter(scores.values())))
    # Dollar signs in a name are not mathematics.
    with rc_context({"text.parse_math": False, "text.usetex": False}):
        width = 10 + 0.08 * max(map(len, scores))
        height = max(3.2, 1 + 0.3 * len(scores)) * len(slices)
        figure = Figure(figsize=(width, height), layout="constrained")
        rows = figure.subplots(len(slices), 2, squeeze=False)
        for name, (left, right) in zip(slices, rows, strict=True):
            results = {model: by_slice[name] for model, by_slice in scores.items()}
            left.set_title(printable(name), loc="left")
            _compare(left, results)
            _by_position(right, results)
        figure.savefig(file, dpi=150)


def _compare(axes: Any, results: Mapping[str, PerplexityResult]) -> None:
    """The names beside the coloured points are the legend of both panels."""
    is_same_tokens = len({result.digest for result in results.values()}) == 1
    for row, result in enumerate(results.values()):
        value: float | None
        if result.reference is not None:
            value, interval = result.loss_difference, result.loss_difference_interval
            label = f"Loss less that of {printable(result.reference)}\n(nats, 95% interval)"
        elif is_same_tokens:
            value, interval, label = result.loss, result.loss_interval, "Loss (nats, 95% interval)"
        else:
            value, interval, label = result.bits_per_byte, None, "Bits per byte"
        axes.plot([value], [row], "o", color=f"C{row}")
        if interval is not None:
            axes.plot(interval, [row, row], "|-", color=f"C{row}")
    if result.reference is not None:
        axes.axvline(0, color="grey", linewidth=0.8)
    axes.set_yticks(range(len(results)), list(map(printable, results)))
    axes.set(xlabel=label, ylim=(len(results) - 0.5, -0.5))
    axes.locator_params("x", nbins=6)
    axes.grid(axis="x", alpha=0.3)


def _by_position(axes: Any, results: Mapping[str, PerplexityResult]) -> None:
    """Single positions are noisy, so they are averaged in bins that widen along the window."""
    for row, result in enumerate(results.values()):
        losses = np.array(result.loss_by_position, dtype=float)
        positions = np.flatnonzero(np.isfinite(losses)) + 1
        bins = np.floor(np.log(positions) / math.log(len(losses) + 1) * _BINS)
        members = [positions[bins == number] for number in np.unique(bins)]
        means = [losses[member - 1].mean() for member in members]
        axes.plot([member.mean() for member in members], means, ".-", color=f"C{row}")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="Position in the window", ylabel="Mean loss (nats)")
    axes.grid(alpha=0.3)


_WRITERS = {"json": _write_json, "csv": _write_csv, "markdown": _write_markdown, "plot": _plot}
