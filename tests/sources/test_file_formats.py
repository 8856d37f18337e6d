import csv
import gzip
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_datamodules import Packed, TextFilesDM
from lm_datamodules.corpora.prompt_records import texts_in
from lm_datamodules.errors import UserError
from lm_datamodules.sources import files, text_file, text_formats
from lm_datamodules.sources.text_file import TextOptions
from lm_datamodules.storage import locate

from support import sentences, stream_of

TEXTS = [
    "NA",
    "null",
    "007",
    'a "quote", a; b\tc',
    "two\n\nlines",
    "café\u2028\u2029\x85.",
    " pad ",
]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
TABLE = pa.Table.from_pylist(RECORDS)
BYTES = {"tokenizer": "byte", "chunking": Packed(keep_tail=True), "split": (1, 0), "seq_len": 64}


def tokens_of(texts):
    return [id_ for text in texts for id_ in [*text.encode(), 256]]


def as_csv(rows, delimiter=","):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return out.getvalue()


def as_arrow(table, new=pa.ipc.new_stream, rows=2):
    out = io.BytesIO()
    with new(out, table.schema) as writer:
        writer.write_table(table, rows)
    return out.getvalue()


def as_parquet(table, rows=2):
    pq.write_table(table, out := io.BytesIO(), row_group_size=rows)
    return out.getvalue()


def write(name, content):
    path = Path(name).absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def source(name, content, **options):
    return files.FileSource([locate(write(name, content))], TextOptions(**options))


def rows(name, content, **options):
    return list(source(name, content, **options).rows())


