import json

import datasets
import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from lm_datamodules import BestFit, PromptDM

from support import quiet_trainer, sentences
from support.processes import run_ranks
from support.tokenizers import small_tokenizer
from support.training import Recorder

PAIRS = [("Q1:", " yes"), ("A longer Q2:", " no"), ("Q3:", "007")]
RECORDS = [{"prompt": prompt, "target": target} for prompt, target in PAIRS]
EOS = 256


def data_for(data, **options):
    defaults = {"tokenizer": "byte", "split": (1, 0), "shuffle": False, "batch_size": 3}
    return PromptDM(data, **defaults | options)


@pytest.mark.parametrize("form", ["dicts", "pairs", "jsonl", "csv", "dataset"])
def test_the_loss_is_on_the_target_and_eos_alone(tmp_path, form):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    (tmp_path / "a.csv").write_text("prompt,target\n" + "\n".join(map(",".join, PAIRS)))
    given = {"dicts": RECORDS, "pairs": PAIRS, "dataset": datasets.Dataset.from_list(RECORDS)}
    (batch,) = data_for(given.get(form, tmp_path / f"a.{form}")).train_dataloader()
    for row, (prompt, target) in enumerate(PAIRS):
        ids = [*prompt.encode(), *target.encode(), EOS]
        padding = 16 - len(ids)
        assert batch["input_ids"][row].tolist() == ids + [EOS] * padding
        assert batch["attention_mask"][row].tolist() == [1] * len(ids) + [0] * padding
        labels = [-100] * len(prompt) + ids[len(prompt) :] + [-100] * padding
        assert batch["labels"][row].tolist() == labels


def test_other_chunkings_and_formats_keep_the_mask():
    data = data_for(PAIRS, chunking=BestFit(), batch_format="xy", seq_len=40)
    _, y, _ = data.train_dataset[0]
    assert data.decode(y).split("<|endoftext|>") == [" no", " yes", "007", ""]


def test_a_long_record_keeps_its_bos_the_end_of_its_prompt_and_some_target():
    pairs = [("0123456789", "ab"), ("01", "abcdefghij"), ("0123456789", "abcdefghij")]
    data = data_for(pairs, seq_len=8, add_bos=True, bos_token="^", eos_token="$")
    assert [data.decode(row["input_ids"]) for row in data.train_dataset] == [
        *("^6789ab$", "^01abcde", "^789abcd")
    ]
    (batch,) = data.predict_dataloader()
    assert list(map(data.decode, batch["inputs"]["input_ids"]))[:2] == ["^3456789", "$$$$$^01"]


def test_generating_from_a_batch_equals_generating_alone_and_spares_the_tokenizer():
    tokenizer = small_tokenizer("llama3")
    before = tokenizer.backend_tokenizer.to_str(), tokenizer.pad_token, tokenizer.padding_side
    (batch,) = PromptDM(RECORDS, tokenizer=tokenizer).predict_dataloader()
    assert (
        tokenizer.backend_tokenizer.to_str(),
        tokenizer.pad_token,
        tokenizer.padding_side,
    ) == before
    assert batch["targets"] == [target for _, target in PAIRS]
    torch.manual_seed(0)
    config = GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=420, initializer_range=1.0)
    model, options = GPT2LMHeadModel(config).eval(), {"max_new_tokens": 4, "pad_token_id": 2}
    together = model.generate(**batch["inputs"], **options)[:, -4:]
    for (prompt, _), continued in zip(PAIRS, together, strict=True):
        alone = model.generate(**tokenizer(prompt, return_tensors="pt"), **options)
        assert alone[0, -4:].equal(continued)


def predict(count):
    data = PromptDM([(f"Q{n}", str(n)) for n in range(count)], tokenizer="byte", batch_size=2)
    model = Recorder(lambda batch: batch["targets"])
    batches = quiet_trainer(devices=3, strategy="ddp").predict(model, datamodule=data)
    return [int(target) for targets in batches or [] for target in targets]


def predict_twice():
    return predict(7), predict(2)


def test_each_record_is_predicted_once_across_ranks():
    assert run_ranks(predict_twice, 3) == [([0, 3, 6], [0]), ([1, 4], [1]), ([2, 5], [])]


def test_splits():
    pairs = [(prompt, target) for prompt in sentences(100) for target in "ab"]

    def prompts(dataset):
        return [bytes(row["input_ids"][:-2].tolist()).decode() for row in dataset]

    data = PromptDM(pairs, tokenizer="byte")
    train, val = prompts(data.train_dataset), prompts(data.val_dataset)
    assert sorted(train + val) == sorted(prompt for prompt, _ in pairs)
    assert val
    assert not set(train) & set(val)
    data = PromptDM(pairs, tokenizer="byte", split_by="position")
    assert prompts(data.val_dataset) == [prompt for prompt, _ in pairs[180:]]
    data = PromptDM({"train": pairs[:4], "test": pairs[4:5]}, tokenizer="byte")
    assert prompts(data.val_dataset) == prompts(data.test_dataset) == [pairs[4][0]]
    data = PromptDM({"train": pairs[:4], "dev": pairs[4:5]}, tokenizer="byte")
    assert prompts(data.val_dataset) == [pairs[4][0]]
    assert [batch["targets"] for batch in data.predict_dataloader()] == [["a"]]


def test_an_edited_file_is_read_again_and_a_limit_keeps_records_whole(tmp_path):
    data = data_for(tmp_path / "a.csv", max_train_tokens=5)
    for target in "xy":
        (tmp_path / "a.csv").write_text(f"prompt,target\nQ,{target}\nWhy,z")
        data.prepare_data()
        data.setup()
        assert [row["labels"].tolist() for row in data.train_dataset] == [[-100, ord(target), EOS]]


def test_prompts_alone_predict_but_do_not_train():
    data = data_for(["Hello", "Why?"], target_column=None)
    data.prepare_data()
    assert [batch["targets"] for batch in data.predict_dataloader()] == [["", ""]]
    with pytest.raises(ValueError, match="no targets"):
        data.setup("fit")


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([], "holds no records"),
        ([{"q": "a", "target": "b"}], 'record 0: no "prompt" field .*"q".*prompt_column='),
        ([("a", "b"), ("", "b")], "record 1: the prompt is empty"),
        ([("a", ["b"])], "as strings"),
    ],
)
def test_bad_records(records, message):
    with pytest.raises(ValueError, match=message):
        data_for(records).prepare_data()
