"""What a server is sent, what its odd answers mean, and what is kept secret."""

import base64
import os
import re
import threading
import time
from contextlib import ExitStack
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import yaml

from lm_datamodules import TextFilesDM, TokenFilesDM
from lm_datamodules.errors import UserError
from lm_datamodules.storage import NOT_SAVED, locate

from support.commands import refusal, run, write_config
from support.proxy import Proxy
from support.s3 import KEY, SECRET

IDS = np.arange(400, dtype="<u2") % 250
OK = 200, {"ETag": '"1"', "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}, "text"
RAW = {"dtype": "uint16", "seq_len": 8, "split": (1, 0)}


@pytest.fixture
def web(tmp_path):
    with Proxy(tmp_path) as proxy:
        yield proxy


@pytest.fixture
def spy(monkeypatch):
    """A server's URL, and the path, key, region and session token of each request to it."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            signed = re.search(r"Credential=(\w+)/\d+/([^/]+)", self.headers["Authorization"])
            seen.append((self.path, *signed.groups(), self.headers["X-Amz-Security-Token"]))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.send_header("ETag", '"1"')
            self.send_header("Last-Modified", self.date_time_string())
            self.end_headers()

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", seen
        server.shutdown()


ENV_KEYS = {"ACCESS_KEY_ID": "env", "SECRET_ACCESS_KEY": "x", "SESSION_TOKEN": "ambient"}
KEYS = {"key": "given", "secret": "x"}


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ({}, {}),
        ({}, KEYS),
        (ENV_KEYS, {}),
        (ENV_KEYS | {"ENDPOINT_URL_S3": "URL/env"}, {"endpoint_url": "URL/given"}),
        (ENV_KEYS | {"ENDPOINT_URL_S3": "URL/s3", "ENDPOINT_URL": "URL/all"}, {}),
        (ENV_KEYS, KEYS | {"endpoint_url": "URL/given"}),
        (ENV_KEYS, KEYS | {"token": "own"}),
        (ENV_KEYS | {"PROFILE": "lab"}, {}),
        (ENV_KEYS, {"profile": "lab"}),
        (ENV_KEYS | {"DEFAULT_REGION": "sa-east-1"}, {}),
        ({"DEFAULT_REGION": "sa-east-1"}, {"region_name": "auto"}),
    ],
    ids=str,
)
def test_a_request_goes_where_boto3_sends_it(spy, monkeypatch, tmp_path, env, options):
    boto3, (url, seen) = pytest.importorskip("boto3"), spy
    (config := tmp_path / "config").write_text(
        "".join(
            f"[{section}]\nregion={region}\nendpoint_url={url}/{name}\n"
            f"aws_access_key_id={name}\naws_secret_access_key=x\n"
            for section, name, region in [
                ("default", "usual", "eu-west-3"),
                ("profile lab", "lab", "ap-south-1"),
            ]
        )
    )
    for name, value in (
        env | {"CONFIG_FILE": config, "SHARED_CREDENTIALS_FILE": os.devnull}
    ).items():
        monkeypatch.setenv(f"AWS_{name}", str(value).replace("URL", url))
    options = {name: value.replace("URL", url) for name, value in options.items()}
    locate("s3://bucket/a", options).size()
    names = {"key": "aws_access_key_id", "secret": "aws_secret_access_key"}
    theirs = {(names | {"token": "aws_session_token"}).get(k, k): v for k, v in options.items()}
    session = boto3.Session(profile_name=theirs.pop("profile", None))
    session.client("s3", **theirs).head_object(Bucket="bucket", Key="a")
    assert set(seen[:-1]) == {seen[-1]}


def test_a_saved_run_keeps_its_endpoint_and_no_secret(s3, capsys):
    IDS.tofile("a.bin")
    public = {"endpoint_url": s3.endpoint, "region": "auto"}
    options = public | {"key": KEY, "secret": SECRET, "headers": {"X-Pass": "dummy"}}
    arguments = {"path": s3.put("a.bin", "a.bin"), "dtype": "uint16", "seq_len": 8}
    arguments |= {"tokenizer": "byte", "storage_options": options}
    run("fit", write_config({"class_path": "TokenFilesDM", "init_args": arguments}))
    lost = dict.fromkeys(["key", "secret"], NOT_SAVED)
    saved = next(Path("lightning_logs").rglob("config.yaml")).read_text()
    assert yaml.safe_load(saved)["data"]["init_args"]["storage_options"] == public | lost
    checkpoint = next(Path("lightning_logs").rglob("*.ckpt"))
    assert b"dummy" not in saved.encode() + checkpoint.read_bytes()
    with pytest.raises(UserError, match="storage_options.*Pass it again"):
        TokenFilesDM.load_from_checkpoint(checkpoint)
    Path("again.yaml").write_text(saved)
    assert "key and secret for its endpoint" in refusal(capsys, "fit", "--config=again.yaml")
    assert TokenFilesDM("a.bin", storage_options=public).hparams.storage_options == public
    options = {"client_options": {"timeout": timedelta(minutes=1)}, "credential_provider": print}
    kept = TokenFilesDM("a.bin", storage_options=options).hparams.storage_options
    assert kept == {"client_options": {"timeout": 60}}
    assert locate(arguments["path"], kept).size() == IDS.nbytes


def test_a_bucket_that_cannot_be_listed(web, tmp_path):
    (tmp_path / "b").mkdir()
    IDS.tofile(tmp_path / "b/train.bin")
    web.set(missing=403)
    options = {"endpoint_url": web.url, "anon": True}
    expected = TokenFilesDM(tmp_path / "b/train.bin", **RAW).train_dataset[3]["input_ids"]
    for url, given in [("s3://b", options), (f"{web.url}/b", None)]:
        data = TokenFilesDM(f"{url}/train.bin", **RAW, storage_options=given)
        assert data.train_dataset[3]["input_ids"].tolist() == expected.tolist()
        with pytest.raises(UserError, match="Check the credentials"):
            TokenFilesDM(f"{url}/other.bin", **RAW, storage_options=given).setup()


def test_an_index_that_is_listed_but_forbidden_is_not_passed_over(s3):
    s3.store.put("train.bin", IDS.tobytes())
    s3.store.put("train.idx", b"index")
    forbidding = s3.behind_proxy(throttle=1, status=403, match=r"train\.idx")
    with forbidding, pytest.raises(UserError, match=r"train\.idx.*credentials"):
        TokenFilesDM(f"{s3.url}/train.bin", **RAW).setup()


@pytest.mark.parametrize(
    "target",
    ["/o/data%2Fa.txt", "/o/a%2Bb.txt?X-Amz-Signature=a%2Fb", "/o//a+b.txt", "/o/a+b.txt/?id=3"],
)
def test_a_url_is_sent_as_it_was_given(web, tmp_path, target):
    (tmp_path / "o/data").mkdir(parents=True)
    for name in ("data/a.txt", "a+b.txt"):
        (tmp_path / "o" / name).write_text("text")
    assert locate(web.url + target).stream().read() == b"text"
    assert {sent for _, sent, _ in web.log()} == {target}


@pytest.mark.parametrize("status", [403, 405, 501])
def test_a_server_that_refuses_head(web, tmp_path, status):
    web.set(throttle=1, status=status, match="HEAD")
    for name, content in {"a": b"text", "empty": b""}.items():
        (tmp_path / name).write_bytes(content)
        assert locate(f"{web.url}/{name}").size() == len(content)
    assert not locate(f"{web.url}/missing").exists()


@pytest.mark.parametrize(
    "form",
    [
        "hunter@{}",
        "{}?hunter",
        "me:hunter@hunter@{}",
        "me:hunter/hunter@{}",
        "{}?a=b'hunter",
        "{}?a=b hunter",
    ],
)
def test_a_secret_is_found_wherever_a_url_holds_it(web, form):
    url = "http://" + form.format(web.url.removeprefix("http://") + "/a.bin")
    for status in (404, 400):
        web.set(missing=status)
        for data in (TextFilesDM(url, tokenizer="byte"), TokenFilesDM(url)):
            with pytest.raises(UserError, match=f"{web.url}/a.bin") as caught:
                data.setup()
            assert "hunter" not in f"{caught.value} {data.hparams}"
    assert "hunter" not in str(UserError(f"path={url!r} is wrong."))


def test_an_object_with_no_etag_and_no_date_is_known_by_its_content(web, tmp_path):
    web.set(bare=True)
    for letter in "ab":
        (tmp_path / "a.txt").write_text(letter * 99)
        data = TextFilesDM(f"{web.url}/a.txt", tokenizer="byte", seq_len=8, split=(1, 0))
        assert letter * 4 in data.decode(data.train_dataset[1]["input_ids"])


@pytest.fixture
def serve():
    """Starts a server whose `answer(request)` gives a status, headers and a body."""

    def start(answer):
        class Handler(BaseHTTPRequestHandler):
            def reply(self):
                status, headers, body = answer(self)
                self.send_response(status)
                for name, value in {"Content-Length": len(body), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body.encode() * (self.command == "GET"))

            do_GET = do_HEAD = reply

        server = servers.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        servers.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}"

    with ExitStack() as servers:
        yield start


def test_a_conflict_is_no_written_file(s3):
    Path("a.txt").write_text("text " * 99)
    quick = {"retry_config": {"max_retries": 3, "backoff": {"init_backoff": 0.01}}}
    data = TextFilesDM("a.txt", tokenizer="byte", seq_len=8, storage_options=quick)
    with s3.behind_proxy(throttle=1, status=409, match=r"PUT .*\.bin") as proxy:
        with pytest.raises(UserError, match="409"):
            data.export(f"{s3.url}/out", format="nanogpt")
        proxy.set(throttle=1, status=409, match=r"PUT .*\.bin", times=2)
        data.export(f"{s3.url}/out", format="nanogpt")
    assert np.frombuffer(s3.store.get("out/train.bin").bytes(), "<u2")[:4].tolist() == [*b"text"]


@pytest.mark.parametrize("as_list", [False, True])
def test_a_saved_config_asks_for_a_url_with_a_query(web, tmp_path, capsys, as_list):
    (tmp_path / "a.txt").write_text("text " * 99)
    url = f"{web.url}/a.txt?v=2"
    arguments = {"path": [url] if as_list else url, "tokenizer": "byte", "seq_len": 8}
    run("fit", write_config({"class_path": "TextFilesDM", "init_args": arguments}))
    saved = next(Path("lightning_logs").rglob("config.yaml"))
    assert "v=2" not in saved.read_text()
    assert "Pass it again" in refusal(capsys, "fit", f"--config={saved}")


def test_a_query_chooses_the_data_and_its_signature_does_not(serve, cache):
    def answer(request):
        text = re.search(r"v=(\w+)", request.path)[1] * 9
        size = len(text)
        return 206, {"ETag": '"1"', "Content-Range": f"bytes 0-{size - 1}/{size}"}, text

    def start_of(*queries):
        urls = [f"{url}/a.txt?{query}" for query in queries]
        data = TextFilesDM(urls, tokenizer="byte", seq_len=8, split=(1, 0))
        return "".join(data.decode(row["input_ids"][-1:]) for row in data.train_dataset)

    url = serve(answer)
    assert [start_of("v=a"), start_of("v=b"), start_of("v=a", "v=b")] == ["a", "b", "ab"]
    for signature in ("X-Amz-Signature=hunter&X-Amz-Date=1", "se=2&sig=hunter"):
        assert locate(f"{url}/a?v=a&{signature}").identity() == locate(f"{url}/a?v=a").identity()
    assert "v=a" not in "".join(file.read_text() for file in cache.rglob("*.json"))


def test_headers_do_not_follow_a_redirect_to_another_host(serve):
    seen = []
    other = serve(lambda request: seen.append(str(request.headers)) or (200, {}, "text"))
    moves = {"/away": f"{other}/a", "/near": "/a", "/twice": "/away"}

    def answer(request):
        if "hunter" not in str(request.headers):
            return 401, {}, ""
        return (302, {"Location": moves[path]}, "") if (path := request.path) in moves else OK

    url, options = serve(answer), {"headers": {"X-Api-Key": "hunter"}}
    assert locate(f"{url}/near", options).read() == b"text"
    for name in ("away", "twice"):
        with pytest.raises(UserError, match="redirects to another host"):
            locate(f"{url}/{name}", options).size()
    assert locate(f"{url}/away", {"headers": {"Authorization": "hunter"}}).read() == b"text"
    assert seen
    assert "hunter" not in "".join(seen)


def test_what_a_server_echoes_is_not_shown(serve):
    def answer(request):
        if request.path == "/moved":
            return 302, {"Location": "/a?sig=hunter22"}, ""
        return 403, {}, f"{request.path} {request.headers['Authorization']} <Code>No</Code>"

    url = serve(answer).replace("//", "//me:hunter22@")
    for path in (f"{url}/a", f"{url}/moved", f" {url}/a?x=hunter22"):
        with pytest.raises(UserError, match=r"403 Forbidden \(No\)") as caught:
            TextFilesDM(path, tokenizer="byte").setup()
        assert "hunter" not in str(caught.value)
        assert base64.b64encode(b"me:hunter22").decode() not in str(caught.value)


def test_retry_after_is_honoured_where_the_signature_is_checked_first(serve):
    def answer(request):
        if not (request.headers["Authorization"] or "X-Amz-Signature" in request.path):
            return 403, {}, ""
        return OK if time.time() >= until else (503, {"Retry-After": "1"}, "")

    until = time.time() + 0.9
    options = KEYS | {"endpoint_url": serve(answer), "region": "auto"}
    assert locate("s3://b/a", options | {"retry_config": {"max_retries": 1}}).read() == b"text"


def test_a_forbidden_index_on_a_server_without_listing(web, tmp_path):
    IDS.tofile(tmp_path / "train.bin")
    web.set(throttle=1, status=403, match=r"train\.idx")
    with pytest.raises(UserError, match=r"train\.idx.*credentials"):
        TokenFilesDM(f"{web.url}/train.bin").setup()
    web.set(missing=403)
    with pytest.raises(UserError, match=r"dtype=.*train\.idx is there and may be read"):
        TokenFilesDM(f"{web.url}/train.bin").setup()
