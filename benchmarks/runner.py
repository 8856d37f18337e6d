"""Running every row's jobs several times, interleaved, on the contenders' servers."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median
from time import monotonic

from .contenders import PEERS
from .fork_server import ForkServer
from .job import Job, Outcome
from .measures import PREPARING
from .plan import Row
from .results import Results


class _Server(ForkServer):
    def __init__(self, contender: str, python: str, scratch: Path, stack: ExitStack) -> None:
        super().__init__([python, "-m", f"{__package__}.worker", contender], scratch, {}, stack)

    def run(self, job: Job) -> Outcome:
        return Outcome(**self.ask(asdict(job)))


@dataclass
class Runner:
    """Fills in `results`.

    Args:
        rows: What to measure.
        results: Where the outcomes go.
        scratch: The folder with the corpora and the tokenizers.
        pythons: The interpreter for each contender that is to run.
        repeats: Runs of each job. A slow job has two fewer, and at least one.
        finalists: How many of the fastest peers in the first preparing row run in the others.
    """

    rows: list[Row]
    results: Results
    scratch: Path
    pythons: dict[str, str]
    repeats: int
    finalists: int

    def run(self) -> None:
        """A row's jobs run side by side, so that a busy spell slows them alike."""
        start = monotonic()
        needed = {job.contender for job in self._jobs(0)}
        with ExitStack() as stack:
            servers = {n: _Server(n, self.pythons[n], self.scratch, stack) for n in needed}
            for server in servers.values():
                self.results.versions |= server.answer()
            for repeat in range(self.repeats):
                for job in self._jobs(repeat):
                    if self._is_due(job, repeat):
                        outcome = self._measure(job, servers[job.contender])
                        self.results.add(job, outcome)
                        print(
                            f"[{monotonic() - start:4.0f} s, round {repeat + 1}] {job.measure} "
                            f"{job.output_name} {job.variant} workers={job.num_workers}: "
                            f"{outcome.value:.3f} {outcome.note}",
                            file=sys.stderr,
                        )

    def _jobs(self, repeat: int) -> Iterator[Job]:
        for row in self.rows:
            jobs = [
                job for job in (row.ours, *(row.against or ())) if job.contender in self.pythons
            ]
            yield from reversed(jobs) if repeat % 2 else jobs

    def _is_due(self, job: Job, repeat: int) -> bool:
        if len(self.results.outcomes.get(job, ())) > repeat:
            return False
        if job.measure in PREPARING and (job.contender in PEERS or job.corpus.repeats_text):
            return repeat < max(1, self.repeats - 2) and not self._is_outrun(job)
        return True

    def _is_outrun(self, job: Job) -> bool:
        heat = next(row for row in self.rows if row.ours.measure == "prepare").against or ()
        if job.contender not in PEERS or job in heat:
            return False
        seconds = {
            peer.contender: median(outcome.value for outcome in self.results.outcomes[peer])
            for peer in heat
            if peer in self.results.outcomes
        }
        return job.contender not in sorted(seconds, key=seconds.__getitem__)[: self.finalists]

    def _measure(self, job: Job, server: _Server) -> Outcome:
        output = self.scratch / job.output_name
        if job.measure in PREPARING:
            shutil.rmtree(output, ignore_errors=True)
        elif not output.exists():
            self.results.check(job, server.run(replace(job, measure="prepare", variant="")))
        # So that no job pays for writing out another's files.
        os.sync()
        return server.run(job)
