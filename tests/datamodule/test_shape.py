"""A corpus is apart from its DataModule, and no argument is accepted and then ignored."""

import ast
import copy
import inspect
import pickle
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from lightning import Callback

import lm_datamodules
from lm_datamodules import (
    Corpus,
    HuggingFaceDM,
    LMDataModule,
    MixtureDM,
    Packed,
    TextFilesDM,
    TokenFilesDM,
)
from lm_datamodules.loading.options import KEYWORDS, Options
from lm_datamodules.tokenization import loading

from support import quiet_trainer, stream_of, write_jsonl
from support.processes import context
from support.tokenizers import small_tokenizer
from support.training import Recorder, numbered_data, numbers_of, write_numbered

PACKAGE = Path(lm_datamodules.__file__).parent
WHOLE = {"tokenizer": "byte", "split": (1, 0), "chunking": Packed(keep_tail=True), "seq_len": 8}
# Each may import only from those before it.
LAYERS = [
    *("terminal", "errors", "reporting", "hashing", "split_names", "storage", "cache"),
    *("tokenization", "sources", "tokens", "chat", "loading", "lightning_internals"),
    *("model", "evaluation", "filters", "datamodule", "corpora", "cli"),
]


def text_of(data):
    return data.decode(stream_of(data)).replace("<|endoftext|>", "|")


def imports_of(file):
    """The full name of each module that it imports, or imports from."""
    package = ["lm_datamodules", *file.relative_to(PACKAGE).parts[:-1]]
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            names = [node.module] if node.module else [alias.name for alias in node.names]
            yield from (".".join([*base, name]) for name in names)


def test_imports_point_one_way():
    for file in PACKAGE.rglob("*.py"):
        layer = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if layer in ("__init__", "__main__"):
            continue
        allowed = LAYERS[: LAYERS.index(layer) + 1]
        for first, *rest in (name.split(".") for name in imports_of(file)):
            assert first != "lm_datamodules" or (rest or ["cli"])[0] in allowed, (file, rest)
            assert first != "lightning" or "lightning_internals" in allowed, file


def test_lightnings_private_names_stand_in_one_module():
    private = re.compile(
        r"\b(trainer|strategy|\w*loop|pl_module)\._[a-z]|from lightning.* _[A-Za-z]"
    )
    using = [file.name for file in PACKAGE.rglob("*.py") if private.search(file.read_text())]
    assert using == ["lightning_internals.py"]


def test_the_constructor_shows_every_keyword_with_its_default():
    shown = inspect.signature(LMDataModule).parameters
    assert sorted(shown) == sorted(KEYWORDS)
    for name, keyword in shown.items():
        assert f"\n        {name}: " in LMDataModule.__doc__
        assert keyword.default in (None, getattr(Options, name))
    assert list(inspect.signature(TokenFilesDM).parameters)[:3] == ["path", "tokenizer", "dtype"]


def test_a_corpus_of_parts_is_prepared_by_workers_and_cached(tmp_path):
    class Counting(Corpus):
        def key(self):
            return "1"

        def parts(self, split):
            return range(3)

        def read(self, part):
            (tmp_path / f"read {part}").touch(exist_ok=False)
            return [f"{part}a", {"text": f"{part}b", "other": 1}]

    class CountingDM(LMDataModule):
        def make_corpus(self):
            return Counting()

    with ProcessPoolExecutor(2, context) as pool:
        CountingDM(**WHOLE).prepare_data(pool)
    assert text_of(CountingDM(**WHOLE)) == "0a|0b|1a|1b|2a|2b|"


def test_a_documents_method_is_not_passed_over():
    class Loud(TextFilesDM):
        def documents(self, split):
            return ["A"]

    with pytest.raises(ValueError, match="documents.. is never called.*make_corpus"):
        Loud("a.txt")


def test_what_a_subclass_works_out_is_not_saved_as_its_argument(text_file):
    class Doubling(TextFilesDM):
        def __init__(self, name, seq_len=4, **options):
            super().__init__(text_file.with_name(name), seq_len=2 * seq_len, seed=3, **options)

    trainer = quiet_trainer(max_steps=1)
    trainer.fit(Recorder(len), Doubling(text_file.name, seq_len=5, tokenizer="byte"))
    trainer.save_checkpoint("a.ckpt")
    data = Doubling.load_from_checkpoint("a.ckpt")
    assert (data.seq_len, data.seed, data.path) == (10, 3, text_file)


