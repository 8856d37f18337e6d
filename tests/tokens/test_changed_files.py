"""Nothing in the cache is used once it is damaged, and what is unchanged is not read again."""

import os
import shutil
from pathlib import Path

import pytest

from lm_datamodules import BestFit, TextFilesDM, TokenFilesDM
from lm_datamodules.errors import UserError
from lm_datamodules.tokens import checks
from lm_datamodules.tokens.manifest import ShardRecord

from support import sentences, write_jsonl
from support.commands import refusal, run


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", sentences(200))


def data_of(path, **options):
    return TextFilesDM(
        path, tokenizer="char", seq_len=128, chunking=BestFit(), split=(1, 0), **options
    )


def rows(data):
    return [(ids := row["input_ids"].tolist(), data.decode(ids)) for row in data.train_dataset]


def edit(file, change):
    """With its size and date as they were."""
    before, content = file.stat(), file.read_bytes()
    changed = change(content)
    assert len(changed) == len(content)
    assert changed != content
    file.write_bytes(changed)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def in_the_middle(content):
    return content[: (at := len(content) // 2)] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize(
    ("pattern", "change"),
    [
        ("tokens/*/*.bin", in_the_middle),
        ("tokens/*/manifest.json", lambda content: content.replace(b'"|u1"', b'"|i1"')),
        ("plans/*.bin", lambda content: content[:-512] + bytes(512)),
        ("plans/*.bin", in_the_middle),
        ("alphabets/*.json", lambda content: content.replace(b"012", b"021")),
        ("contents/*.json", lambda content: content.replace(b'"format": 1', b'"format": 3')),
    ],
)
def test_damage_is_named_by_verify_and_never_trained_on(corpus, cache, capsys, pattern, change):
    expected = rows(data_of(corpus))
    edit(min(cache.glob(pattern)), change)
    assert "1 file failed" in refusal(capsys, "verify")
    assert rows(data_of(corpus)) == expected
    run("verify")


def test_a_file_is_read_only_when_it_has_changed(corpus, cache, monkeypatch):
    read, matches = [], ShardRecord._matches
    monkeypatch.setattr(ShardRecord, "_matches", lambda *a: read.append(1) or matches(*a))
    expected = rows(data_of(corpus))
    for is_touched, reads in ((False, 0), (True, 1), (False, 1)):
        if is_touched:
            next(cache.glob("tokens/*/*.bin")).touch()
        checks._found.clear()
        assert (rows(data_of(corpus)), len(read)) == (expected, reads)


def test_a_copy_that_cannot_be_written_to_is_checked(corpus, cache, tmp_path, monkeypatch):
    expected, copy = rows(data_of(corpus)), tmp_path / "copy"
    shutil.copytree(cache, copy)

    def unless_in_the_copy(function):
        def guarded(path, *arguments, **options):
            if Path(path).is_relative_to(copy):
                raise PermissionError(13, "Permission denied")
            return function(path, *arguments, **options)

        return guarded

    shutil.rmtree(copy / "checked")
    monkeypatch.setattr(Path, "mkdir", unless_in_the_copy(Path.mkdir))
    before = sorted(copy.rglob("*"))
    assert rows(data_of(corpus, cache_dir=copy)) == expected
    # The user's own cache has the note, so the next process does not read the shard again.
    checks._found.clear()
    monkeypatch.setattr(ShardRecord, "_matches", lambda *_: pytest.fail("read again"))
    assert rows(data_of(corpus, cache_dir=copy)) == expected
    assert sorted(copy.rglob("*")) == before


def test_a_changed_export_is_refused(corpus):
    data_of(corpus).export("out")
    assert rows(TokenFilesDM("out")) == rows(data_of(corpus))
    edit(next(Path("out").rglob("*.tokens")), in_the_middle)
    with pytest.raises(UserError, match="000000.tokens is missing or damaged"):
        TokenFilesDM("out").setup()
