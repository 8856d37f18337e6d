"""A picture of the scores: for each slice, the models side by side and the loss by position."""

import math
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError
from ..evaluation.result import PerplexityResult
from ..terminal import printable
from .perplexity_table import Scores

_FORMATS = (".png", ".svg", ".pdf")
_BINS = 24


def check_plot(file: Path) -> None:
    if file.suffix.lower() not in _FORMATS:
        raise UserError(f"--plot {file} names no format. End it in one of {', '.join(_FORMATS)}.")
    if find_spec("matplotlib") is None:
        raise UserError('--plot needs matplotlib. Run `pip install "lm-datamodules[plot]"`.')


def plot(scores: Scores, file: Path) -> None:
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
