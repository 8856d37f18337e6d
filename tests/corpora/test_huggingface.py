import gzip
import json
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import datasets
import pytest
import torch
from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict

import lm_datamodules
from lm_datamodules import HuggingFaceDM, Packed, TextFilesDM
from lm_datamodules.errors import UserError
from lm_datamodules.sources import objects

from support import digest, quiet_trainer, sentences, stream_of
from support.training import Recorder

BYTES = {"tokenizer": "byte", "chunking": Packed(keep_tail=True), "seq_len": 64}
TEXTS = sentences(60)


@pytest.fixture(autouse=True)
def datasets_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")


def dataset_of(texts=TEXTS):
    return Dataset.from_dict({"id": range(len(texts)), "text": texts})


def texts_in(data, split="train"):
    text = "".join(map(chr, stream_of(data, split)))
    return [document.encode("latin-1").decode() for document in text.split(chr(256))[:-1]]


def train_texts(dataset, **options):
    return texts_in(HuggingFaceDM(dataset, split=(1, 0), **BYTES, **options))


def stores(cache):
    return len([path for path in cache.glob("tokens/*") if path.is_dir()])


def shout(batch):
    return {"text": [text.upper() for text in batch["text"]]}


@pytest.mark.parametrize("tokenizer", ["openai-community/gpt2", "EleutherAI/pythia-14m"])
def test_reference_rows(hub, expected, tokenizer):
    options = {"tokenizer": tokenizer, "split": (1.0, 0.0), "seq_len": 512, "shuffle": False}
    packed, single = (
        HuggingFaceDM("NeelNanda/c4-10k", add_bos=bos, chunking=chunking, **options).train_dataset
        for bos, chunking in (
            (False, Packed(start_with_bos=True)),
            (True, lm_datamodules.PerDocument()),
        )
    )
    found = [
        torch.stack([row["input_ids"] for row in packed]),
        torch.cat([row["input_ids"][row["attention_mask"] == 1] for row in single]),
    ]
    reference = expected["reference"]["tokens"][tokenizer]
    assert [{"shape": [*ids.shape], "digest": digest(ids)} for ids in found] == [
        value for key, value in reference.items() if key.startswith("HuggingFaceDM")
    ]


def test_validating_downloads_only_its_file_and_then_works_offline(hub):
    def validate():
        model = Recorder(lambda batch: digest(batch["input_ids"]))
        data = HuggingFaceDM("Salesforce/wikitext", "wikitext-2-raw-v1", **BYTES)
        quiet_trainer(limit_val_batches=2).validate(model, data, verbose=False)
        return model.evaluated

    online = validate()
    assert [Path(name).name for name in hub.downloads()] == ["validation-00000-of-00001.parquet"]
    for name in (None, "wikitext-3"):
        with pytest.raises(UserError, match="name=.*wikitext-2-raw-v1"):
            HuggingFaceDM("Salesforce/wikitext", name, **BYTES).prepare_data()
    with pytest.raises(UserError, match="dataset= or revision="):
        HuggingFaceDM("nobody/nothing", **BYTES).prepare_data()
    hub.stop()
    assert validate() == online


CARD = "---\nconfigs:\n- config_name: default\n  data_files: {}\n  {}\n---\n"


@pytest.mark.parametrize(
    ("name", "content", "setting", "texts"),
    [
        ("a.txt", "a\nb\n\nc\n", "sample_by: document", ["a\nb\n\nc\n"]),
        ("a.txt", "a\nb\n\nc\n", "", ["a", "b", "c"]),
        ("a.json", '{"text": "no", "rows": [{"text": "yes"}]}', "field: rows", ["yes"]),
        ("a.csv", "id|text\n1|a, b\n", 'sep: "|"', ["a, b"]),
        ("a.csv", "id,text\n1,007\n2,NA\n", "", ["007", "NA"]),
        ("a.tsv", "id\ttext\n1\t007\n", "", ["007"]),
    ],
)
def test_a_repository_is_read_with_its_settings(hub, tmp_path, name, content, setting, texts):
    folder = tmp_path / "me/mine"
    folder.mkdir(parents=True)
    (folder / name).write_text(content)
    (folder / "README.md").write_text(CARD.format(name, setting))
    hub.handler.root = tmp_path
    assert train_texts("me/mine") == train_texts(folder) == texts


def test_folders_of_archives(tmp_path):
    for kind in ("zipped", "gzipped"):
        (tmp_path / kind).mkdir()
    line = json.dumps({"text": "inside"})
    with zipfile.ZipFile(tmp_path / "zipped/train.zip", "w") as archive:
        archive.writestr("a.jsonl", line)
    (tmp_path / "gzipped/train.json.gz").write_bytes(gzip.compress(line.encode()))
    assert train_texts(tmp_path / "zipped") == train_texts(tmp_path / "gzipped") == ["inside"]


