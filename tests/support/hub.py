"""Pointing the Hugging Face libraries, already imported, at a stand-in for the Hub."""

import shutil
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from pathlib import Path

import datasets
import huggingface_hub
from huggingface_hub import close_session, constants
from transformers.utils import hub as transformers_hub


def point_libraries_at(address, set_attribute):
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    set_attribute(constants, "ENDPOINT", address)
    set_attribute(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    set_attribute(huggingface_hub.hf_api.api, "endpoint", address)
    if hasattr(transformers_hub, "_hf_api"):  # it keeps the address that it first saw
        set_attribute(transformers_hub, "_hf_api", None)
    set_attribute(datasets.config, "HF_ENDPOINT", address)
    set_attribute(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    # This would ask another host for figures that nothing here reads.
    set_attribute(datasets.config, "USE_PARQUET_EXPORT", False)


class LocalHub:
    """Dataset repositories on loopback. Set `handler.root` to serve another tree."""

    def __init__(self, handler, root, log):
        self.handler = type("Handler", (handler,), {"root": root, "log": log})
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


@contextmanager
def serving(handler, root, scratch, monkeypatch, models=()):
    """A Hub for this process and its children, with nothing downloaded yet but `models`."""
    server = LocalHub(handler, root, scratch / "log.txt")
    (scratch / "files").mkdir()
    for name in models:
        folder = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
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
    try:
        yield server
    finally:
        close_session()
        server.stop()
        shutil.rmtree(scratch)
