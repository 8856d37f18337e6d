"""Score the same WikiText windows with lm-datamodules, the usual loop and lm-eval, in fp32.

Prints a Markdown table, after checking that all found the same loss. It needs Linux.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
from transformers import AutoTokenizer

from lm_datamodules import load_slice

from ..__main__ import _positive
from ..fork_server import CHECKOUT
from ..job import BenchmarkError
from ..report import _processor
from .comparisons import COMPARISONS
from .contenders import CONTENDERS

# The Hub name, the window and the number of windows.
_MODELS = {
    "pythia-14m": ("EleutherAI/pythia-14m", 2048, 8),
    "gpt2": ("openai-community/gpt2", 1024, 3),
}
_FIGURES = {
    "speed": "Tokens/s",
    "cpu": "CPU seconds",
    "products": "Time in matrix products, %",
    "peak": "Peak memory of the process, MB",
    "added": "Of which scoring added, MB",
}
_OURS, *_PEERS = CONTENDERS

Runs = dict[str, list[dict[str, float]]]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.scoring",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--models", nargs="+", choices=_MODELS, default=list(_MODELS), help="what to score")
    add("--windows", type=_positive, help="for each model, in place of its own number")
    add("--peers", nargs="*", choices=_PEERS, default=_PEERS, help="what to compare with")
    add("--comparison", action="store_true", help="score against a perturbed copy, with no peers")
    add("--repeats", type=_positive, default=2, help="runs of each case")
    add("--peer-python", default=sys.executable, help="the interpreter that has lm-eval")
    return parser.parse_args()


def _run(python: str, contender: str, name: str, rows: Path) -> dict[str, float]:
    answer = rows.with_name("answer.json")
    worker = subprocess.run(
        [python, "-m", f"{__package__}.worker", contender, name, rows, answer],
        cwd=CHECKOUT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if worker.returncode:
        raise BenchmarkError(f"{worker.stdout[-4000:]}\n{contender} failed on {name}.")
    return json.loads(answer.read_text())


def _compare(contenders: list[str], name: str, rows: Path, arguments: argparse.Namespace) -> Runs:
    runs: Runs = {contender: [] for contender in contenders}
    for repeat in range(arguments.repeats):
        for contender in reversed(runs) if repeat % 2 else runs:
            python = arguments.peer_python if contender == "lm-eval" else sys.executable
            runs[contender].append(run := _run(python, contender, name, rows))
            print(f"[{repeat + 1}/{arguments.repeats}] {contender}, {name}: {run}", file=sys.stderr)
            ours = runs[contenders[0]][0]["loss"]
            if not math.isclose(run["loss"], ours, rel_tol=1e-4, abs_tol=1e-4):
                raise BenchmarkError(f"{contender} found a loss of {run['loss']}, not {ours}.")
    return runs


def _lines(label: str, runs: Runs) -> Iterator[list[str]]:
    first = next(iter(runs))
    for figure, title in _FIGURES.items():
        ours, cells = median(run[figure] for run in runs[first]), []
        form = ".1f" if figure == "cpu" else ",.0f"
        for contender, repeats in runs.items():
            values = [run[figure] for run in repeats]
            cell = f"{median(values):{form}} ({min(values):{form}}–{max(values):{form}})"
            if contender != first and figure != "products":
                ratio = ours / median(values)
                cell += (
                    f": **{ratio:.2f}×**" if figure in ("speed", "cpu") else f": **{ratio:.0%}**"
                )
            cells.append(cell)
        yield [label, title, *cells]


def _main() -> None:
    arguments = _arguments()
    contenders = list(COMPARISONS) if arguments.comparison else [_OURS, *arguments.peers]
    lines = [["Model", "Measure", *contenders]]
    lines.append(["---"] * len(lines[0]))
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "rows.npy"
        for model in arguments.models:
            name, seq_len, windows = _MODELS[model]
            rows = load_slice("wikitext", AutoTokenizer.from_pretrained(name), seq_len)
            rows = rows[: arguments.windows or windows].numpy()
            np.save(path, rows)
            runs = _compare(contenders, name, path, arguments)
            lines += _lines(f"{model}, {len(rows)} × {seq_len}", runs)
    print(*(f"| {' | '.join(line)} |" for line in lines), sep="\n")
    print(
        f"\nOn {len(os.sched_getaffinity(0))} cores of {_processor()}. Median (range) of "
        f"{arguments.repeats}; in bold, the first column against that one. All runs found the "
        f"same {'difference in loss' if arguments.comparison else 'loss'}."
    )


if __name__ == "__main__":
    try:
        _main()
    except (BenchmarkError, OSError) as error:
        sys.exit(str(error))