ROWS = [["id", "text"], *enumerate(TEXTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
TEXTUAL = {
    "a.jsonl": LINES,
    "lines.json": LINES,
    "array.json": json.dumps(RECORDS, indent=1) + "\n",
    "indented.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "a.csv": as_csv(ROWS),
    "semicolons.csv": as_csv(ROWS, ";"),
    "a.tsv": as_csv(ROWS, "\t"),
}
BINARY = {
    "a.parquet": as_parquet(TABLE),
    "stream.arrow": as_arrow(TABLE),
    "file.arrow": as_arrow(TABLE, pa.ipc.new_file),
}


def read_records(path, columns):
    (part,) = files.FileSource([locate(path)], TextOptions()).parts()
    return [texts_in(record, columns, place) for record, place in part.records()]


@pytest.mark.parametrize(("name", "content"), (TEXTUAL | BINARY).items(), ids=[*TEXTUAL, *BINARY])
def test_each_format_gives_the_same_tokens_and_records(name, content):
    path = write(f"my données/{name.upper()}", content)
    assert stream_of(TextFilesDM(path.parent, **BYTES)) == tokens_of(TEXTS)
    assert read_records(path, ["Text", "id"]) == [(t, str(n)) for n, t in enumerate(TEXTS)]
    with pytest.raises(UserError, match='no "answer" field .*"id", "text"'):
        read_records(path, ["text", "answer"])


@pytest.mark.parametrize("name", TEXTUAL)
def test_files_as_people_save_them(name, monkeypatch):
    monkeypatch.setattr(text_file, "BLOCK_BYTES", 50)
    clean = TEXTUAL[name]
    for content in (
        "\ufeff" + clean,
        clean.replace("\n", "\r\n"),
        f"\n\n{clean}\n \n",
        clean.rstrip("\n"),
        clean.replace("text", "TEXT"),
    ):
        assert rows(name, content) == TEXTS
    assert rows(name, clean.encode("utf-16"), encoding="utf-16") == TEXTS
    halves = clean.encode()[:40], clean.encode()[40:]
    assert rows(f"{name}.gz", b"".join(map(gzip.compress, halves))) == TEXTS
    assert rows(f"{name}.zst", pa.compress(clean.encode(), "zstd", asbytes=True)) == TEXTS


@given(st.lists(st.text('ab,;\t"\n\\[]{} é😀', min_size=1).filter(str.strip)), st.integers(1, 40))
def test_any_text_survives_any_block_size(monkeypatch, texts, size):
    monkeypatch.setattr(text_file, "BLOCK_BYTES", size)
    assert rows("a.json", json.dumps(texts)) == texts
    assert rows("a.json", json.dumps([{"n": -1.5e10, "text": t} for t in texts])) == texts
    assert rows("a.csv", as_csv([["text", "id"], *([text, 1] for text in texts)])) == texts
    assert rows("a.csv", as_csv([["text"], *([text] for text in texts)])) == texts


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_other_fields_may_hold_anything(name):
    others = [1, {"text": "inner"}, [None], "\ud800", float("nan"), 10**30, None]
    for count in (3, len(others)):  # the later values are too much for the fast parser
        lines = [json.dumps({"meta": m, "text": t}) for m, t in zip(others, TEXTS, strict=True)]
        assert rows(name, "\n".join(lines[:count])) == TEXTS[:count]


def test_an_array_keeps_large_integers():
    (part,) = source("a.json", json.dumps([record := {"hash": 2**64 + 1, "score": 0.1}])).parts()
    assert [found for found, _ in part.records()] == [record]


def test_plain_text_as_people_save_it(monkeypatch):
    monkeypatch.setattr(text_file, "BLOCK_BYTES", 7)
    clean = "café\n\nNA\n007\n"
    for content in ("\ufeff" + clean, clean.replace("\n", "\r\n"), clean.replace("\n", "\r")):
        path = write("my données/A.TXT", content)
        assert stream_of(TextFilesDM(path.parent, **BYTES)) == tokens_of([clean])
    assert rows("a.txt", clean.encode("cp1252"), encoding="cp1252") == [clean]


def test_one_column_keeps_unquoted_commas():
    assert rows("a.csv", 'text\nWell, yes; no\n"a, ""b"""\n') == ["Well, yes; no", 'a, "b"']


def test_a_long_field_leaves_the_limit_of_the_csv_module_alone():
    limit = csv.field_size_limit()
    assert rows("a.csv", f"id,text\n1,{'x' * 3_000_000}") == ["x" * 3_000_000]
    assert csv.field_size_limit() == limit < 3_000_000


def test_null_is_an_empty_row():
    table = pa.table({"text": pa.array(["a", None]).dictionary_encode()})
    assert rows("a.parquet", as_parquet(table)) == rows("a.arrow", as_arrow(table)) == ["a", ""]
    assert rows("a.json", '[{"text": "a"}, {"text": null}, null]') == ["a", "", ""]


def test_a_key_in_another_case_is_parsed_slowly_only_once(monkeypatch):
    monkeypatch.setattr(text_file, "BLOCK_BYTES", 64)
    calls, slow = [], text_formats._read_slowly
    monkeypatch.setattr(text_formats, "_read_slowly", lambda *a: calls.append(a) or slow(*a))
    content = '{"Text": "a"}\n' * 100 + '{"Text": "a", "text": "b"}'
    assert rows("a.jsonl", content) == ["a"] * 100 + ["b"]
    assert len(calls) == 1


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
LONG = "\n".join(sentences(3000)).encode()
FAULTS = [
    ("a.csv", "id,text\n1,a\n2,b, c\n", "line 3: .* 2 fields, but this row has 3"),
    ("a.csv", 'id,text\n1,"a\nb"\nrest\n', "line 4: .* this row has 1"),
    ("a.csv", "text,,\na, b,\n", "line 2: the header names 1"),
    ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3: a quoted field"),
    ("a.csv", 'text\n"Hello," she said\n', "line 2: a quoted field"),
    ("a.csv", "\nMy export\nid,text\n1,a\n", "line 2: .* above the header on line 3"),
    ("a.csv", "id,body\n1,a\n", 'line 1: no "text" field'),
    ("a.jsonl", '[\n"a"\n]', "line 1: .* extension .json"),
    ("a.csv", "text,text\na,b\n", "line 1: several fields"),
    ("a.csv", b"text\na\ncaf\xe9\n", "line 3: this is not utf-8"),
    ("a.json", '[\n"a",\n"b"\n', "row 2: not valid JSON"),
    ("a.json", '[\n"a",\n{"text": oops}]', "row 1: not valid JSON"),
    ("a.json", '["a"]\n["b"]', "row 1: not valid JSON"),
    ("a.json", '[\n"\\ud800"]', "row 0: .* surrogate"),
    ("a.jsonl", '{"text": "a"}\n{"text": "\\ud800"}', "line 2: .* surrogate"),
    ("a.json", '[\n{"text": 1}]', 'row 0: "text" is of type int'),
    ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2: not valid JSON"),
    ("a.parquet", as_parquet(pa.table({"text": [1]})), "of type int64"),
    ("a.parquet", BINARY["a.parquet"][:-20], "cut off"),
    ("a.arrow", BINARY["stream.arrow"][:-8], "cut off"),
    ("a.arrow", BINARY["file.arrow"][:-8], "cut off"),
    ("a.txt.gz", gzip.compress(LONG)[:-100], "line .* cut off"),
    ("a.txt.zst", pa.compress(LONG, "zstd", asbytes=True)[:-100], "line .* cut off"),
    ("a.jsonl.gz", b"", "cut off"),
    ("a.txt", "plain words".encode("utf-16-le"), 'line 1: .*encoding="utf-16"'),
    *[(f"a.{kind}", "words", "cannot be read as text") for kind in ("bin", "pdf", "jsonl.bz2")],
    *[(f"a.{kind}", POINTER, "Git LFS") for kind in ("txt", "csv", "json.gz", "parquet", "arrow")],
]


@pytest.mark.parametrize(("name", "content", "problem"), FAULTS, ids=range(len(FAULTS)))
def test_a_fault_names_its_file_and_line(name, content, problem):
    with pytest.raises(UserError, match=f"{name}.*{problem}"):
        TextFilesDM(write(name, content), **BYTES).prepare_data()


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.json", '[\n"'), ("a.jsonl", '\n{"text": "'), ("a.csv", "text\n"), ("a.txt", "a\n")],
)
def test_a_record_past_the_limit_is_refused(monkeypatch, name, start):
    monkeypatch.setattr(text_file, "BLOCK_BYTES", 100)
    for module in (text_file, text_formats):
        monkeypatch.setattr(module, "MAX_RECORD_BYTES", 1000)
    # The archive is cut off far past the limit, so reading on would give another error.
    content = gzip.compress(start.encode() + LONG.replace(b"\n", b" ") * 20)[:-100]
    with pytest.raises(UserError, match="(json.gz|line 2): a record is longer"):
        rows(f"{name}.gz", content, separator="\n")
    assert rows("many.json", json.dumps(sentences(500))) == sentences(500)


@pytest.mark.parametrize("separator", ["\n", "\n\n", "\n---\n", "<|end|>"])
def test_separated_text_as_people_save_it(separator):
    clean = "".join(text + separator for text in sentences(5))
    for content in (
        "\ufeff" + clean,
        clean.replace("\n", "\r\n"),
        "\n" + clean.replace(separator, f"\n{separator}\n"),
        clean.rstrip("\n"),
    ):
        data = TextFilesDM(write("a.txt", content), separator=separator, **BYTES)
        assert stream_of(data) == tokens_of(sentences(5))


@given(
    st.lists(st.sampled_from(["a", "é", "-", "--", "\n", "\r\n", "\r", "\n-\n"]), min_size=80),
    st.sampled_from(["\n", "\n\n", "--", "\n-\n", "-\n", "é-"]),
    st.integers(3, 30),
)
def test_dividing_separated_text_changes_no_row(monkeypatch, pieces, separator, task_bytes):
    monkeypatch.setattr(files, "TASK_BYTES", task_bytes)
    content = "".join(pieces) + "end"
    whole = content.replace("\r\n", "\n").replace("\r", "\n").split(separator)
    assert rows("a.txt", content, separator=separator) == [text.strip("\n") for text in whole]


def test_large_files_divide_into_tasks(monkeypatch):
    monkeypatch.setattr(files, "TASK_BYTES", 2000)
    texts = sentences(400)
    table = pa.table({"text": texts})
    for name, content in {
        "a.txt": "\r\n\r\n".join(texts),
        "a.json": "\n".join(json.dumps({"text": text}) for text in texts),
        "a.parquet": as_parquet(table, 30),
        "stream.arrow": as_arrow(table, rows=30),
        "file.arrow": as_arrow(table, pa.ipc.new_file, 30),
    }.items():
        divided = source(name, content, separator="\n\n")
        assert len(divided.parts()) > 4
        assert list(divided.rows()) == texts


def test_stray_files_in_a_folder_are_named(caplog):
    write("data/a.jsonl", LINES)
    for stray in ("README.md", "b.jsonl.bz2", ".hidden.txt"):
        write(f"data/{stray}", "stray")
    assert stream_of(TextFilesDM("data", **BYTES)) == tokens_of(TEXTS)
    assert "leaves out 2 files that may not be data: README.md, b.jsonl.bz2" in caplog.text
    write("data/notes.txt", "notes")
    assert stream_of(TextFilesDM("data", **BYTES)) == tokens_of([*TEXTS, "notes"])
    assert "2 kinds (a.jsonl; notes.txt)" in caplog.text
