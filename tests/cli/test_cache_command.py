import os
import subprocess
import sys
from datetime import datetime

import pytest

from lm_datamodules import BestFit, TextFilesDM
from lm_datamodules.cache import build_lock
from lm_datamodules.cli.cache import main
from lm_datamodules.errors import UserError
from lm_datamodules.reporting import format_bytes

from support import sentences, write_jsonl


@pytest.fixture
def build(cache, tmp_path):
    def store_of(name, **options):
        path = write_jsonl(tmp_path / name, [name, *sentences(30)])
        before = set(cache.glob("tokens/*/"))
        TextFilesDM(path, tokenizer="byte", seq_len=8, split=(1, 0), **options).prepare_data()
        [folder] = set(cache.glob("tokens/*/")) - before
        return folder

    return store_of


@pytest.fixture
def listing(capsys):
    def lines_by_key():
        capsys.readouterr()
        main([])
        return {line.split()[0]: line for line in capsys.readouterr().out.split("\n")[1:-3]}

    return lines_by_key


def test_the_list_has_source_tokenizer_size_and_last_use(build, listing):
    old, new = build("old\x1b[2J.jsonl"), build("new.jsonl", chunking=BestFit())
    for file in old.iterdir():
        os.utime(file, (datetime(2021, 3, 4, 5, 6).timestamp(), 1e9))
    size = format_bytes(sum(file.stat().st_size for file in old.iterdir()))
    lines = listing()
    assert list(lines) == [new.name, old.name, "plans"]
    assert lines[old.name].split()[1:5] == [size, "2021-03-04", "05:06", "byte"]
    assert r"old\x1b[2J.jsonl" in lines[old.name]
    # Listing is no use of a cache.
    assert listing() == lines


def test_only_the_chosen_are_removed(build, listing):
    gone, kept = build("a.jsonl"), build("b.jsonl", chunking=BestFit())
    main(["--remove", gone.name[:10], gone.name, "plans"])
    assert list(listing()) == [kept.name]
    assert not gone.exists()


@pytest.mark.parametrize("key", ["", "..", "../tokens", "tokens", "*", "downloads", "notes", "ab"])
def test_a_key_that_names_no_one_cache_removes_nothing(build, cache, key):
    store = build("a.jsonl")
    for name in ("downloads", "tokens/notes", f"tokens/ab{'0' * 22}", f"tokens/ab{'1' * 22}"):
        (cache / name).mkdir()
        (cache / name / "mine.txt").write_text("kept")
    before = set(cache.rglob("*"))
    with pytest.raises(UserError, match="No key|several keys"):
        main(["--remove", store.name, key])
    assert set(cache.rglob("*")) == before


def test_what_a_link_points_to_stays(build, tmp_path, listing):
    store = build("a.jsonl")
    store.symlink_to(elsewhere := store.rename(tmp_path / "elsewhere"))
    main(["--remove", store.name])
    assert not listing()
    assert (elsewhere / "manifest.json").exists()


def test_a_running_build_stays_and_an_abandoned_one_can_go(build, listing):
    store = build("a.jsonl")
    (store / "manifest.json").unlink()
    with build_lock(store):
        assert "(being built)" in listing()[store.name]
        with pytest.raises(UserError, match="is being built"):
            main(["--remove", store.name])
    assert "(unfinished)" in listing()[store.name]
    main(["--remove", store.name])
    assert not store.exists()


def test_a_cache_that_does_not_exist_is_not_made(tmp_path, capsys):
    main(["--cache_dir", str(tmp_path / "none")])
    assert "Nothing is cached" in capsys.readouterr().out
    assert not (tmp_path / "none").exists()


def test_it_does_not_import_torch(build):
    store = build("a.jsonl")
    command = [sys.executable, "-X", "importtime", "-m", "lm_datamodules", "cache"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert store.name in done.stdout
    assert "torch" not in {line.split()[-1] for line in done.stderr.splitlines()}
