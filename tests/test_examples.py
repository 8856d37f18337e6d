import contextlib
import io
import re
import runpy
import sys
from pathlib import Path

from support.processes import finish, start

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_script(name, *arguments):
    sys.argv = [name, *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return output.getvalue()


def test_quickstart_learns():
    (output,) = finish([start(run_script, "quickstart.py")])
    perplexities = [float(value) for value in re.findall(r"perplexity +([\d.]+)", output)]
    assert len(perplexities) == 6
    assert perplexities[-1] < min(perplexities[0] * 0.7, 10)


def test_wikitext(hub, shared):
    (output,) = finish([start(run_script, "wikitext.py", "--quick", "--devices", "1")])
    assert 20 < float(re.search(r"test perplexity: ([\d.]+)", output)[1]) < 1000
