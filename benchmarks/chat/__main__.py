"""Prepare the same conversations with lm-datamodules and with TRL, on the same cores.

Prints a Markdown table for each measure. It needs Linux, and installs TRL in the peers' venv.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from ..__main__ import _positive
from ..fork_server import CHECKOUT
from ..job import BenchmarkError
from ..peers import peer_python
from ..report import _processor
from .conversations import read_words, write_conversations

_MEASURES = ("speed", "memory", "length", "fill")
_IGNORED = -100
_TURNS = (4, 20, 100, 500)
_LONGEST = 2**16  # tokens, so that 500 turns are not cut

Table = Iterator[list[str]]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.chat",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--text", type=Path, nargs="+", required=True, help="files or folders to take words from")
    add("--conversations", type=_positive, default=100_000, help="how many to make")
    add("--trl-conversations", type=_positive, help="time TRL on only the first so many")
    add("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="with its template")
    add("--seq-len", type=_positive, default=4096, help="the length of a row")
    add("--measures", nargs="+", choices=_MEASURES, default=_MEASURES, help="what to measure")
    add("--peer-python", help="an interpreter that has TRL, in place of the peers' venv")
    work = Path(tempfile.gettempdir()) / "lm-datamodules-benchmarks"
    add("--work", type=Path, default=work, help="holds the peers' venv")
    return parser.parse_args()


class _Benchmark:
    """Each measure is a method that yields the lines of its table."""

    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.arguments, self.scratch, self.count = arguments, scratch, arguments.conversations
        self.words = read_words(arguments.text)
        self.tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)
        self.tokenizer.save_pretrained(scratch / "tokenizer")
        self.versions: dict[str, str] = {}

    def speed(self) -> Table:
        """Both contenders' times, once their rows are seen to agree."""
        part = self.arguments.trl_conversations or self.count
        (ours,) = self._run("ours", "time", [self._file(self.count)])
        (theirs,) = self._run("trl", "time", [self._file(part)])
        self._check_same(ours["sample"], theirs["sample"])
        yield ["Preparing", "Conversations", "Wall, s", "CPU, s", "A second", "A CPU second"]
        for name, count, run in ("lm-datamodules", self.count, ours), ("TRL", part, theirs):
            if run["rows"] != count:
                raise BenchmarkError(f"{name} made {run['rows']} rows of {count} conversations.")
            times = run["wall"], run["cpu"]
            rates = (f"{count / seconds:,.0f}" for seconds in times)
            yield [name, f"{count:,}", *(f"{seconds:.1f}" for seconds in times), *rates]

    def memory(self) -> Table:
        """Our peak above the imports, and at ten times the conversations."""
        counts = self.count, self.count * 10
        files = [self._file(count) for count in counts]
        yield ["Conversations", "File, MB", "Extra memory, MB"]
        for count, file, run in zip(counts, files, self._run("ours", "memory", files), strict=True):
            yield [f"{count:,}", f"{file.stat().st_size / 1e6:,.0f}", f"{run['megabytes']:,.0f}"]

    def length(self) -> Table:
        """The same number of turns in ever longer conversations, so linear time is level."""
        counts = {turns: max(self.count // turns, 1) for turns in _TURNS}
        files = [self._file(count, turns) for turns, count in counts.items()]
        runs = self._run("ours", "time", files, _LONGEST)
        yield ["Turns in each", "Conversations", "Wall, s", "CPU, s"]
        for (turns, count), run in zip(counts.items(), runs, strict=True):
            yield [str(turns), f"{count:,}", f"{run['wall']:.1f}", f"{run['cpu']:.1f}"]

    def fill(self) -> Table:
        """The share of `BestFit`'s positions that are not padding."""
        (run,) = self._run("ours", "fill", [self._file(self.count)])
        seq_len, rows, tokens = self.arguments.seq_len, run["rows"], run["tokens"]
        yield ["`BestFit`'s row length", "Rows", "Tokens", "Full"]
        yield [f"{seq_len:,}", f"{rows:,}", f"{tokens:,}", f"{tokens / rows / seq_len:.2%}"]

    def _file(self, count: int, turns: int = 0) -> Path:
        path = self.scratch / f"{count}-{turns}.jsonl"
        return path if path.exists() else write_conversations(self.words, path, count, turns)

    def _run(self, name: str, measure: str, files: list[Path], seq_len: int = 0) -> list[Any]:
        python, answer = sys.executable, self.scratch / "answer.jsonl"
        if name == "trl":
            peers = self.arguments.work.resolve() / "peers"
            python = self.arguments.peer_python or peer_python(peers)
        job = {"measure": measure, "seq_len": seq_len or self.arguments.seq_len}
        jobs = json.dumps([job | {"path": str(file)} for file in files])
        answer.write_text("")
        worker = subprocess.run(
            [python, "-m", f"{__package__}.worker", name, jobs, answer],
            cwd=CHECKOUT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if worker.returncode:
            raise BenchmarkError(f"{worker.stdout[-4000:]}\n{name} failed to measure {measure}.")
        runs = [json.loads(line) for line in answer.read_text().splitlines()]
        self.versions |= runs[0]["versions"]
        return runs

    def _check_same(self, ours: list[Any], theirs: list[Any]) -> None:
        """TRL also trains the white space after an end-of-turn token, which no model produces."""
        special = set(self.tokenizer.added_tokens_decoder)
        for number, (row, (ids, labels)) in enumerate(zip(ours, theirs, strict=False), 1):
            for at in range(1, len(ids)):
                if labels[at - 1] in special and self.tokenizer.decode(ids[at]).isspace():
                    labels[at] = _IGNORED
            if row != [ids, labels]:
                raise BenchmarkError(f"Conversation {number} is {row}, and {[ids, labels]} in TRL.")


def _main() -> None:
    arguments = _arguments()
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = _Benchmark(arguments, Path(scratch))
        for measure in arguments.measures:
            header, *lines = getattr(benchmark, measure)()
            table = header, ["---"] * len(header), *lines
            print(*(f"| {' | '.join(line)} |" for line in table), "", sep="\n", flush=True)
    versions = ", ".join(f"{name} {number}" for name, number in sorted(benchmark.versions.items()))
    print(f"On {len(os.sched_getaffinity(0))} cores of {_processor()}. Versions: {versions}.")


if __name__ == "__main__":
    try:
        _main()
    except (BenchmarkError, OSError) as error:
        sys.exit(str(error))
