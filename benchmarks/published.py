"""Our perplexity beside published and reference figures: `python -m benchmarks.published`.

It prints the table in docs/slices.md.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from lm_datamodules import evaluate_perplexity

GPT2, PYTHIA = "openai-community/gpt2", "EleutherAI/pythia-14m"
_LOOP = "a plain loop"


class Row(NamedTuple):
    model: str
    slice: str
    seq_len: int
    max_windows: int | None
    # None is measured by running lm-eval.
    reference: float | None
    source: str = _LOOP
    stride: int | None = None


ROWS = {
    "gpt2": Row(GPT2, "wikitext", 1024, None, 29.94, "published"),
    "gpt2-short": Row(GPT2, "wikitext", 1024, 6, 31.8759),
    "wikitext": Row(PYTHIA, "wikitext", 1024, None, 114.3029),
    "gptq": Row(PYTHIA, "gptq-wikitext2", 512, 8, 145.0633),
    "stride": Row(PYTHIA, "wikitext", 512, 8, 125.3901, stride=256),
    "llamacpp": Row(PYTHIA, "llamacpp-wikitext", 512, 8, 102.6266),
    "harness": Row(PYTHIA, "harness-wikitext", 512, 3, None, "a run of lm-eval"),
}
# These hold only for the small copies of C4 and PG-19 that the tests use, so they run on request.
TEST_COPY_ROWS = {
    "gpt2-c4": Row(GPT2, "c4", 1024, 6, 28.4643),
    "gpt2-pg19": Row(GPT2, "pg19", 1024, 6, 43.7061),
}


@cache
def _model(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def _ours(row: Row) -> float:
    [result] = evaluate_perplexity(
        _model(row.model), row.model, row.slice, row.seq_len, row.max_windows, stride=row.stride
    ).values()
    return result.word_perplexity or result.perplexity


def _lm_eval(row: Row, python: str) -> float:
    """The word perplexity that the harness's own command line gives."""
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "--tasks": "wikitext",
            "--model_args": f"pretrained={row.model},dtype=float32,max_length={row.seq_len}",
            "--device": "cpu",
            "--limit": row.max_windows,
            "--output_path": folder,
        }
        arguments = [f"{flag}={value}" for flag, value in options.items()]
        subprocess.run([python, "-m", "lm_eval", *arguments], check=True, stdout=sys.stderr)
        [report] = Path(folder).rglob("results*.json")
        return float(json.loads(report.read_text())["results"]["wikitext"]["word_perplexity,none"])


def _line(name: str, row: Row, lm_eval_python: str | None) -> str:
    settings = [f"`{row.slice}`", row.model.partition("/")[2], str(row.seq_len)]
    command = f"python -m benchmarks.published --rows {name}"
    reference, unit = row.reference, "windows"
    if reference is None:
        assert lm_eval_python
        reference, unit = _lm_eval(row, lm_eval_python), "pages, per word"
        command += " --lm-eval-python PYTHON"
    if row.stride:
        settings.append(f"stride {row.stride}")
    if row.max_windows:
        settings.append(f"{row.max_windows} {unit}")
    figures = f"{round(reference, 4)} ({row.source}) | {_ours(row):.4f}"
    return f"| {', '.join(settings)} | {figures} | `{command}` |"


def main() -> None:
    rows = ROWS | TEST_COPY_ROWS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", nargs="+", choices=rows, default=list(ROWS), help="default: WikiText's"
    )
    parser.add_argument("--lm-eval-python", help="a Python that has lm-eval installed")
    arguments = parser.parse_args()
    if "harness" in arguments.rows and not arguments.lm_eval_python:
        parser.error("the row harness needs --lm-eval-python. Pass it, or choose other --rows.")
    print("| Protocol | Published or reference | Ours | Command |\n|---|---|---|---|")
    for name in arguments.rows:
        print(_line(name, rows[name], arguments.lm_eval_python), flush=True)


if __name__ == "__main__":
    main()
