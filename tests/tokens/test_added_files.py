"""Files that are added to a run: only they are tokenized, and validation stays as it was."""

import gzip
import json
import shutil
from itertools import islice

import numpy as np
import pytest

from lm_datamodules import ChatDM, Exclude, MixtureDM, PromptDM, TextFilesDM, TokenFilesDM
from lm_datamodules.errors import UserError

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
KINDS = {
    "text": TextFilesDM,
    "chat": lambda path, **options: ChatDM(path, chat_template=TEMPLATE, **options),
    "prompts": lambda path, **options: PromptDM(
        path, prompt_column="text", target_column="answer", **options
    ),
    "tokens": TokenFilesDM,
}


def write(folder, name, kind="text", count=40):
    folder.mkdir(exist_ok=True)
    if kind == "tokens":
        np.save(folder / name, np.frombuffer(f"{name} says".encode() * 99, "u1").astype("u2"))
        return
    turns = [[("user", f"{name} says {n}"), ("assistant", "yes")] for n in range(count)]
    records = [
        {"messages": [{"role": role, "content": text} for role, text in turn]}
        if kind == "chat"
        else {"text": turn[0][1], "answer": "yes"}
        for turn in turns
    ]
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(one) + "\n" for one in records))


def make(path, state=None, kind="text", **options):
    data = KINDS[kind](path, **{"tokenizer": "byte", "seq_len": 48, "batch_size": 2} | options)
    data.load_state_dict(state or {})
    return data


def run(data):
    list(islice(data.iter_batches(), 2))
    return json.loads(json.dumps(data.state_dict()))


def text_of(data, split="train"):
    rows = getattr(data, f"{split}_dataset")
    return "".join(data.decode(rows[n]["input_ids"]) for n in range(len(rows)))


@pytest.fixture
def folder(tmp_path):
    for name in "bd":
        write(tmp_path / "crawl", name)
    return tmp_path / "crawl"


@pytest.mark.parametrize("kind", KINDS)
def test_added_files_are_trained_on_and_validation_stays(tmp_path, kind):
    for name in "bd":
        write(folder := tmp_path / "crawl", name, kind)
    state, val = run(data := make(folder, kind=kind)), text_of(data, "val")
    for name in "ca":
        write(folder, name, kind)
        folder = shutil.copytree(folder, tmp_path / f"moved_{name}", copy_function=shutil.copy)
        state = run(data := make(folder, state, kind))
        assert f"{name} says" in text_of(data)
        assert text_of(data, "val") == val
    later = run(make(folder, state, kind, cache_dir=tmp_path / "empty"))
    assert all(later["order"][key] == state["order"][key] for key in ("files", "versions"))


def test_only_new_files_are_tokenized(folder, tmp_path):
    write(folder, "val")
    state = run(data := make(folder, cache_dir=tmp_path / "own"))
    val, before = text_of(data, "val"), {*tmp_path.glob("own/tokens/*/manifest.json")}
    write(folder, "c")
    write(folder, "val_2")
    run(data := make(folder, state, cache_dir=tmp_path / "own"))
    assert text_of(data, "val") == val
    (new,) = {*tmp_path.glob("own/tokens/*/manifest.json")} - before
    assert json.loads(new.read_text())["source"].endswith("c.jsonl")


@pytest.mark.parametrize("name", "bc")
@pytest.mark.parametrize("edit", ["remove", "grow", "same size"])
def test_a_removed_or_edited_file_is_named(folder, name, edit):
    state = run(make(folder))
    write(folder, "c")
    state = run(make(folder, state)) if name == "c" else state
    file = folder / f"{name}.jsonl"
    file.write_text(file.read_text().replace("says", "said" if edit == "same size" else "shouts"))
    if edit == "remove":
        file.unlink()
    with pytest.raises(UserError, match=rf"{name}\.jsonl.*Exclude"):
        run(make(folder, state))
    assert len(run(make(folder, state, on_data_change="restart"))["order"]["files"]) == 1


def test_the_same_text_in_other_files_resumes(folder):
    state, text = run(data := make(folder)), text_of(data)
    (folder / "b.jsonl.gz").write_bytes(gzip.compress((folder / "b.jsonl").read_bytes()))
    (folder / "b.jsonl").unlink()
    run(data := make(folder, state))
    assert text_of(data) == text
    (folder / "d.jsonl").rename(folder / "e.jsonl")
    run(data := make(folder, state))
    assert text_of(data) == text


def test_exclude_export_and_a_mixture_see_added_files(folder, tmp_path):
    state = run(make(folder, split=(1, 0)))
    write(folder, "c")
    state = run(data := make(folder, state, split=(1, 0)))
    data.export(tmp_path / "out")
    assert text_of(TokenFilesDM(tmp_path / "out")) == text_of(data)
    mixture = MixtureDM({"web": TextFilesDM(folder, split=(1, 0))}, tokenizer="byte", seq_len=48)
    mixture.load_state_dict(state)
    assert "c says 7" in text_of(data) == text_of(mixture)
    run(data := make(folder, state, split=(1, 0), filters=[Exclude(["crawl/c.jsonl:8"])]))
    assert "c says 7" not in text_of(data)


def test_the_limit_and_the_alphabet_hold(folder):
    options = {"split": (1, 0), "max_train_tokens": 960}
    state, chars = run(make(folder, **options)), run(make(folder, tokenizer="char"))
    write(folder, "z")
    run(data := make(folder, state, **options))
    assert len(data.train_dataset) == 20
    assert "z says" in text_of(data)
    with pytest.raises(UserError, match="z"):
        run(make(folder, chars, tokenizer="char"))


def test_the_state_is_small_and_needs_no_cache(tmp_path):
    for number in range(2000):
        write(folder := tmp_path / "crawl", str(number), count=1)
    state = run(make(folder, split=(1, 0)))
    write(folder, "new")
    state = run(data := make(folder, state, split=(1, 0), cache_dir=tmp_path / "empty"))
    assert data.locate(len(data.train_dataset) - 1)[-1].file.endswith("new.jsonl")
    assert len(json.dumps(state)) < 2000
