import importlib.util
import json
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from support import sentences
from support.dataset_api import DatasetApi
from support.hub import serving
from support.made_up import write_repositories
from support.s3 import s3, s3_endpoint  # noqa: F401

TESTS = Path(__file__).parent
SHARED = TESTS.parents[1] / "shared"
MODELS = ("openai-community/gpt2", "EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-135M")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)
# Child processes import the test modules and their helpers by name.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(TESTS), os.getenv("PYTHONPATH")]))


def pytest_addoption(parser):
    parser.addoption("--restarts", type=int, default=24, help="cases of the restart matrix to run")


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty cache and working folder for each test, and no seed left from the last one."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("LM_DATAMODULES_CACHE", str(folder))
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
    yield folder
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        os.environ.pop(name, None)


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "corpus.txt"
    path.write_text("\n".join(sentences(400)) + "\n", encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def shared():
    """Real text and the right values for it. Tests that download a model ask for it too."""
    if not SHARED.is_dir():
        pytest.skip("needs the folder of real text beside the checkout")
    return SHARED


@pytest.fixture(scope="session")
def expected(shared):
    return {path.stem: json.loads(path.read_text()) for path in shared.glob("expected/*.json")}


@pytest.fixture(scope="session")
def made_up_repositories(tmp_path_factory):
    return write_repositories(tmp_path_factory.mktemp("repositories"))


@pytest.fixture
def hub(request, tmp_path_factory, monkeypatch):
    """The Hub's datasets from loopback, none of them downloaded yet.

    The text is made up and there are no models, unless the test also takes `shared`.
    """
    if "shared" in request.fixturenames:
        shared = request.getfixturevalue("shared")
        spec = importlib.util.spec_from_file_location("local_hub", shared / "tools/local_hub.py")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        handler, root, models = module.Hub, shared / "hub", MODELS
    else:
        handler, root, models = DatasetApi, request.getfixturevalue("made_up_repositories"), ()
    with serving(handler, root, tmp_path_factory.mktemp("hub"), monkeypatch, models) as server:
        yield server
