"""Each document knows the file and the line that it came from."""

import gzip
import json
import os
import re
import shutil
import tempfile
import zipfile
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from lm_datamodules import (
    BookCorpusDM,
    ChatDM,
    Corpus,
    Exclude,
    HuggingFaceDM,
    LMDataModule,
    PromptDM,
    TextFilesDM,
    TokenFilesDM,
    WikiTextDM,
)
from lm_datamodules.errors import UserError
from lm_datamodules.sources import files, text_file
from lm_datamodules.tokens import encoder
from lm_datamodules.tokens.shard_writer import ShardTask

from support import made_up, release, write_jsonl
from support.commands import refusal

TESTS = Path(__file__).parents[1]
BYTES = {"tokenizer": "byte", "seq_len": 8, "split": (1, 0)}
TEXTS = [f"Text {number}." for number in range(40)]


def store_of(data, split="train"):
    (rows,) = getattr(data, f"{split}_dataset").by_source.values()
    return rows.store


def placed(data, split="train"):
    """Each document's text, with the place of its first token, which is that of its last."""
    store, found = store_of(data, split), []
    for start, stop in pairwise([0, *np.concatenate([*store.document_ends()]).tolist()]):
        assert store.place_at(start) == store.place_at(stop - 1)
        text = bytes(id_ for id_ in store.read(start, stop).tolist() if id_ < 256).decode(
            errors="replace"
        )
        found.append((text, store.place_at(start)))
    return found


def assert_placed(found, places):
    """For documents named by their number, of which a limit may have left only the start."""
    assert found
    for text, place in found:
        if number := re.match(r"Text (\d+)\.", text):
            assert place == places[int(number[1])]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "TASK_BYTES", 150)
    (folder := tmp_path / "spk").mkdir()
    write_jsonl(folder / "a.jsonl", TEXTS[:30])
    write_jsonl(folder / "b.jsonl", ["", *TEXTS[30:]])
    return folder


PLACES = [f"spk/a.jsonl:{n}" for n in range(1, 31)] + [f"spk/b.jsonl:{n}" for n in range(2, 12)]


def write(path, rows, newline):
    """`rows` are texts, each after so many blank lines. Gives the line or row of each."""
    kind, texts = path.name.split(".")[1], [text for _, text in rows]
    table = pa.table({"text": texts})
    if kind == "parquet":
        pq.write_table(table, path, row_group_size=2)
    elif kind == "arrow":
        with pa.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table, 3)
    elif kind == "json":
        path.write_text(json.dumps(texts, indent=1))
    else:
        content, lines = "id,text\n" * (kind == "csv"), []
        for blank, text in rows:
            content += "\n" * blank
            lines.append(content.count("\n") + 1)
            spelled = {"jsonl": json.dumps({"text": text}), "csv": f'1,"{text}"'}
            content += spelled.get(kind, f"{text}\n--") + "\n"
        raw = content.replace("\n", newline).encode()
        if path.suffix == ".zip":
            with zipfile.ZipFile(path, "w") as archive:
                archive.writestr(f"in/x.{kind}", raw)
        else:
            path.write_bytes(gzip.compress(raw) if path.suffix == ".gz" else raw)
        return lines
    return range(1, len(rows) + 1)


KINDS = ["jsonl", "txt", "csv", "parquet", "arrow", "json", "jsonl.gz", "txt.zip", "jsonl.zip"]
ROWS = st.lists(
    st.tuples(st.sampled_from([0, 0, 1, 3]), st.sampled_from([None, "", " é", "\nand\n\nmore"])),
    min_size=6,
    max_size=25,
)
OPTIONS = [
    {},
    {"split": (0.7, 0.3), "split_by": "document"},
    {"split": (0.7, 0.3), "split_by": "position"},
    {"transform": lambda record: None if "3" in record["text"] else record["text"]},
    {"max_train_tokens": 100},
    {"max_train_tokens": 150, "limit_by": "sample"},
]


