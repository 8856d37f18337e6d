"""A real S3 server on loopback: SeaweedFS, whose `weed` must be on the PATH.

The `s3` fixture gives each test an empty prefix, and sets the AWS variables, which child processes
inherit:

    def test_it(s3, tmp_path):
        data.export(f"{s3.url}/export")             # s3.url is like s3://tokens/3f2a9c
        url = s3.put(tmp_path / "shards", "copy")   # a file or a folder, at {s3.url}/copy
        with s3.behind_proxy(delay=0.03, drop=0.05) as proxy:
            ...                                     # AWS_ENDPOINT_URL is the proxy's in here
            proxy.counts()["requests"]

`s3.store` is an obstore store at `s3.url` that never goes through a proxy.
The server allows unsigned reads.
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
import uuid
from pathlib import Path

import pytest
from obstore.exceptions import BaseError
from obstore.store import S3Store

from .proxy import Proxy

BUCKET, KEY, SECRET = "tokens", "dummy-access-key", "dummy-secret-key"
LISTENERS = ("master", "volume", "filer", "s3")
IDENTITIES = [
    {
        "name": "tests",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    },
    # For the proxy's `ignore_range`, which cannot keep a request's signature.
    {"name": "anonymous", "actions": ["Read"]},
]


def variables(endpoint):
    """With these, and no other AWS variable, a client reaches `endpoint` and nothing else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def store_at(url, endpoint):
    return S3Store.from_url(
        url,
        endpoint=endpoint,
        access_key_id=KEY,
        secret_access_key=SECRET,
        region="us-east-1",
        client_options={"allow_http": True},
    )


@contextlib.contextmanager
def seaweedfs(folder):
    """Serves the objects kept in `folder`, and yields the endpoint once `BUCKET` takes writes."""
    options = [f"{name}.{port}" for name in LISTENERS for port in ("port", "port.grpc")]
    ports = dict(zip(options, _free_ports(len(options)), strict=True))
    endpoint, log = f"http://127.0.0.1:{ports['s3.port']}", Path(folder, "weed.log")
    command = [
        # So that a test run that is killed leaves no server behind.
        *(("setpriv", "--pdeathsig=KILL") if shutil.which("setpriv") else ()),
        *("weed", "-logtostderr", "server", "-s3", "-dir=.", "-master.telemetry=false"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"),
        *("-master.peers=none", "-master.volumeSizeLimitMB=4096", "-volume.max=32"),
        *("-volume.minFreeSpace=0", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        "-s3.config=identities.json",
        *(f"-{option}={port}" for option, port in ports.items()),
    ]
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    Path(folder, "identities.json").write_text(json.dumps({"identities": IDENTITIES}))
    with log.open("wb") as output:
        server = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + 90
        while not _takes_writes(endpoint, ports["s3.port"]):
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.1)
        yield endpoint
    finally:
        server.kill()
        server.wait()


def _free_ports(count):
    with contextlib.ExitStack() as held:
        bound = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in bound]


def _takes_writes(endpoint, port):
    try:
        socket.create_connection(("127.0.0.1", port)).close()
        # The first write makes the bucket.
        store_at(f"s3://{BUCKET}", endpoint).put("ready", b"ready")
    except (OSError, BaseError):
        return False
    return True


class Prefix:
    def __init__(self, endpoint, monkeypatch):
        self.endpoint, self._monkeypatch = endpoint, monkeypatch
        self.url = f"s3://{BUCKET}/{uuid.uuid4().hex[:12]}"
        self.store = store_at(self.url, endpoint)

    def put(self, path, name):
        """Uploads a file or a folder, over whatever is there, and returns its URL."""
        path = Path(path)
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            self.store.put(Path(name, file.relative_to(path)).as_posix(), file)
        return f"{self.url}/{name}"

    @contextlib.contextmanager
    def behind_proxy(self, **faults):
        with Proxy(self.endpoint, **faults) as proxy, self._monkeypatch.context() as patch:
            patch.setenv("AWS_ENDPOINT_URL", proxy.url)
            yield proxy


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    if not shutil.which("weed"):
        stop = pytest.fail if os.getenv("CI") else pytest.skip
        stop("needs `weed` on the PATH: install conda-forge's seaweedfs")
    with seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as endpoint:
        yield endpoint


@pytest.fixture
def s3(s3_endpoint, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in variables(s3_endpoint).items():
        monkeypatch.setenv(name, value)
    return Prefix(s3_endpoint, monkeypatch)
