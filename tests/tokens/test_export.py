import json
import multiprocessing
import os
import pickle
import re
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from lightning import Trainer
from test_examples import run_script

from lm_datamodules import (
    BestFit,
    CausalLM,
    MixtureDM,
    Packed,
    PerDocument,
    PerplexityCallback,
    PromptDM,
    ShakespeareDM,
    Sliding,
    TextFilesDM,
    TokenFilesDM,
)
from lm_datamodules.cli.main import main
from lm_datamodules.errors import UserError

from support import sentences, write_jsonl
from support.commands import TINY, refusal, run, write_config
from support.processes import finish, start

BYTES = {"tokenizer": "byte", "seq_len": 16}
FIXTURE = Path(__file__).parents[1] / "export_1"


@pytest.fixture
def notes(tmp_path):
    (folder := tmp_path / "notes").mkdir()
    for number in range(4):
        write_jsonl(folder / f"{number}.jsonl", sentences(120)[number::4])
    return folder


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr("lm_datamodules.tokens.export._TOKENS_PER_COPY", 701)


def plain(batch):
    values = batch.values() if isinstance(batch, dict) else batch
    return [np.asarray(value).tolist() for value in values]


def rows_of(dataset):
    return plain(dataset.batch(range(len(dataset)))) if len(dataset) else []


def assert_same(original, copy, splits=("train", "val", "test")):
    for name in (f"{split}_dataset" for split in splits):
        assert rows_of(getattr(copy, name)) == rows_of(getattr(original, name))
        assert getattr(copy, name).identity() == getattr(original, name).identity()
    batches = original.iter_batches()
    next(batches)
    copy.load_state_dict(original.state_dict())
    assert [*map(plain, islice(copy.iter_batches(), 3))] == [*map(plain, islice(batches, 3))]


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


class Counting(ThreadPoolExecutor):
    """Its tasks go through pickle, and it stops after `allowed` of them."""

    def __init__(self, allowed=1000):
        super().__init__(1)
        self.allowed, self.ran = allowed, 0

    def submit(self, task):
        return super().submit(self._run, pickle.dumps(task))

    def _run(self, task):
        if self.ran == self.allowed:
            raise RuntimeError("the cluster is gone")
        self.ran += 1
        return pickle.loads(task)()


@pytest.mark.parametrize("how", ["cached", "direct", "executor"])
@pytest.mark.parametrize(
    "options",
    [
        {"split": (0.6, 0.2, 0.2)},
        {"split_by": "position", "max_eval_tokens": 150},
        {"max_train_tokens": 1501},
        {"max_train_tokens": 1501, "limit_by": "sample"},
    ],
    ids=str,
)
def test_the_rows_and_checkpoints_are_the_originals(notes, cache, how, options):
    original = TextFilesDM(notes, **BYTES, **options)
    if how == "cached":
        original.prepare_data()
    original.export("out", executor=Counting() if how == "executor" else None)
    if how == "executor":
        assert not [*cache.glob("tokens/*/*.bin")]
    assert_same(original, TokenFilesDM("out"))
    for chunking in (BestFit(), PerDocument(), Sliding(7), Packed(isolate_documents=True)):
        original = TextFilesDM(notes, **BYTES, **options, chunking=chunking)
        assert_same(original, TokenFilesDM("out", chunking=chunking))
    run("verify", "out")


def test_files_that_were_moved_are_not_tokenized_again(notes):
    TextFilesDM(notes, **BYTES).prepare_data()
    moved = TextFilesDM(shutil.move(notes, notes.with_name("moved")), **BYTES)
    moved.export("out", executor=Counting(allowed=0))
    assert_same(moved, TokenFilesDM("out"))


def test_characters_and_the_way_rows_are_cut_come_along(text_file):
    original = ShakespeareDM(text_file, seq_len=12)
    original.export("out")
    copy = TokenFilesDM("out")
    assert (copy.seq_len, copy.batch_format, copy.vocab_size) == (12, "xy", original.vocab_size)
    assert copy.decode(original.encode("the")) == "the"
    assert_same(original, copy)
    assert TokenFilesDM("out", seq_len=1024, batch_format="hf").train_dataset[0].keys()


