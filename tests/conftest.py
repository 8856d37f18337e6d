import importlib.util
import json
import os
import shutil
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from support import sentences
from support.hub import point_libraries_at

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


class LocalHub:
    """Dataset repositories on loopback. Set `handler.root` to serve another tree."""

    def __init__(self, shared, log):
        spec = importlib.util.spec_from_file_location("local_hub", shared / "tools/local_hub.py")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        self.handler = module.Hub
        self.handler.root, self.handler.log = shared / "hub", log
        log.touch()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), self.handler)
        self.address = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def downloads(self):
        """The data files that were read, in order."""
        return [name for name in self.handler.log.read_text().split() if "README" not in name]

    def stop(self):
        self._server.shutdown()
        self._server.server_close()


@pytest.fixture
def hub(shared, tmp_path_factory, monkeypatch):
    """The Hub's datasets from loopback, none of them downloaded yet. Models stay cached."""
    import datasets
    from huggingface_hub import close_session, constants

    scratch = tmp_path_factory.mktemp("hub")
    server = LocalHub(shared, scratch / "log.txt")
    models = Path(constants.HF_HUB_CACHE)
    (scratch / "files").mkdir()
    for name in MODELS:
        folder = models / f"models--{name.replace('/', '--')}"
        folder.mkdir(parents=True, exist_ok=True)
        (scratch / "files" / folder.name).symlink_to(folder)
    point_libraries_at(server.address, monkeypatch.setattr)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(scratch / "files"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", scratch / "datasets")
    environment = {
        "HF_ENDPOINT": server.address,
        "HF_HUB_CACHE": scratch / "files",
        "HF_DATASETS_CACHE": scratch / "datasets",
        "HF_UPDATE_DOWNLOAD_COUNTS": 0,
        "HF_HUB_DISABLE_TELEMETRY": 1,
        "http_proxy": server.address,
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    # The shared HTTP client reads the proxy setting once.
    close_session()
    yield server
    close_session()
    server.stop()
    shutil.rmtree(scratch)
