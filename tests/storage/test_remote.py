"""Objects at URLs, on a real S3 server and over plain HTTP."""

import multiprocessing
import os
import pickle
import sys
import traceback

import numpy as np
import pytest

from lm_datamodules.errors import UserError
from lm_datamodules.storage import Region, locate

from support.proxy import Proxy
from support.s3 import KEY, SECRET

IDS = np.arange(300_000, dtype="<u4")
CONTENT = IDS.tobytes()
QUICK = {"retry_config": {"max_retries": 2, "backoff": {"init_backoff": 0.01}}}


@pytest.fixture
def web(tmp_path):
    (tmp_path / "ids.bin").write_bytes(CONTENT)
    with Proxy(tmp_path) as proxy:
        yield proxy


def ids_at(file):
    return Region(file, "<u4", len(IDS)).view()


def write(file, content, **options):
    with file.write(**options) as draft:
        draft.write(content)


@pytest.mark.parametrize("server", ["s3", "web"])
def test_reads_are_those_of_a_local_file(server, request, tmp_path):
    url = request.getfixturevalue(server).url
    for name, content in {"a b%20é.bin": CONTENT, "empty": b""}.items():
        write(local := locate(tmp_path / name), content)
        if server == "s3":
            write(locate(url) / name, content)
        address = f"{url}/{name.replace('%', '%25') if server == 'web' else name}"
        for span in [(0, -1), (5, -1), (0, 9), (7, 0), (len(content), 4), (10**7, -1), (9, 10**7)]:
            assert locate(address, QUICK).read(*span) == local.read(*span)
        with locate(address).stream() as stream:
            assert stream.read(3) + stream.read() == content
            stream.seek(100)
            assert stream.read(70_000) == content[100:70_100]
    assert not (locate(url) / "missing").exists()
    with pytest.raises(FileNotFoundError, match="missing"):
        (locate(url) / "missing").read()


def test_a_folder_is_listed_once(s3):
    for name in ("a", "deep/b", "deep/er/c"):
        s3.store.put(f"folder/{name}", name.encode())
    s3.store.put("folder2", b"beside it")
    with s3.behind_proxy() as proxy:
        folder = locate(f"{s3.url}/folder/")
        files = folder.walk()
        assert [(file.name, file.size()) for file in files] == [("a", 1), ("b", 6), ("c", 9)]
        assert len({str(file.identity()) for file in files}) == 3
        assert proxy.counts()["requests"] == 1
        assert files[1].read() == b"deep/b"
        assert folder.names() == ["a", "deep"]
        assert folder.exists()
        proxy.set(cut=1, times=2)
        assert folder.walk() == files
        proxy.set(cut=1, times=1)
        with pytest.raises(FileNotFoundError):
            (folder / "missing").read()


@pytest.mark.parametrize("size", [10, 2**24 + 1])
def test_a_write_is_whole_and_may_be_create_only(s3, size):
    file, content = locate(s3.url) / "file", os.urandom(size)
    with pytest.raises(TypeError):
        write(file, "not bytes")
    assert not file.exists()
    write(file, content, overwrite=False)
    with pytest.raises(FileExistsError):
        write(file, bytes(size), overwrite=False)
    assert file.read() == content
    write(file, content[::-1])
    assert file.read() == content[::-1]
    assert locate(s3.url).names() == ["file"]


def test_a_large_file_is_sent_once_and_never_copied(s3):
    """S3 copies at most 5 GiB."""
    content = os.urandom(2**24 + 1)
    with s3.behind_proxy(throttle=1, match="partNumber=2", times=2) as proxy:
        write(locate(s3.url) / "file", content, overwrite=False)
        sent = [target.partition("?") for method, target, _ in proxy.log() if method == "PUT"]
    assert [path.rpartition("/")[2] for path, *_ in sent] == ["file"] * (3 + 2)
    assert s3.store.get("file").bytes() == content


def test_neighbours_share_a_request(web):
    ids = ids_at(locate(f"{web.url}/ids.bin"))
    spans = [slice(50, 60), slice(0, 10), slice(10, 21), slice(20, 30)]
    assert np.concatenate([ids[s] for s in spans]).tolist() == [i for s in spans for i in IDS[s]]
    assert sorted(asked for *_, asked in web.log()) == ["bytes=0-119", "bytes=200-239"]


