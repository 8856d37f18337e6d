"""Running every case several times, interleaved, and checking that the tokens agree."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import median

from .contenders import OURS
from .job import BenchmarkError, Corpus, Job, Outcome
from .measures import load_measure
from .measures.base import Case

CHECKOUT = Path(__file__).resolve().parent.parent


@dataclass
class Series:
    """The repeats of one case."""

    case: Case
    tokenizer: str
    outcomes: list[Outcome] = field(default_factory=list)

    @property
    def values(self) -> list[float]:
        """One for each repeat."""
        return [outcome.value for outcome in self.outcomes]

    @property
    def median(self) -> float:
        """Of the values."""
        return median(self.values)


def run_all(plan: list[Series], repeats: int, peer_python: str) -> None:
    """Fill in `plan`. A row's cases run side by side, so that a busy spell slows them alike."""
    rows: dict[tuple[str, str], list[Series]] = {}
    for series in plan:
        rows.setdefault((series.tokenizer, series.case.label), []).append(series)
    first: dict[tuple[str, Corpus], tuple[str, Outcome]] = {}
    for repeat in range(repeats):
        for row in rows.values():
            for series in reversed(row) if repeat % 2 else row:
                label, job, setting = series.case
                outcome = _run(job, sys.executable if job.contender == OURS else peer_python)
                series.outcomes.append(outcome)
                name = ", ".join(filter(None, [job.contender, setting, label, series.tokenizer]))
                unit = load_measure(job.measure).unit
                print(
                    f"[{repeat + 1}/{repeats}] {name}: {outcome.value:.1f} {unit}", file=sys.stderr
                )
                other, expected = first.setdefault((job.tokenizer, job.corpus), (name, outcome))
                if outcome.digest != expected.digest:
                    raise BenchmarkError(
                        f"The tokens differ: {outcome.tokens:,} from ({name}) are not the "
                        f"{expected.tokens:,} from ({other})."
                    )


def _run(job: Job, python: str) -> Outcome:
    is_cold = not load_measure(job.measure).reuses_output
    if is_cold:
        job = replace(job, output=f"{job.output}-cold")
    with tempfile.NamedTemporaryFile() as answer:
        worker = subprocess.run(
            [python, "-m", f"{__package__}.worker", json.dumps(asdict(job)), answer.name],
            cwd=CHECKOUT,
            # No contender should wait for the network while the clock runs.
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if worker.returncode:
            raise BenchmarkError(
                f"{worker.stdout[-4000:]}\n{job.contender} failed in the {job.measure} measure."
            )
        outcome = Outcome(**json.load(answer))
    if is_cold:
        shutil.rmtree(job.output)
    return outcome
