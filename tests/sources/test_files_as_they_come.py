"""Quotes, joined files, archives and odd names give the right documents, or say why not."""

import bz2
import gzip
import io
import json
import lzma
import os
import tarfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lm_datamodules import Packed, PromptDM, TextFilesDM
from lm_datamodules.errors import MissingFileError, UserError
from lm_datamodules.reporting import progress_bar
from lm_datamodules.sources import columns, formats
from lm_datamodules.sources.text_file import zstd

from support import stream_of

TEXTS = ["One thing.", "Another, café."]
LINES = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in TEXTS).encode()
SPEECH = 'id\ttext\n1\t"It was late.\n2\tNobody came.\n3\tWe left."\n'
SPOKEN = ['"It was late.', "Nobody came.", 'We left."']


def write(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def documents(path, **options):
    chunking = Packed(keep_tail=True)
    data = TextFilesDM(path, tokenizer="byte", chunking=chunking, split=(1, 0), **options)
    return bytes(id_ % 256 for id_ in stream_of(data)).decode().split("\0")[:-1]


def as_tar(members):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            (entry := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return out.getvalue()


def as_zip(members):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()


def as_table(suffix, **fields):
    table, out = pa.table(fields), io.BytesIO()
    if suffix == "parquet":
        pq.write_table(table, out, write_statistics=False)
    else:
        with pa.ipc.new_file(out, table.schema) as writer:
            writer.write_table(table)
    return out.getvalue()


def with_long_window(content):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 20})
    frame = bytearray(compressor.compress(content) + compressor.flush())
    frame[5] = (31 - 10) << 3  # the window's size, which takes 2 GiB to write for real
    return bytes(frame)