@seed(0)
@settings(max_examples=50, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.sampled_from(KINDS), ROWS), min_size=1, max_size=3),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([60, 200, 2**20]),
    st.sampled_from([64, 2**20]),
    st.sampled_from(OPTIONS),
)
def test_places_in_any_files(contents, newline, task_bytes, block_bytes, options):
    with tempfile.TemporaryDirectory() as root, pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "TASK_BYTES", task_bytes)
        patch.setattr(text_file, "BLOCK_BYTES", block_bytes)
        patch.setattr(encoder, "BATCH_SIZE", block_bytes)
        (folder := Path(root, "spk")).mkdir()
        paths, places = [write_jsonl(folder / "first.jsonl", TEXTS[:12])], {}
        places |= {number: f"spk/first.jsonl:{number + 1}" for number in range(12)}
        for index, (kind, drawn) in enumerate(contents):
            numbers = range(100 * index + 100, 100 * index + 100 + len(drawn))
            rows = [
                (blank, "" if rest is None else f"Text {number}.{rest}")
                for number, (blank, rest) in zip(numbers, [(0, ""), *drawn[1:]], strict=True)
            ]
            paths.insert(0, path := folder / f"f{index}.{kind}")
            name = f"spk/{path.name}" + f"/in/x.{kind[:-4]}" * kind.endswith("zip")
            lines = write(path, rows, newline)
            places |= {n: f"{name}:{line}" for n, line in zip(numbers, lines, strict=True)}
        data = TextFilesDM(paths, separator="\n--\n", cache_dir=root, **BYTES | options)
        for split in ["train", "val"] if "split" in options else ["train"]:
            assert_placed(placed(data, split), places)


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        (b'\xef\xbb\xbf{"text": "a"}\n \n{"text": "b"}', [1, 3]),
        (b'{"text": "a"}\nnull\n\n{"text": "b"}\n', [1, 4]),
        (b'{"text": "a"}\r\r{"text": "b"}\r', [1, 3]),
    ],
)
def test_lines_of_unusual_jsonl(tmp_path, content, lines):
    (path := tmp_path / "a.jsonl").write_bytes(content)
    expected = [("a", f"a.jsonl:{lines[0]}"), ("b", f"a.jsonl:{lines[1]}")]
    assert placed(TextFilesDM(path, **BYTES | {"seq_len": 2})) == expected


def test_a_file_that_is_one_document_in_many_shards(folder, monkeypatch):
    monkeypatch.setattr(files, "TASK_BYTES", 2000)
    (path := folder / "book.txt").write_text("Some words.\n" * 900)
    data = TextFilesDM([path, folder / "b.jsonl"], **BYTES)
    assert len(store_of(data).shards) > 3
    assert [place for _, place in placed(data)] == ["spk/book.txt:1", *PLACES[30:]]


def test_other_processes_and_whole_paths(folder):
    data = TextFilesDM(folder, **BYTES)
    with ProcessPoolExecutor(1, get_context("fork")) as executor:
        data.prepare_data(executor)
    assert placed(data) == [*zip(TEXTS, PLACES, strict=True)]
    paths, which, lines = store_of(data).origins_at(np.array([len(store_of(data)) - 1, 0, 8]))
    assert [paths[n] for n in which] == [str(folder / f"{name}.jsonl") for name in "baa"]
    assert lines.tolist() == [11, 1, 2]


def test_moved_files_go_by_their_present_names(folder, monkeypatch):
    before = store_of(TextFilesDM(folder, **BYTES)).origins_key
    (moved := folder.rename(folder.with_name("new")) / "b.jsonl").rename(moved.with_stem("c"))
    monkeypatch.setattr(ShardTask, "__call__", lambda *_: pytest.fail("tokenized again"))
    data = TextFilesDM(moved.parent, **BYTES)
    assert_placed(placed(data), [p.replace("spk/", "new/").replace("b.", "c.") for p in PLACES])
    assert store_of(data).origins_key != before


def test_each_place_names_one_document(folder):
    write_jsonl((folder / "spk").mkdir() or folder / "spk" / "a.jsonl", ["Other."])
    everything = placed(TextFilesDM(folder, **BYTES))
    data = TextFilesDM(folder, filters=[Exclude([everything[0][1]])], **BYTES)
    assert placed(data) == everything[1:]


def test_urls(folder, s3):
    assert_placed(placed(TextFilesDM(s3.put(folder, "spk"), **BYTES)), PLACES)


def test_conversations_and_prompts(tmp_path):
    turns = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}]
        for text in TEXTS
    ]
    options = BYTES | {"seq_len": 200, "split": (0.7, 0.3)}
    for gap in (1, 2):
        # The same prompts on other lines have the same tokens.
        (path := tmp_path / "a.jsonl").write_text(
            ("\n" * gap).join(json.dumps({"messages": one}) for one in turns)
        )
        for kind in (ChatDM, PromptDM):
            found = placed(kind(path, chat_template=release.TEMPLATE, **options))
            numbers = [int(re.search(r"Text (\d+)", text)[1]) for text, _ in found]
            assert [place for _, place in found] == [f"a.jsonl:{gap * n + 1}" for n in numbers]
    records = [{"prompt": text, "target": "Yes."} for text in TEXTS]
    found = placed(PromptDM(records, **options))
    assert_placed(found, [f"{found[0][1].partition(':')[0]}:{n}" for n in range(1, 41)])