def test_a_tokenizer_comes_along_with_its_special_ids(notes, tmp_path):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(sentences(50), 300, special_tokens=["<s>", "</s>", "<p>"])
    tokenizer.save(file := str(tmp_path / "tokenizer.json"))
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<p>"}
    chunking = Packed(start_with_bos=True, keep_tail=True)
    original = TextFilesDM(notes, tokenizer=file, seq_len=16, chunking=chunking, **tokens)
    original.export("out", executor=Counting())
    original.setup()
    Path(file).unlink()
    shutil.rmtree(notes)
    assert_same(original, copy := TokenFilesDM("out"))
    assert copy.encode("the cat") == tokenizer.encode("the cat").ids
    with pytest.raises(UserError, match="gives other ids"):
        TokenFilesDM("out", tokenizer="byte").setup()


def test_a_loss_mask_comes_along():
    original = PromptDM([(text[:20], text[20:30]) for text in sentences(90)], tokenizer="byte")
    original.export("out")
    assert_same(original, TokenFilesDM("out"))
    assert TokenFilesDM("out").train_dataset[0]["labels"][5] == -100
    with pytest.raises(UserError, match="no place for the loss mask"):
        original.export("other", format="megatron")


def test_files_with_no_tokenizer_documents_or_validation():
    np.save("ids.npy", np.arange(70_000, 72_000, dtype=">u4"))
    original = TokenFilesDM("ids.npy", seq_len=8, split=(1, 0))
    original.export("out")
    assert_same(original, TokenFilesDM("out"), ["train"])
    with pytest.raises(UserError, match="where documents end"):
        TokenFilesDM("out", chunking=BestFit()).setup()
    with pytest.raises(UserError, match="70000, which does not fit"):
        original.export("narrow", format="nanogpt")


def test_a_mixture_exports_each_source(notes, text_file):
    original = MixtureDM({"a": TextFilesDM(notes), "b": TextFilesDM(text_file)}, [3, 1], **BYTES)
    original.export("out")
    copy = MixtureDM({name: TokenFilesDM(f"out/{name}") for name in "ab"}, [3, 1])
    assert_same(original, copy, ["train"])
    run("verify", "out")
    with pytest.raises(UserError, match=r'MixtureDM\({"a": TokenFilesDM'):
        TokenFilesDM("out").setup()


def test_an_interrupted_export_goes_on_and_is_not_read_meanwhile(notes, monkeypatch):
    monkeypatch.chdir(notes.parent)
    original = TextFilesDM(notes, **BYTES)
    original.export("whole", executor=(whole := Counting()))
    with pytest.raises(RuntimeError, match="cluster is gone"):
        original.export("out", executor=Counting(whole.ran - 1))
    with pytest.raises(UserError, match="unfinished"):
        TokenFilesDM("out").setup()
    original.export("out", executor=(rest := Counting()))
    assert rest.ran == 1 < whole.ran
    assert_same(original, TokenFilesDM("out"))


@pytest.mark.parametrize("layout", ["lm-datamodules", "megatron"])
def test_other_data_is_never_overwritten(notes, text_file, layout):
    TextFilesDM(notes, **BYTES).export("out", format=layout)
    before = files_in("out") | files_in(notes)
    TextFilesDM(notes, **BYTES).export("out", format=layout)
    for place in ("out", notes):
        for other in ("lm-datamodules", "megatron", "nanogpt"):
            with pytest.raises(UserError, match="already holds"):
                TextFilesDM(text_file, **BYTES).export(place, format=other)
    assert files_in("out") | files_in(notes) == before