@pytest.fixture
def sources(tmp_path):
    paths = [write_numbered(tmp_path / f"{n}.txt", 200, first=n * 1000) for n in (1, 2)]
    return lambda **options: {
        "a": numbered_data(paths[0], **options),
        "b": numbered_data(paths[1]),
    }


def test_a_conflict_with_a_source_names_both_values(sources, text_file):
    with pytest.raises(ValueError, match='shuffle is False for source "a" and True'):
        MixtureDM(sources(shuffle=False), shuffle=True)
    with pytest.raises(ValueError, match="seq_len is 1024 for source .* and 8"):
        MixtureDM([TextFilesDM(text_file, seq_len=1024)], seq_len=8)
    source = TextFilesDM(text_file)
    assert len(MixtureDM([source], tokenizer="byte", seq_len=8).train_dataset[0]["labels"]) == 8
    assert source.seq_len == 1024


def share_of_a(batches):
    return sum(row < 2000 for batch in islice(batches, 10) for row in numbers_of(batch))


def test_assigned_weights_are_honoured_even_in_the_middle_of_a_loop(sources):
    data = MixtureDM(sources(), {"a": 70, "b": 30}, batch_size=10)
    batches = data.iter_batches()
    assert share_of_a(batches) == 70
    data.weights = {"a": 1, "b": 99}
    assert (share_of_a(batches), data.hparams.weights) == (1, {"a": 1, "b": 99})
    data.weights["a"] = 99
    assert share_of_a(data.train_dataloader()) == 50
    with pytest.raises(ValueError, match="one number for each"):
        data.weights = [1]
    assert data.weights == {"a": 99, "b": 99}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda data: pickle.loads(pickle.dumps(data))])
def test_assigned_sizes_are_honoured(sources, clone):
    original = sources()["a"]
    original.setup()
    data = clone(original)
    data.seq_len = 8
    data.hparams.batch_size = 3
    assert next(iter(data.train_dataloader()))["input_ids"].shape == (3, 8)
    assert (data.hparams.seq_len, data.batch_size, original.batch_size) == (8, 3, 8)
    with pytest.raises(ValueError, match="seq_len=0"):
        data.seq_len = 0


