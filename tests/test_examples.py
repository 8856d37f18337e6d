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


def run_scripts(name, *runs):
    return [run_script(name, *map(str, arguments)) for arguments in runs]


def test_the_plain_loop_resumes_exactly(text_file, tmp_path):
    broken = text_file, "--checkpoint", tmp_path / "broken.pt", "--steps"
    whole = text_file, "--checkpoint", tmp_path / "whole.pt"
    runs = (*broken, 10), (*broken, 20), whole
    ((first, second, both),) = finish([start(run_scripts, "plain_loop.py", *runs)])
    assert first + second == both
    losses = [float(value) for value in re.findall(r"loss ([\d.]+)", both)]
    assert len(losses) == 20
    assert losses[-1] < losses[0] * 0.8


def test_the_transformers_trainer_resumes_exactly(text_file, tmp_path):
    broken = text_file, text_file, "--output", tmp_path / "broken"
    whole = text_file, text_file, "--output", tmp_path / "whole"
    runs = (*broken, "--steps", 10), (*broken, "--resume"), whole
    (outputs,) = finish([start(run_scripts, "transformers_trainer.py", *runs)])
    first, resumed, both = (float(re.search(r"validation loss: (.*)", o)[1]) for o in outputs)
    assert resumed == both < first