def test_the_other_tools_layouts(notes):
    original = TextFilesDM(notes, tokenizer="char", seq_len=16, split=(1, 0))
    texts = [text for number in range(4) for text in sentences(120)[number::4]]
    documents = [[*original.encode(text), original.vocab_size - 1] for text in texts]
    original.export("nano", format="nanogpt")
    ids = np.memmap("nano/train.bin", np.uint16, "r")
    itos = pickle.loads(Path("nano/meta.pkl").read_bytes())["itos"]
    assert "".join(itos[id_] for id_ in ids) == "".join(f"{text}<|endoftext|>" for text in texts)
    original.export("mega", format="megatron")
    index, content = (Path(f"mega/train_text_document.{e}").read_bytes() for e in ("idx", "bin"))
    count = len(texts)
    assert struct.unpack_from("<9sQBQQ", index) == (b"MMIDIDX\0\0", 1, 8, count, count + 1)
    numbers = struct.unpack(f"<{count}i{2 * count + 1}q", index[34:])
    spans = zip(numbers[:count], numbers[count : 2 * count], strict=True)
    assert [np.frombuffer(content, "<u2", *span).tolist() for span in spans] == documents
    assert numbers[2 * count :] == tuple(range(count + 1))
    run("verify", "nano", "mega")
    read_back = TokenFilesDM("mega", seq_len=16, split=(1, 0))
    assert rows_of(read_back.train_dataset) == rows_of(original.train_dataset)


def test_verify_finds_a_change_to_any_byte(capsys):
    PromptDM([("ab", "cd"), ("e", "fg"), ("h", "i")], tokenizer="byte", split=(1, 0)).export("out")
    (shard,) = Path("out").absolute().rglob("*.tokens")
    content = shard.read_bytes()
    for at in range(len(content)):
        shard.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        with pytest.raises(SystemExit):
            main(["verify", "out"])
        assert f"{shard}: damaged" in capsys.readouterr().out
    manifest = Path("out/lm-datamodules.json")
    manifest.write_text(manifest.read_text().replace('"start": 0', '"start": 1'))
    with pytest.raises(UserError, match="json is missing or damaged"):
        TokenFilesDM("out")


def test_verify_names_a_cached_shard_whose_removal_mends_it(text_file, cache, capsys):
    TextFilesDM(text_file, **BYTES).prepare_data()
    (shard,) = cache.glob("tokens/*/*.bin")
    with shard.open("r+b") as file:
        file.seek(500)
        file.write(b"\1")
    with pytest.raises(SystemExit):
        run("verify", shard.parent.name[:6])
    assert f"{shard}: damaged" in capsys.readouterr().out
    shard.unlink()
    TextFilesDM(text_file, **BYTES).prepare_data()
    run("verify")
    assert "2 of 2 files intact" in capsys.readouterr().out
    assert "neither a folder" in refusal(capsys, "verify", "nowhere")


def test_the_command_line_and_the_perplexity_callback(notes):
    arguments = json.dumps({"path": str(notes), **BYTES})
    run("export", write_config(f"{{class_path: TextFilesDM, init_args: {arguments}}}"), "out")
    run("fit", write_config("{class_path: TokenFilesDM, init_args: {path: out}}"))
    model, scores = CausalLM(TINY, vocab_size=257), []
    for data in (TextFilesDM(notes, **BYTES), TokenFilesDM("out")):
        callback = PerplexityCallback([{"name": "held", "split": "val"}])
        trainer = Trainer(accelerator="cpu", logger=False, callbacks=[callback])
        scores += trainer.validate(model, datamodule=data, verbose=False)
        scores[-1] = {key: float(value) for key, value in trainer.callback_metrics.items()}
    assert scores[0] == scores[1]
    assert any("held" in key for key in scores[0])


def test_format_1_opens():
    """Never edit the fixture."""
    text = TokenFilesDM(FIXTURE / "text")
    tokens = text.train_dataset.by_source[""].store
    assert text.decode(tokens.read(0, len(tokens))) == "to be, or not to be: that is t"
    assert (text.seq_len, text.batch_format, len(text.train_dataset)) == (4, "xy", 26)
    assert text.val_dataset.identity()["tokens"] == "f8d850fcea0ac40e:30+10"
    assert TokenFilesDM(FIXTURE / "prompts").train_dataset[0]["labels"].tolist()[1:] == [-100, 1, 0]
    run("verify", FIXTURE / "text", FIXTURE / "prompts")