@pytest.mark.parametrize(("name", "mark"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_quotes_that_would_join_rows(name, mark):
    write(name, content := SPEECH.replace("\t", mark))
    with pytest.raises(UserError, match="line 2: .* line 4.*quoting=False"):
        documents(name)
    assert documents(name, quoting=False) == SPOKEN
    assert documents(name, quoting=True) == [content.split('"')[1]]


def test_quotes_in_one_row():
    with pytest.raises(UserError, match="line 2: .*quoting=False"):
        documents(write("a.tsv", 'id\ttext\n1\t"Hello," she said.\n'))
    assert documents("a.tsv", quoting=False) == ['"Hello," she said.']
    assert documents(write("b.tsv", 'id\ttext\n1\t"Hi."\n2\t"a ""b"""\n')) == ["Hi.", 'a "b"']
    with pytest.raises(UserError, match="line 2: .*quoting=True.*quoting=False"):
        documents(write("c.tsv", 'id\ttext\n1\t"Hi."\n'))
    assert documents("c.tsv", quoting=True) == ["Hi."]
    with pytest.raises(UserError, match="quoting='false'"):
        documents("c.tsv", quoting="false")


def test_prompts_take_quoting():
    options = {"prompt_column": "id", "target_column": "text", "tokenizer": "byte"}
    with pytest.raises(UserError, match="quoting=False"):
        PromptDM(write("a.tsv", SPEECH), **options).predict_dataloader()
    (batch,) = PromptDM("a.tsv", quoting=False, batch_size=4, **options).predict_dataloader()
    assert batch["targets"] == SPOKEN


@pytest.mark.parametrize(
    "second", ["id,text\n2,b\n", '\ufeff"id","text"\r\n2,b\r\n', "Text,ID\nb,2\n"]
)
def test_joined_csv_files(second, caplog):
    assert documents(write("a.csv", "id,text\n1,text\n" + second)) == ["text", "b"]
    assert "repeat its header, as line 3" in caplog.text


OWT = lzma.compress(as_tar({f"0{n}-ab.txt": text.encode() for n, text in enumerate(TEXTS)}))
PACKED = {
    **dict.fromkeys(["a.jl", "a.jsonlines", "a.jsonl.1"], LINES),
    "a.jsonl.2.gz": gzip.compress(LINES),
    "wiki_00.jsonl.bz2": bz2.compress(LINES[:9]) + bz2.compress(LINES[9:]),
    "a.jsonl.xz": lzma.compress(LINES),
    "RC_2020-01.jsonl.zst": with_long_window(LINES),
    "subset00-1_data.tar.xz": OWT,
    "joined.tgz": gzip.compress(b"".join(as_tar({"../a.txt": t.encode()}) for t in TEXTS)),
    "train_10M.zip": as_zip(
        {"t/10.train": TEXTS[1], "t/2.train": TEXTS[0], "README": "x", "__MACOSX/t/._2": "x"}
    ),
    "table.zip": as_zip({"a.parquet": as_table("parquet", text=TEXTS)}),
}


@pytest.mark.parametrize("name", PACKED)
def test_corpora_as_they_are_published(name):
    assert documents(write(f"data/{name}", PACKED[name])) == documents("data") == TEXTS


def test_a_download_beside_its_files_is_not_read_again():
    write("data/a.zip", as_zip({"a.jsonl": LINES}))
    write("data/a.jsonl", LINES)
    assert documents("data") == TEXTS


TAR = as_tar({"a.txt": b"a", "b.txt": b"b"})
FAULTS = [
    ("a.zip", as_zip({"train_10M/a.train": "a", "dev/a.dev": "b"}), "both train_10M/a.train and"),
    ("a.zip", as_zip({"d/b.jsonl": '{"text": "a"}\noops'}), "a.zip/d/b.jsonl, line 2"),
    ("a.zip", PACKED["table.zip"][:-30], "cut off"),
    ("a.zip", as_zip({"b.zip": as_zip({})}), "nested"),
    ("a.tar", TAR[:1024], "cut off"),
    ("a.tar", TAR[:1024] + b"x" + TAR[1025:], "damaged"),
    ("a.tar.xz", OWT[:-20], "cut off"),
    ("a.xz", OWT, "end its name as its format does"),
    ("RC.zst", with_long_window(LINES), "end its name in .jsonl"),
    ("a.bz2", PACKED["wiki_00.jsonl.bz2"][:-9], "cut off"),
    ("a.tsv", "0\tIt was late.\n1\tWe left.\n", "add a header"),
    ("a.csv", "id,words\n1,a b\n", 'Pass text_column="words"'),
    ("a.jsonl", '{"n": 1, "tags": ["a"], "id": "x", "words": "a"}', 'Pass text_column="words"'),
    (
        "RC.jsonl.gz",
        gzip.compress(b'{"author": "a", "body": "b"}\n' * 2),
        'Pass text_column="body"',
    ),
    ("a.parquet", as_table("parquet", n=[1], ids=[[1]]), "None of them seems to hold text"),
    ("a.arrow", as_table("arrow", n=[1], q=["a"], a=["b"]), 'the text, of "q", "a"'),
]


@pytest.mark.parametrize(("name", "content", "problem"), FAULTS, ids=range(len(FAULTS)))
def test_faults_and_their_advice(name, content, problem):
    with pytest.raises(UserError, match=problem):
        documents(write(name, content))


def test_files_that_are_likely_misread_are_refused():
    with pytest.raises(UserError, match="starts as JSON Lines.*separator="):
        documents(write("a.txt", LINES))
    assert documents("a.txt", separator="\n") == LINES.decode().splitlines()
    assert documents(write("a.c", "{\n  go();\n}\n")) == ["{\n  go();\n}\n"]


def test_a_separator_must_occur_somewhere():
    with pytest.raises(UserError, match="a.txt: separator=.* never occurs.*YAML"):
        documents(write("data/a.txt", "a\n\nb"), separator="\\n\\n")
    write("data/b.txt", "c<e>d")
    assert documents("data", separator="<e>") == ["a\n\nb", "c", "d"]


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
@pytest.mark.parametrize("size", [1001, 9000])
def test_a_row_past_the_limit_is_refused(monkeypatch, suffix, size):
    for module in (columns, formats):
        monkeypatch.setattr(module, "MAX_RECORD_BYTES", 1000)
    texts = ["a" * 1000, "b" * 1000]
    assert documents(write(f"a.{suffix}", as_table(suffix, text=texts))) == texts
    with pytest.raises(UserError, match=f'b.{suffix}: a row of "text" is longer than the limit'):
        documents(write(f"b.{suffix}", as_table(suffix, text=["a", "b" * size])))


def test_names_that_are_not_text(caplog):
    stem = os.fsdecode(b"caf\xe9\x1b[2J")
    for suffix in ("parquet", "arrow"):
        assert documents(write(f"{stem}.{suffix}", as_table(suffix, text=TEXTS))) == TEXTS
    assert documents(write(f"{stem}.csv.gz", gzip.compress(b"text\na\ntext\n"))) == ["a"]
    with pytest.raises(UserError) as empty:
        documents(write(f"{stem}.txt", ""))
    with pytest.raises(MissingFileError) as missing:
        documents(f"{stem}.md")
    with progress_bar(stem, 1, "B") as bar:
        for shown in (caplog.text, str(empty.value), str(missing.value), str(bar)):
            assert "caf\\udce9\\x1b[2J" in shown
            assert "\x1b[2J" not in shown


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("a.tsv", 'id\ttext\n1\t"Hi"\n', "quoting=False"), ("a.txt", LINES, "JSON Lines")],
)
def test_ambiguous_files_in_an_archive_are_refused(name, content, message):
    write("a.zip", as_zip({name: content}))
    for _ in ("cold", "warm"):
        with pytest.raises(UserError, match=f"a.zip/{name}.*{message}"):
            documents("a.zip")


def test_splits_with_a_prefix_are_not_read_as_one():
    with pytest.raises(UserError, match="holds both"):
        documents(write("a.zip", as_zip({"news_train.txt": "a", "news_test.txt": "b"})))


def test_quoted_code_with_tabs_is_one_field():
    path = write("a.tsv", 'id\ttext\n1\t"def f():\n\treturn 1"\n')
    assert documents(path) == ["def f():\n\treturn 1"]


def test_a_stray_tab_does_not_hide_joined_rows():
    with pytest.raises(UserError, match="quoting=False"):
        documents(write("a.tsv", SPEECH.replace("Nobody ", "Nobody\t")))
