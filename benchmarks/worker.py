"""One measurement in a fresh process. Besides its contender, it needs NumPy and Transformers."""

import hashlib
import json
import sys
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from transformers import AutoTokenizer

from .contenders import load_contender
from .job import Corpus, Job, Outcome
from .measures import load_measure


def _measure(job: Job) -> Outcome:
    contender = load_contender(job.contender)
    tokenizer = AutoTokenizer.from_pretrained(job.tokenizer)
    value, prepared = load_measure(job.measure).run(contender, job, tokenizer)
    count, digest = 0, hashlib.sha256()
    for ids in contender.tokens(prepared):
        count += len(ids)
        digest.update(ids.astype("<u4").tobytes())
    versions = {package: version(package) for package in contender.PACKAGES}
    return Outcome(value, count, digest.hexdigest(), versions)


if __name__ == "__main__":
    fields = json.loads(sys.argv[1])
    outcome = _measure(Job(**fields | {"corpus": Corpus(**fields["corpus"])}))
    Path(sys.argv[2]).write_text(json.dumps(asdict(outcome)))
