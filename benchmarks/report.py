"""The results as a Markdown table, and as plain values for JSON."""

import platform
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .contenders import OURS
from .measures import load_measure
from .runner import Series


def table(plan: list[Series]) -> str:
    """A row per measure and tokenizer, and a column per contender."""
    rows: dict[tuple[str, str], dict[str, list[Series]]] = {}
    for series in plan:
        row = rows.setdefault((series.case.label, series.tokenizer), {})
        row.setdefault(series.case.job.contender, []).append(series)
    peers = list(dict.fromkeys(name for row in rows.values() for name in row if name != OURS))
    lines = [["Measure", "Tokenizer", "lm-datamodules", *peers]]
    lines.append(["---"] * len(lines[0]))
    for (label, tokenizer), row in rows.items():
        measure = load_measure(row[OURS][0].case.job.measure)
        choose = max if measure.higher_is_better else min
        best = {name: choose(tried, key=lambda each: each.median) for name, tried in row.items()}
        cells = dict.fromkeys(peers, "")
        for peer in best.keys() - {OURS}:
            ratio = best[OURS].median / best[peer].median
            ratio = ratio if measure.higher_is_better else 1 / ratio
            cells[peer] = f"{_cell(best[peer])}: **{ratio:.1f}×**"
        lines.append([f"{label}, {measure.unit}", tokenizer, _cell(best[OURS]), *cells.values()])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def caption(plan: list[Series]) -> str:
    """What was measured, on what, and how to read the table."""
    job = max((series.case.job for series in plan), key=lambda job: job.corpus.megabytes)
    return (
        f"{job.corpus.megabytes:.1f} MB of text in {job.corpus.documents:,} distinct documents, "
        f"on {job.cores} cores of {_processor()}. Median (range) of {len(plan[0].outcomes)}; in "
        "bold, how many times better lm-datamodules does. All runs produced the same tokens."
    )


def as_json(plan: list[Series]) -> dict[str, Any]:
    """Every repeat of every case, with the machine and the versions."""
    return {
        "processor": _processor(),
        "platform": platform.platform(),
        "python": platform.python_version(),
        "results": [
            {
                "label": series.case.label,
                "tokenizer": series.tokenizer,
                "unit": load_measure(series.case.job.measure).unit,
                "median": series.median,
                "job": asdict(series.case.job),
                "repeats": [asdict(outcome) for outcome in series.outcomes],
            }
            for series in plan
        ],
    }


def _cell(series: Series) -> str:
    figures = f"{series.median:,.1f} ({min(series.values):,.1f}–{max(series.values):,.1f})"
    return ", ".join(filter(None, [figures, series.case.setting]))


def _processor() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return model[1] if model else platform.machine()