def test_rows_cannot_change_under_a_running_trainer(sources):
    class Meddles(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.datamodule.seq_len = 8

    with pytest.raises(ValueError, match="seq_len cannot change while the Trainer runs"):
        quiet_trainer(max_steps=2, callbacks=Meddles()).fit(Recorder(), sources()["a"])


def test_a_mixture_loads_its_tokenizer_once(text_file, tmp_path, monkeypatch):
    small_tokenizer().save_pretrained(folder := tmp_path / "tokenizer")
    loads, load = [], loading._from_name
    monkeypatch.setattr(loading, "_from_name", lambda name: loads.append(name) or load(name))
    data = MixtureDM([TextFilesDM(text_file, tokenizer=folder, seq_len=8) for _ in range(5)])
    data.prepare_data()
    data.setup()
    assert loads == [str(folder)]


@pytest.mark.parametrize(("args", "ignore"), [((), ["password"]), (("user",), None)])
def test_an_ignored_argument_is_not_saved(text_file, args, ignore):
    class Private(TextFilesDM):
        def __init__(self, path, user, password, **options):
            super().__init__(path, **options)
            self.save_hyperparameters(*args, ignore=ignore)

    trainer = quiet_trainer(max_steps=1)
    trainer.fit(Recorder(len), Private(text_file, "me", "hunter2", **WHOLE))
    trainer.save_checkpoint("a.ckpt")
    assert b"hunter2" not in Path("a.ckpt").read_bytes()
    assert torch.load("a.ckpt", weights_only=True)["datamodule_hyper_parameters"]["user"] == "me"


def test_a_source_replaced_in_place_is_honoured():
    files = [write_jsonl(Path(f"{word}.jsonl"), [word]) for word in ("old", "new")]
    data = MixtureDM({"a": TextFilesDM(files[0], **WHOLE)})
    data.setup()
    data.sources["a"] = TextFilesDM(files[1], **WHOLE)
    assert data.decode(data.train_dataset[0]["input_ids"]).startswith("new")


def test_a_shallow_copy_has_its_own_hparams(sources):
    original = sources()["a"]
    clone = copy.copy(original)
    clone.hparams.batch_size = 3
    assert (clone.batch_size, original.batch_size, original.hparams.batch_size) == (3, 8, 8)


@pytest.mark.parametrize("spelled_out", [False, True])
def test_a_conflict_does_not_depend_on_how_many_keywords_are_passed(text_file, spelled_out):
    keywords = inspect.signature(LMDataModule).parameters.values()
    defaults = {keyword.name: keyword.default for keyword in keywords if spelled_out}
    with pytest.raises(ValueError, match='shuffle is True for source "a" and False'):
        MixtureDM({"a": TextFilesDM(text_file, **defaults | {"shuffle": True})}, shuffle=False)
    data = MixtureDM({"a": TextFilesDM(text_file, **defaults)}, shuffle=False, tokenizer="byte")
    assert next(data.iter_batches())["input_ids"][0].equal(data.train_dataset[0]["input_ids"])


def first_rows(data):
    rows = data.train_dataset.sources.values()
    return [data.decode(source[0]["input_ids"])[:3] for source in rows]


def streamed(word, **options):
    rows = Dataset.from_dict({"text": [word]}).to_iterable_dataset()
    return HuggingFaceDM(rows, **WHOLE, **options)


def test_a_mixtures_cache_key_names_no_dataset():
    both = [streamed("aaa"), streamed("bbb")]
    data = MixtureDM(both, transform=lambda record: record["text"], cache_key="v1")
    assert first_rows(data) == ["aaa", "bbb"]
    with pytest.raises(ValueError, match="each source its own key"):
        MixtureDM(both, cache_key="v1")


def test_a_sources_cache_key_does_not_stand_for_the_mixtures_transform():
    source = streamed("Abc", cache_key="rows")
    assert first_rows(MixtureDM([source], transform=lambda r: r["text"].lower())) == ["abc"]
    assert first_rows(MixtureDM([source], transform=lambda r: r["text"].upper())) == ["ABC"]


def test_a_mixtures_transform_does_not_pass_over_token_files():
    with pytest.raises(ValueError, match='"tokens" has no text'):
        MixtureDM({"tokens": TokenFilesDM("a.npy")}, transform=str)


def test_an_edit_between_two_splits_is_not_cached_as_the_old_function(text_file):
    word = ["old"]

    def make():
        return TextFilesDM(text_file, val_path=held, transform=lambda _: word[0], **options)

    held, options = write_jsonl(Path("held.jsonl"), ["text"]), WHOLE | {"split": None}
    data = make()
    assert data.decode(data.train_dataset[0]["input_ids"]).startswith("old")
    word[0] = "new"
    assert data.decode(data.val_dataset[0]["input_ids"]).startswith("new")
    word[0] = "old"
    assert data.decode(make().val_dataset[0]["input_ids"]).startswith("old")


def test_a_mixtures_checkpoint_loads_in_a_new_process(sources):
    trainer = quiet_trainer(max_steps=1)
    trainer.fit(Recorder(), MixtureDM(sources(), batch_size=3))
    trainer.save_checkpoint("a.ckpt")
    load = "lm_datamodules.MixtureDM.load_from_checkpoint('a.ckpt')"
    code = f"import lm_datamodules; print({load}.seq_len)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split()[-1] == "4"


def test_a_keyword_that_a_subclass_assigns_first_counts(text_file):
    class Early(TextFilesDM):
        def __init__(self, batch_size):
            self.batch_size = batch_size
            super().__init__(text_file, storage_options={"secret": "hunter2"}, **WHOLE)

    assert len(next((data := Early(3)).iter_batches())["labels"]) == 3
    assert b"hunter2" not in pickle.dumps(data.hparams)
