"""A contender's fork server. Each job loads its own tokenizer."""

from dataclasses import asdict
from importlib import import_module
from typing import Any

from transformers import AutoTokenizer

from .contenders import Contender, load_contender
from .fork_server import serve
from .job import Job


def _measure(contender: Contender, fields: dict[str, Any]) -> dict[str, Any]:
    job = Job.from_json(fields)
    measure = import_module(f"{__package__}.measures.{job.measure}")
    return asdict(measure.run(contender, job, AutoTokenizer.from_pretrained(job.tokenizer_folder)))


if __name__ == "__main__":
    serve(load_contender, _measure)
