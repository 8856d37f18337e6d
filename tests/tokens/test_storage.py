"""The storage interface, the descriptions that checkpoints hold, and dropped records."""

import json
import pickle
from dataclasses import dataclass

import pytest

from lm_datamodules import BestFit, Packed, PerDocument, Sliding
from lm_datamodules.loading.chunking import Layout
from lm_datamodules.loading.source_rows import SourceRows
from lm_datamodules.sources.base import Part, Rows, Source
from lm_datamodules.storage import Region, locate
from lm_datamodules.tokenization import load_tokenizer
from lm_datamodules.tokens import Recipe, encoder, prepare_store


def test_reading_and_writing(tmp_path):
    file = locate(tmp_path) / "a.bin"
    with file.write(overwrite=False) as draft:
        draft.write(b"abcdef")
        assert not file.exists()
    with pytest.raises(FileExistsError), file.write(overwrite=False) as draft:
        draft.write(b"other")
    with pytest.raises(KeyError), file.write() as draft:
        raise KeyError
    assert (file.parent.names(), file.size(), file.read()) == (["a.bin"], 6, b"abcdef")
    assert file.read_ranges([(4, 9), (0, 2), (7, 1)]) == [b"ef", b"ab", b""]
    assert pickle.loads(pickle.dumps(Region(file, "u1", 3, 2))).whole().tolist() == [*b"cde"]


@dataclass(frozen=True)
class Mine(Sliding):
    extra: int = 0


def test_descriptions_are_the_released_ones():
    chunkings = [Packed(), Packed(3, True, True, True, True), Sliding(), Sliding(2)]
    chunkings += [BestFit(), BestFit(False), PerDocument(), Mine(2, 5)]
    assert [str(chunking) for chunking in chunkings] == [
        "Packed()",
        "Packed(offset=3, random_offset=True, start_with_bos=True, isolate_documents=True, "
        "keep_tail=True)",
        "Sliding()",
        "Sliding(stride=2)",
        "BestFit()",
        "BestFit(isolate_documents=False)",
        "PerDocument()",
        "Mine(stride=2, extra=5)",
    ]


@dataclass
class Listed(Source, Part):
    block: list
    label = "listed"

    def identity(self):
        return self.block

    def parts(self, cut_points=None):
        return [self, self]

    def read(self):
        yield Rows(self.block, "0", range(1, len(self.block) + 1))


@pytest.mark.parametrize("batch_size", [1, 100])
@pytest.mark.parametrize(
    ("block", "limit", "text", "skipped", "filtered"),
    [
        ([None, "ab", "", None, "cd", None], None, b"abcdabcd", 2, 6),
        ([None, "ab", "", None, "cd", None], 3, b"abc", 1, 2),
        ([None], None, b"", 0, 2),
        (["ab", " "], None, b"abab", 2, 0),
    ],
)
def test_dropped_records(tmp_path, monkeypatch, batch_size, block, limit, text, skipped, filtered):
    monkeypatch.setattr(encoder, "BATCH_SIZE", batch_size)
    recipe = Recipe(Listed(block), load_tokenizer("byte"), limit=limit)
    prepare_store(recipe, tmp_path)
    store = prepare_store(recipe, tmp_path)
    assert store.read(0, 99).tolist() == [*text]
    assert (store.skipped, store.filtered) == (skipped, filtered)
    shard = json.loads((recipe.folder(tmp_path) / "manifest.json").read_text())["shards"][0]
    assert ("filtered" in shard) == bool(filtered)
    summary = SourceRows(store, Packed(), Layout(2, 0, 0, None, 0, tmp_path, 2), "hf").summary()
    assert (f"{filtered} records dropped by transform" in summary) == bool(filtered)