def test_a_bucket_opens_in_a_few_requests_and_holds_no_secret(s3, notes):
    wide = BYTES | {"seq_len": 64}
    original = TextFilesDM(notes, **wide)
    secret = {"secret_access_key": "dummy-secret-key", "access_key_id": "dummy-access-key"}
    sampled = {"max_train_tokens": 999, "limit_by": "sample", "storage_options": secret}
    TextFilesDM(notes, **wide, **sampled).export(url := f"{s3.url}/sample", executor=Counting())
    assert_same(TextFilesDM(notes, **wide, **sampled), TokenFilesDM(url))
    for meta in s3.store.list().collect():
        assert b"dummy" not in bytes(s3.store.get(meta["path"]).bytes())
    original.prepare_data()
    original.export(url := f"{s3.url}/copied")
    original.export(url)
    assert len(s3.store.list("copied").collect()) > 12
    with s3.behind_proxy() as proxy:
        (copy := TokenFilesDM(url)).setup()
        assert proxy.counts()["requests"] <= 3
        assert_same(original, copy)
    run("verify", url)
    with pytest.raises(UserError, match="already holds"):
        original.export(s3.url)


def test_a_mixtures_storage_options_open_its_exports(s3, notes, monkeypatch):
    sources = {"a": TextFilesDM(notes, **BYTES, chunking=BestFit())}
    (original := MixtureDM(sources)).export(s3.url)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(UserError, match="Check the credentials"):
        TokenFilesDM(f"{s3.url}/a").setup()
    options = {"key": "dummy-access-key", "secret": "dummy-secret-key"}
    copy = MixtureDM({"a": TokenFilesDM(f"{s3.url}/a")}, storage_options=options)
    assert_same(original, copy, ["train"])
    assert "dummy" not in repr([copy, copy.hparams, copy.state_dict()])


@pytest.mark.parametrize("layout", ["lm-datamodules", "nanogpt"])
def test_a_file_system_with_no_hard_links(notes, monkeypatch, layout):
    def link(*paths):
        raise PermissionError("Operation not permitted")

    (original := TextFilesDM(notes, **BYTES)).export("linked", format=layout)
    monkeypatch.setattr("os.link", link)
    original.export("plain", format=layout)
    ours, theirs = (
        {f.name: f.read_bytes() for f in Path(one).glob("*.*")} for one in ("plain", "linked")
    )
    assert ours == theirs
    run("verify", "plain")
    with pytest.raises(UserError, match="already holds"):
        original.export("plain", format="megatron")


def export_until_killed(notes, layout, written):
    os.fsync = lambda file: any(Path("out").glob(written)) and os._exit(0)
    TextFilesDM(notes, **BYTES).export("out", format=layout)


@pytest.mark.parametrize(
    ("layout", "written"), [("nanogpt", "train.bin"), ("lm-datamodules", "tokens/*/*.tokens")]
)
def test_a_rerun_removes_what_a_killed_export_left(notes, layout, written):
    fork = multiprocessing.get_context("fork")
    (killed := fork.Process(target=export_until_killed, args=[notes, layout, written])).start()
    killed.join()
    assert [*Path("out").rglob("*.tmp")]
    TextFilesDM(notes, **BYTES).export("out", format=layout)
    assert not [*Path("out").rglob("*.tmp")]
    run("verify", "out")


def test_an_export_goes_on_when_another_finishes_in_the_middle_of_its_draft(notes):
    others = [None]

    def transform(record):
        if others:
            others.pop()
            TextFilesDM(notes, **options).export("out")
        return record["text"]

    options = {**BYTES, "transform": transform, "cache_key": "1"}
    TextFilesDM(notes, **options).export("out")
    assert_same(TextFilesDM(notes, **options), TokenFilesDM("out"))
    assert not [*Path("out").rglob("*.tmp")]


def test_the_example(s3, notes, cache):
    script, url = "export_to_bucket.py", f"{s3.url}/notes"
    finish([start(run_script, script, "prepare", url, str(notes), "--tokenizer=byte")])
    assert not [*cache.glob("tokens/*/*.bin")]
    shutil.rmtree(notes)
    shutil.rmtree(cache)
    (output,) = finish([start(run_script, script, "train", url, "--steps=30")])
    assert float(re.search(r"validation perplexity: ([\d.]+)", output)[1]) < 40