@pytest.mark.parametrize("fault", ["drop", "throttle", "cut", "stall"])
def test_a_passing_fault_goes_unseen(web, fault):
    web.set(**{fault: 1}, times=2 - (fault == "stall"))
    # A straggler is asked for again without waiting for it to fail.
    options = {"retry_config": {"max_retries": 0}} if fault == "stall" else QUICK
    assert np.array_equal(ids_at(locate(f"{web.url}/ids.bin", options))[5:5000], IDS[5:5000])
    assert web.counts()[fault]


@pytest.mark.parametrize("fault", ["drop", "throttle", "cut", "ignore_range", "stall"])
def test_a_lasting_fault_names_the_url_and_no_secret(web, fault):
    web.set(**{fault: 1})
    url = web.url.replace("//", "//me:hunter22@") + "/ids.bin?sig=hunter33"
    file = locate(url, QUICK | {"client_options": {"read_timeout": "100ms"}})
    with pytest.raises(UserError, match=f"{web.url}/ids.bin") as caught:
        np.asarray(ids_at(file)[5:5000])
    assert ("honour Range" in str(caught.value)) == (fault == "ignore_range")
    shown = [*traceback.format_exception(caught.value), str(file), repr(file)]
    assert "hunter" not in "".join(shown)
    assert web.log()[0][1] == "/ids.bin?sig=hunter33"


def test_a_replaced_object_is_refused(s3):
    for name in "ab":
        s3.store.put(name, CONTENT)
    folder = locate(s3.url)
    assert ids_at(folder / "a")[7] == 7
    s3.store.put("a", CONTENT[::-1])
    with pytest.raises(UserError, match="/a was replaced"):
        ids_at(pickle.loads(pickle.dumps(folder / "a")))[7]
    folder.access.opened -= 60
    with pytest.raises(UserError, match="/b was replaced"):
        ids_at(folder / "b")[7]


def test_a_short_object_is_refused(s3):
    s3.store.put("a", CONTENT[:100])
    with pytest.raises(UserError, match="cut short"):
        np.asarray(ids_at(locate(s3.url) / "a")[20:30])


def read_in_children(file, generations):
    assert ids_at(file)[9] == 9
    if generations:
        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=read_in_children, args=(file, generations - 1))
        child.start()
        child.join(60)
        child.kill()
        assert child.exitcode == 0
    write(mine := file.with_name(f"by {generations}"), b"written")
    assert mine.read() == b"written"
    assert file.name in file.parent.names()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_children_of_a_process_that_has_read_can_read(s3):
    s3.store.put("ids", CONTENT)
    read_in_children(locate(s3.url) / "ids", 2)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply_async((locate(s3.url) / "ids").read, (4, 4)).get(60) == CONTENT[4:8]


def test_credentials_come_from_options_or_a_profile(s3, monkeypatch, tmp_path):
    pytest.importorskip("boto3")
    with pytest.raises(UserError, match="Check the credentials") as caught:
        write(locate(s3.url, {"key": KEY, "secret": "wrong-secret"}) / "a", b"a")
    assert "wrong-secret" not in str(caught.value)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    write(locate(s3.url, {"key": KEY, "secret": SECRET, "endpoint_url": s3.endpoint}) / "a", b"a")
    (tmp_path / "keys").write_text(
        f"[lab]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}"
    )
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    write(locate(s3.url) / "b", b"b")
    assert locate(s3.url).names() == ["a", "b"]
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(UserError, match=r"lm-datamodules\[aws\]"):
        locate(s3.url, {"profile": "lab"}).names()


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("hf://datasets/lab/ids@v1/a.bin", "datasets/lab/ids/resolve/v1/a.bin"),
        ("hf://lab/ids/a.bin", "lab/ids/resolve/main/a.bin"),
        ("gs://ids/a.bin", "ids/a.bin"),
        ("az://ids/a.bin", "ids/a.bin"),
    ],
)
def test_other_stores_ask_for_the_right_range(web, tmp_path, url, path):
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_bytes(CONTENT)
    options = {
        "hf": {"endpoint": web.url, "token": "dummy"},
        "gs": {"base_url": web.url, "anon": True},
        "az": {"endpoint": web.url, "account_name": "lab", "account_key": "ZHVtbXk="},
    }
    assert locate(url, options[url[:2]] | QUICK).read(8, 8) == CONTENT[8:16]


def test_what_cannot_be_done_is_said(web):
    with pytest.raises(OSError, match="cannot be listed"):
        locate(web.url).names()
    with pytest.raises(UserError, match="ftp:// is not supported"):
        locate("ftp://127.0.0.1/a")