@pytest.mark.parametrize("is_large", [False, True])
def test_views_of_one_table_each_give_their_own_rows(monkeypatch, cache, is_large):
    monkeypatch.setattr(objects, "TASK_BYTES", 300)
    if is_large:
        monkeypatch.setattr(objects, "_HASHED_BYTES", 0)
    dataset_of().save_to_disk("saved", num_shards=2)
    for _ in range(2):
        whole = datasets.load_from_disk("saved")
        views = [
            whole,
            whole.shuffle(seed=1),
            whole.select(range(5, 20)),
            whole.select(range(6, 21)),
            whole.select([3, 3, 1]),
            whole.filter(lambda row: row["id"] % 2),
            whole.map(shout, batched=True),
            datasets.concatenate_datasets([whole, dataset_of(["more"])]),
        ]
        for view in views:
            assert train_texts(view.with_format("torch")) == list(view["text"])
        assert stores(cache) == len(views)
    assert len(list(cache.glob("tokens/*/000003.bin"))) >= 3
    assert texts_in(TextFilesDM("saved", split=(1, 0), **BYTES)) == TEXTS


def test_other_processes_can_read_the_parts(monkeypatch):
    monkeypatch.setattr(objects, "TASK_BYTES", 300)
    dataset = dataset_of().shuffle(seed=0)
    data = HuggingFaceDM(dataset, split=(1, 0), **BYTES)
    with ProcessPoolExecutor(1) as executor:
        data.prepare_data(executor)
    assert texts_in(data) == list(dataset["text"])


def test_the_same_fingerprint_with_other_text_is_not_a_cache_hit():
    for word in ("old", "new"):
        dataset = dataset_of(["x"]).map(lambda row, w=word: {"text": w}, new_fingerprint="same")
        assert train_texts(dataset) == [word]
    assert train_texts(dataset_of(["ab", None, "c"])) == ["ab", "c"]
    assert train_texts(dataset_of(["a", None, "bc"])) == ["a", "bc"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: dataset_of().with_transform(shout),
        lambda: dataset_of().to_iterable_dataset(3).map(shout, batched=True).with_format("numpy"),
        lambda: IterableDataset.from_generator(lambda: ({"Text": t.upper()} for t in TEXTS)),
    ],
)
def test_rows_made_by_code_are_cached_only_under_a_key(make, cache, caplog):
    loud = [text.upper() for text in TEXTS]
    assert train_texts(make()) == loud
    assert (stores(cache), caplog.text.count("cache_key=")) == (0, 1)
    assert train_texts(make(), cache_key="v1") == loud
    other = dataset_of(["other"]).to_iterable_dataset()
    assert train_texts(other, cache_key="v1") == loud
    assert train_texts(other, cache_key="v2") == ["other"]


def test_splits_are_kept_exactly():
    parts = dataset_of().train_test_split(0.2, seed=0)
    parts.save_to_disk("saved")
    train, test = list(parts["train"]["text"]), list(parts["test"]["text"])
    streams = IterableDatasetDict({k: rows.to_iterable_dataset() for k, rows in parts.items()})
    for dataset in (parts, "saved", streams):
        data = HuggingFaceDM(dataset, **BYTES)
        assert [texts_in(data, split) for split in ("train", "val", "test")] == [train, test, test]
    data = HuggingFaceDM(DatasetDict(**parts, dev=dataset_of(["dev"])), **BYTES)
    assert (texts_in(data, "val"), texts_in(data, "test")) == (["dev"], test)
    data = HuggingFaceDM(parts, split=(0.5, 0.5), **BYTES)
    assert sorted(texts_in(data) + texts_in(data, "val")) == sorted(train)
    with pytest.raises(UserError, match="Use HuggingFaceDM"):
        TextFilesDM("saved", **BYTES).prepare_data()


def test_a_checkpoint_loads_without_the_dataset():
    trainer = quiet_trainer(max_steps=2)
    trainer.fit(Recorder(lambda batch: 0), HuggingFaceDM(dataset_of(), batch_size=2, **BYTES))
    trainer.save_checkpoint("a.ckpt")
    data = HuggingFaceDM.load_from_checkpoint("a.ckpt", dataset=dataset_of(), weights_only=True)
    assert sorted(texts_in(data) + texts_in(data, "val")) == sorted(TEXTS)


@pytest.mark.parametrize(
    ("dataset", "options", "problem"),
    [
        (dataset_of(), {"text_column": "body"}, 'no "body" field .*"id", "text"'),
        (dataset_of(), {"text_column": "id"}, "of type int64"),
        (dataset_of().to_iterable_dataset(), {"text_column": "id"}, "of type int"),
        (dataset_of(), {"name": "en"}, "Leave them out"),
        (dataset_of([]), {}, "no train text"),
        (DatasetDict(train_gen=dataset_of()), {}, 'found: "train_gen"'),
        (["a", "b"], {}, "of type list"),
        ("./absent", {}, "dataset='./absent': no such folder"),
    ],
)
def test_mistakes(dataset, options, problem):
    with pytest.raises(UserError, match=problem):
        train_texts(dataset, **options)