def test_a_corpus_and_a_dataset():
    import datasets

    class Two(Corpus):
        def parts(self, split):
            return [TEXTS[:30], ["", *TEXTS[30:]]]

        def read(self, part):
            return part

    class TwoDM(LMDataModule):
        def make_corpus(self):
            return Two()

    places = [place.rpartition("/")[2] for _, place in placed(TwoDM(**BYTES))]
    assert places == [
        p.replace("spk/a.jsonl", "part 0").replace("spk/b.jsonl", "part 1") for p in PLACES
    ]
    found = placed(HuggingFaceDM(datasets.Dataset.from_dict({"text": ["", *TEXTS]}), **BYTES))
    assert [int(place.rpartition(":")[2]) for _, place in found] == [*range(2, 42)]


def test_regrouped_rows_of_the_hub(hub):
    row, expected = 2, []
    for article in made_up.articles("wikitext-2-raw-v1", "test"):
        expected.append(f"wikitext/wikitext-2-raw-v1/test-00000-of-00001.parquet:{row}")
        row += len(article)
    assert [place for _, place in placed(WikiTextDM(tokenizer="byte"), "test")] == expected
    for text, place in placed(BookCorpusDM(tokenizer="byte")):
        part, line = map(int, re.search(r"(\d)\.txt:(\d+)", place).groups())
        assert text.startswith(made_up.book_lines(part)[line - 1] + " ")


def test_token_files(folder, tmp_path):
    TextFilesDM(folder, **BYTES).export(tmp_path / "out", format="megatron")
    for name in ("x.bin", "x.idx", "y.bin", "y.idx"):
        shutil.copy(tmp_path / "out" / f"train_text_document{name[1:]}", folder / name)
    data = TokenFilesDM([folder / "x", folder / "y"], seq_len=8, split=(0.5, 0.5))
    found = placed(data, "val")
    assert_placed(found[:20], [f"spk/x.bin:{n}" for n in range(1, 41)])
    assert found[-1] == (TEXTS[-1], "spk/y.bin:40")


@pytest.mark.parametrize("is_cached", [False, True])
def test_an_export_keeps_them_without_our_folders(folder, tmp_path, is_cached):
    data = TextFilesDM(folder, **BYTES | {"split": (0.7, 0.3), "split_by": "position"})
    if is_cached:
        data.prepare_data()
    data.export(tmp_path / "out")
    exported = TokenFilesDM(tmp_path / "out")
    for split in ("train", "val"):
        assert placed(exported, split) == placed(data, split)
    assert store_of(exported).origins_at([0]).files == ["spk/a.jsonl"]


@pytest.mark.parametrize("layout", ["lm-datamodules", "megatron", "nanogpt"])
def test_an_export_holds_what_filters_keep(folder, tmp_path, layout):
    options = BYTES | {"val_path": folder / "b.jsonl", "split": None}
    data = TextFilesDM(folder, filters=[Exclude(["a.jsonl:2-20"])], **options)
    data.export(tmp_path / "out", format=layout)
    dtype = "uint16" if layout == "nanogpt" else None
    exported = TokenFilesDM(tmp_path / "out", "byte", dtype, seq_len=8)
    for split, texts in (("train", [TEXTS[0], *TEXTS[20:30]]), ("val", TEXTS[30:])):
        ids = store_of(exported, split).read(0, 10**6).tolist()
        assert ids == [id_ for text in texts for id_ in [*text.encode(), 256]]
    if layout == "lm-datamodules":
        assert placed(exported) == placed(data)
        assert store_of(exported).fingerprint == store_of(data).fingerprint


@pytest.mark.parametrize("damage", [os.remove, lambda path: path.write_bytes(b"other")])
def test_damage_is_found_and_mended(folder, cache, capsys, damage):
    TextFilesDM(folder, **BYTES).prepare_data()
    damage(next(cache.glob("tokens/*/000001.origins")))
    assert "1 file failed" in refusal(capsys, "verify")
    assert_placed(placed(TextFilesDM(folder, **BYTES)), PLACES)


def test_the_stored_format():
    assert placed(TokenFilesDM(TESTS / "origins_1")) == [*zip(TEXTS, PLACES, strict=True)]


def test_an_earlier_release_recorded_none():
    store = store_of(TokenFilesDM(TESTS / "export_1" / "text"))
    assert store.origins_at([0]).files == [None]
    assert store.place_at(0) == "document 0"
    with pytest.raises(UserError, match="prepare again"):
        store_of(TokenFilesDM(TESTS / "export_1" / "text", filters=[Exclude(["a.jsonl"])]))
