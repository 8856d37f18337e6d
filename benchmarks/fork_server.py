"""A contender's process, which imports once and then forks for each request on its input.

It measures nothing itself, so every fork starts with cold caches and no threads.
"""

import atexit
import gc
import json
import os
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

from .job import BenchmarkError

CHECKOUT = Path(__file__).resolve().parent.parent

_ANSWER = Path("answer.json")


class ForkServer:
    """The caller's end. `command` ends with the contender's name, and its program calls `serve`."""

    def __init__(
        self, command: list[str], scratch: Path, variables: Mapping[str, str], stack: ExitStack
    ) -> None:
        self.name = command[-1]
        self._log = scratch / f"{self.name}.log"
        # No contender should wait for the network while the clock runs.
        usual = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(CHECKOUT)}
        own = {key: value for key, value in os.environ.items() if "AWS_" not in key}
        with self._log.open("w") as log:
            process = subprocess.Popen(
                command,
                cwd=scratch,
                env={**own, **usual, **variables},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self._process = stack.enter_context(process)

    def answer(self) -> Any:
        """The first is the versions of the contender's packages."""
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline().strip()):
            raise BenchmarkError(f"{self._log.read_text()[-4000:]}\n{self.name} failed.")
        return json.loads(line)

    def ask(self, request: object) -> Any:
        """The answer of a new fork."""
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self.answer()


def serve(load: Callable[[str], Any], measure: Callable[[Any, Any], object]) -> None:
    """Answer each request with `measure(contender, request)`."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what a library prints goes to the log
    contender = load(sys.argv[1])
    # Or a fork's first collection would copy every page of the imports.
    gc.freeze()
    print(json.dumps({package: version(package) for package in contender.PACKAGES}), file=answers)
    for line in sys.stdin:
        _ANSWER.write_text("")
        if not (child := os.fork()):
            answers.close()
            try:
                _ANSWER.write_text(json.dumps(measure(contender, json.loads(line))))
            except BaseException:
                traceback.print_exc()
            finally:
                # Ends loader workers and frees shared memory. A full exit would wait for downloads.
                atexit._run_exitfuncs()
                os._exit(0)
        os.waitpid(child, 0)
        print(_ANSWER.read_text(), file=answers)
