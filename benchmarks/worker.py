"""A contender's server. It imports once, then forks a new process for each job on its input.

It loads no tokenizer and runs no job itself, so every fork starts with cold caches and no threads.
"""

import atexit
import gc
import json
import os
import sys
import traceback
from dataclasses import asdict
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from transformers import AutoTokenizer

from .contenders import Contender, load_contender
from .job import Job

_ANSWER = Path("answer.json")


def _measure_and_exit(contender: Contender, job: Job) -> None:
    try:
        measure = import_module(f"{__package__}.measures.{job.measure}")
        outcome = measure.run(contender, job, AutoTokenizer.from_pretrained(job.tokenizer_folder))
        _ANSWER.write_text(json.dumps(asdict(outcome)))
    except BaseException:
        traceback.print_exc()
    finally:
        # Ends loader workers and frees shared memory, without the second that a full exit takes.
        atexit._run_exitfuncs()
        os._exit(0)


def _serve(name: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what a library prints goes to the log
    contender = load_contender(name)
    # Or a fork's first collection would copy every page of the imports.
    gc.freeze()
    print(json.dumps({package: version(package) for package in contender.PACKAGES}), file=answers)
    for line in sys.stdin:
        _ANSWER.write_text("")
        if not (child := os.fork()):
            answers.close()
            _measure_and_exit(contender, Job.from_json(json.loads(line)))
        os.waitpid(child, 0)
        print(_ANSWER.read_text(), file=answers)


if __name__ == "__main__":
    _serve(sys.argv[1])
