"""Every outcome so far, kept in a JSON file, and the check that all tokens agree."""

import json
import platform
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .contenders import PEERS
from .job import BenchmarkError, Corpus, Job, Outcome


@dataclass
class Results:
    """What a run has measured."""

    path: Path
    processor: str
    outcomes: dict[Job, list[Outcome]] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    # Jobs whose outcomes come from an earlier run.
    reused: set[Job] = field(default_factory=set)
    _first: dict[tuple[str, Corpus], tuple[Job, str]] = field(default_factory=dict)

    def add(self, job: Job, outcome: Outcome) -> None:
        """Check an outcome, and save it with the rest."""
        self.check(job, outcome)
        self.outcomes.setdefault(job, []).append(outcome)
        saved = {
            "processor": self.processor,
            "platform": platform.platform(),
            "python": platform.python_version(),
            "versions": self.versions,
            "results": [
                {"job": asdict(key), "reused": key in self.reused, "runs": list(map(asdict, runs))}
                for key, runs in self.outcomes.items()
            ],
        }
        self.path.write_text(json.dumps(saved, indent=1))

    def check(self, job: Job, outcome: Outcome) -> None:
        """Fail unless it made the same tokens as all others with its text and tokenizer."""
        if outcome.digest:
            key = job.tokenizer, job.corpus
            other, expected = self._first.setdefault(key, (job, outcome.digest))
            if outcome.digest != expected:
                raise BenchmarkError(
                    f"The tokens of {job.tokenizer} differ: {outcome.digest} from "
                    f"{job.output_name}, but {expected} from {other.output_name}."
                )

    def reuse(self, path: Path, corpus: Corpus, cores: int, fresh: list[str]) -> None:
        """Take the figures of every peer that is not in `fresh` from an earlier run."""
        earlier = json.loads(path.read_text())
        self.versions |= earlier["versions"]
        for entry in earlier["results"]:
            job = Job.from_json(entry["job"])
            if job.contender in PEERS and job.contender not in fresh:
                if (job.corpus, job.cores, earlier["processor"]) != (corpus, cores, self.processor):
                    raise BenchmarkError(f"{path} is of other text or cores. Leave out --reuse.")
                self.reused.add(job)
                for run in entry["runs"]:
                    self.add(job, Outcome(**run))
