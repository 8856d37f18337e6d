"""Each earlier release, from git history, writes caches, checkpoints and configs for this code.

A local file's key holds its path and its time of change, so no stored fixture could do this.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import release
from support.dataset_api import DatasetApi
from support.hub import serving

ROOT = Path(__file__).parents[1]
CASES = [(commit, name) for commit, cases in release.cases(".").items() for name in cases]
CLI_CASES = [(commit, name) for commit, name in CASES if name in release.THROUGH_THE_CLI[commit]]


def each(cases):
    return pytest.mark.parametrize(("written", "name"), cases, indirect=["written"], scope="module")


def case_of(folder, name):
    return next(cases[name] for cases in release.cases(folder).values() if name in cases)


def git(*arguments):
    return subprocess.run(["git", "-C", ROOT, *arguments], capture_output=True)


def tokens_in(cache):
    files = (cache / "tokens").rglob("*")
    return {path: path.stat().st_mtime_ns for path in files if path.is_file()}


@pytest.fixture(scope="module")
def written(request, tmp_path_factory, made_up_repositories):
    commit = request.param
    if not shutil.which("git") or git("cat-file", "-e", commit).returncode:
        pytest.skip("needs the release's commit in git history")
    folder, scratch = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("hub")
    git("archive", f"--output={folder}/src.zip", commit, "src").check_returncode()
    shutil.unpack_archive(folder / "src.zip", folder)
    with (
        pytest.MonkeyPatch.context() as patch,
        serving(DatasetApi, made_up_repositories, scratch, patch),
    ):
        patch.setenv("PYTHONPATH", str(folder / "src"), prepend=os.pathsep)
        patch.setenv("LM_DATAMODULES_CACHE", str(folder / "cache"))
        code = "from support import release; release.run_as_the_release()"
        command = [sys.executable, "-c", code, folder, commit]
        subprocess.run(command, cwd=folder, check=True, timeout=600)
    return folder


@pytest.fixture
def rows(written, cache, hub, name):
    """What the release served. The test gets a copy of its cache, and may add no tokens to it."""
    shutil.copytree(written / "cache", cache, dirs_exist_ok=True)
    before = tokens_in(cache)
    assert before
    found = json.loads((written / "rows.json").read_text())[name]
    assert len(set(found["resumed"])) == release.LAST_STEP - release.SAVED_AT
    yield found
    assert tokens_in(cache) == before
    assert hub.downloads() == []


@each(CASES)
def test_a_run_resumes_to_the_same_rows(written, rows, name):
    data = release.build(case_of(written, name))
    assert release.resumed_rows(data, written / f"{name}.ckpt") == rows["resumed"]
    assert release.held_out_rows(data) == rows["held_out"]


@each(CASES)
def test_load_from_checkpoint(written, rows, name):
    case, checkpoint = case_of(written, name), written / f"{name}.ckpt"
    # A checkpoint holds no DataModules.
    given = {"sources": release.build(case["init_args"]["sources"])} if "mixture" in name else {}
    given |= {"transform": release.shouted} if name == "transformed" else {}
    data = type(release.build(case)).load_from_checkpoint(checkpoint, weights_only=True, **given)
    assert release.resumed_rows(data, checkpoint) == rows["resumed"]


@each(CLI_CASES)
def test_a_saved_config_resumes_to_the_same_rows(written, rows, name):
    assert release.resumed_rows_of_cli(written / name) == rows["cli"]
    assert len(rows["cli"]) == len(rows["resumed"])


@each(CLI_CASES)
def test_load_from_a_checkpoint_of_the_cli(written, rows, name):
    cls, checkpoint = type(release.build(case_of(written, name))), written / name
    data = cls.load_from_checkpoint(checkpoint / "saved.ckpt", weights_only=True)
    assert release.resumed_rows(data, checkpoint / "saved.ckpt") == rows["cli"]


@each([(release.SECOND, "named_splits")])
def test_the_old_defaults_hold_for_that_run_and_no_other(written, rows, name):
    case = case_of(written, name)
    trainer = release.fit(release.build(case), release.SAVED_AT + 2, written / f"{name}.ckpt")
    trainer.save_checkpoint("later.ckpt")
    assert release.resumed_rows(release.build(case), "later.ckpt") == rows["resumed"][2:]
